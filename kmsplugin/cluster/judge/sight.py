"""Was the whole cluster seen: every etcd, every apiserver and the file that each has loaded?"""

from collections.abc import Iterator

from kmsplugin.cluster.facts import Apiserver, Facts
from kmsplugin.cluster.judge.findings import Finding

OLDEST = (1, 29)
_EVERY_ETCD = "name every etcd with --etcd A,B, or run this on a control-plane node with no --etcd"


def of_storage(facts: Facts) -> Iterator[Finding]:
    yield from of_etcds(facts)
    yield from of_liveness(facts)


def of_etcds(facts: Facts) -> Iterator[Finding]:
    storage, read = facts.storage, _endpoints(facts)
    if storage.foreign:
        cure = "point --etcd and --kubeconfig at the same live cluster"
        yield Finding("failed", "seen", f"etcd at {read} is not this cluster's: {storage.foreign}", cure)
    for problem in storage.unread:
        yield Finding("unproven", "seen", problem, "bring that etcd back; if it is no longer used, leave it out")
    if storage.absent and not storage.foreign:
        evidence = f"etcd at {read} holds no {' or '.join(storage.absent[:3])}, so the cluster has another etcd"
        yield Finding("unproven", "seen", evidence, _EVERY_ETCD)


def of_liveness(facts: Facts) -> Iterator[Finding]:
    storage, read = facts.storage, _endpoints(facts)
    if not storage.live_leases and not storage.named_by_node and not storage.foreign:
        evidence = f"no live apiserver keeps its Lease in etcd at {read}, so it may be a copy, or not the main one"
        yield Finding("unproven", "seen", evidence, _EVERY_ETCD)


def of_plan(facts: Facts) -> Iterator[Finding]:
    plan = facts.plan
    if plan.refused:
        yield Finding("failed", "seen", plan.problem, "mend it: an apiserver that restarts with it stays down")
    elif plan.rules is None:
        yield Finding("unproven", "seen", plan.problem, "name the apiserver's file with --encryption-config")
    if plan.keys.problem and (plan.rules is None or any(provider.ours for provider in plan.rules.all_providers)):
        yield Finding("failed", "seen", f"kmsplugin: {plan.keys.problem}", "see `kmsplugin doctor`")
    for problem in plan.keys.failing_readers:
        yield Finding("unproven", "seen", f"kmsplugin: {problem}", "mend that backend; see `kmsplugin doctor`")
    for problem, cure in plan.mount_problems:
        yield Finding("failed", "seen", problem, cure)
    for name, problem in plan.plugin_problems.items():
        cure = "start that plugin, or mend the provider's endpoint"
        yield Finding("failed", "seen", f"the plugin of {name} in {plan.file} does not work: {problem}", cure)


def of_apiservers(facts: Facts) -> Iterator[Finding]:
    if facts.api_problem:
        names = ", ".join(server.name for server in facts.apiservers)
        evidence = f"the apiservers{f' ({names})' if names else ''} were not asked what they write: {facts.api_problem}"
        yield Finding("unproven", "seen", evidence, api_cure(facts, "deploy/rbac-check.yaml"))
        return
    for server in facts.apiservers:
        if server.address is None:
            yield out_of_reach(server)
        elif not shows_keys(server):
            yield too_old(server)
        elif server.rules is None:
            yield _unknown_file(server, facts.plan.file or "its EncryptionConfiguration")


def api_cure(facts: Facts, rights: str) -> str:
    if facts.api_down:
        return "wait for the apiserver or start it, or give a --kubeconfig that reaches it"
    return f"give a --kubeconfig with the rights in {rights}"


def shows_keys(server: Apiserver) -> bool:
    return server.version is not None and server.version >= OLDEST


def too_old(server: Apiserver) -> Finding:
    evidence = f"apiserver {server.name} is {spelt(server)}, and this needs 1.29 or later"
    return Finding("unproven", "seen", evidence, "upgrade it")


def out_of_reach(server: Apiserver) -> Finding:
    evidence = f"apiserver {server.name} is alive, but at no known address"
    return Finding("unproven", "seen", evidence, "add each with --server URL")


def unhealthy(server: Apiserver) -> str:
    return f"apiserver {server.name} cannot use its KMS provider: {server.kms_problem}"


def spelt(server: Apiserver) -> str:
    return ".".join(map(str, server.version or ()))


def _unknown_file(server: Apiserver, file: str) -> Finding:
    old = f"apiserver {server.name} is {spelt(server)}, which does not show the file that it has loaded"
    if server.local:
        other = f"this node's apiserver, {server.name}, has not loaded {file} as it is now"
        evidence = other if server.shows_file else f"{old}, and {file} has changed since it loaded one"
        cure = "restart it or wait for its automatic reload; `check --next-encryption-config` says if that is safe"
        return Finding("unproven", "seen", evidence, cure)
    other = f"apiserver {server.name} has loaded another file than this node's"
    cure = f"run `kmsplugin check` on {server.name}, which records what it has loaded, and then here again"
    return Finding("unproven", "seen", other if server.shows_file else old, cure)


def _endpoints(facts: Facts) -> str:
    return ", ".join(cluster.endpoint for cluster in facts.storage.clusters)
