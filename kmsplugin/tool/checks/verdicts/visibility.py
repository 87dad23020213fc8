"""Was the whole cluster seen: every etcd, every apiserver and the file that each has loaded?"""

from collections.abc import Iterator

from kmsplugin.daemon.codes import Code
from kmsplugin.tool.checks.facts import Apiserver, Facts
from kmsplugin.tool.finding import Finding

OLDEST = (1, 29)
_EVERY_ETCD = "name every etcd with --etcd A,B, or run this on a control-plane node with no --etcd"


def of_storage(facts: Facts) -> Iterator[Finding]:
    yield from of_etcds(facts)
    yield from of_liveness(facts)
    yield from of_completeness(facts)


def of_etcds(facts: Facts) -> Iterator[Finding]:
    storage, read = facts.storage, _endpoints(facts)
    if storage.foreign:
        fix = "point --etcd and --kubeconfig at the same live cluster"
        yield Finding("failed", "seen", f"etcd at {read} is not this cluster's: {storage.foreign}", fix)
    for problem in storage.unread:
        yield Finding("unproven", "seen", problem, "bring that etcd back; if it is no longer used, leave it out")
    if storage.absent and not storage.foreign:
        message = f"etcd at {read} holds no {' or '.join(storage.absent[:3])}, so the cluster has another etcd"
        yield Finding("unproven", "seen", message, _EVERY_ETCD)


def of_completeness(facts: Facts) -> Iterator[Finding]:
    if facts.storage.absent is None and not facts.storage.foreign:
        message = (
            "no apiserver has counted the objects of every resource, "
            f"so the cluster may have another etcd than {_endpoints(facts)}"
        )
        yield Finding(
            "unproven",
            "seen",
            message,
            "run this on a control-plane node, "
            "or give a --kubeconfig that may read the apiservers' metric apiserver_resource_objects",
        )


def of_liveness(facts: Facts) -> Iterator[Finding]:
    storage, read = facts.storage, _endpoints(facts)
    if not storage.live_leases and not storage.named_by_node and not storage.foreign:
        message = f"no live apiserver keeps its Lease in etcd at {read}, so it may be a copy, or not the main one"
        yield Finding("unproven", "seen", message, _EVERY_ETCD)


def of_apiservers(facts: Facts) -> Iterator[Finding]:
    if facts.api_problem:
        names = ", ".join(server.name for server in facts.apiservers)
        message = (
            f"the apiservers{f' ({names})' if names else ''} could not be asked how they encrypt: {facts.api_problem}"
        )
        yield Finding(
            "unproven", "seen", message, api_fix(facts, "deploy/rbac-check.yaml"), code=Code.APISERVERS_UNSEEN
        )
        return
    for server in facts.apiservers:
        if server.address is None:
            yield out_of_reach(server)
        elif not shows_keys(server):
            yield too_old(server)
        elif server.rules is None:
            yield _unknown_file(server, facts.here.file or "its EncryptionConfiguration")


def for_lack_of_sight(topic: str, message: str) -> Finding:
    """What cannot be proven because of something that `of_apiservers` reports."""
    fix = "fix the findings above, and then check again"
    return Finding("unproven", topic, message, fix, code=Code.APISERVERS_UNSEEN)


def api_fix(facts: Facts, rights: str) -> str:
    if facts.api_down:
        return "wait for the apiserver or start it, or give a --kubeconfig that reaches it"
    return facts.api_remedy or f"give a --kubeconfig with the rights in {rights}"


def shows_keys(server: Apiserver) -> bool:
    return server.version is not None and server.version >= OLDEST


def too_old(server: Apiserver) -> Finding:
    message = f"apiserver {server.name} is {version_of(server)}, and this needs 1.29 or later"
    return Finding("unproven", "seen", message, "upgrade it")


def out_of_reach(server: Apiserver) -> Finding:
    message = f"apiserver {server.name} is running, but its address is not known"
    return Finding("unproven", "seen", message, "give each apiserver's address with --server URL")


def unhealthy(server: Apiserver) -> str:
    return f"apiserver {server.name} cannot use its KMS provider: {server.kms_problem}"


def version_of(server: Apiserver) -> str:
    return ".".join(map(str, server.version or ()))


def _unknown_file(server: Apiserver, file: str) -> Finding:
    old = f"apiserver {server.name} is {version_of(server)}, which does not show which file it has loaded"
    if server.local:
        other = f"this node's apiserver, {server.name}, has not loaded {file} as it is now"
        message = other if server.shows_file else f"{old}, and {file} has changed since it loaded one"
        fix = (
            "restart it, or wait for its automatic reload; "
            "`kmsplugin check --next-encryption-config FILE` says whether that is safe"
        )
        return Finding("unproven", "seen", message, fix)
    other = f"apiserver {server.name} has loaded a different EncryptionConfiguration from this node's"
    fix = f"run `kmsplugin check` on {server.name}, which records what it has loaded, and then run it here again"
    return Finding("unproven", "seen", other if server.shows_file else old, fix)


def _endpoints(facts: Facts) -> str:
    return ", ".join(cluster.endpoint for cluster in facts.storage.clusters)
