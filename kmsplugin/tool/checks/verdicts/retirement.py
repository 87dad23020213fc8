"""May these keys be retired? Only if no apiserver can still encrypt with them, and nothing is stored under them."""

from collections.abc import Callable, Iterator, Set

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.checks.facts import Apiserver, Facts
from kmsplugin.tool.checks.verdicts import visibility
from kmsplugin.tool.checks.verdicts.objects import describe, how_to_rewrite
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.finding import Finding

# An apiserver asks its plugin for the key id every minute, and stops writing three minutes after the last answer.
SETTLING_SECONDS = 300


def unseen_apiservers(facts: Facts) -> list[str]:
    """The live apiservers whose key cannot be seen."""
    return [server.name for server in facts.apiservers if not visibility.shows_keys(server)]


def writers(facts: Facts, kek_ids: Set[str], active_seconds: float) -> Iterator[Finding]:
    """`active_seconds` is how long this node has been writing with a newer key."""
    for server in filter(visibility.shows_keys, facts.apiservers):
        shown = {name: keyid.parse(facts.key_ids.get(each, "")) for name, each in server.key_digests.items()}
        known = [key_id.kek for key_id in shown.values() if key_id]
        foreign = {each.name for each in server.rules.all_providers if not each.ours} if server.rules else set()
        see_node = f"see `kmsplugin status` on {server.name}"
        if going := sorted(kek_ids & set(known)):
            fix = f"it switches within a minute of its daemon getting the newer key; {see_node}"
            yield Finding("failed", "retire", f"apiserver {server.name} still encrypts with {going[0]}", fix)
        elif going := sorted(kek_ids & _about_to_write(server)):
            fix = f"if it will not, run `kmsplugin check` on {server.name}"
            yield Finding("failed", "retire", f"the daemon on {server.name} is about to encrypt with {going[0]}", fix)
        elif server.kms_problem:
            # It keeps its last DEK until an Encrypt succeeds, whichever key id it shows.
            yield Finding("unproven", "retire", visibility.unhealthy(server), see_node)
        elif not known and shown.keys() - foreign:
            message = f"apiserver {server.name} encrypts with a key id that this node does not know"
            yield Finding("unproven", "retire", message, see_node)
        elif not known and (server.rules is None or any(each.ours for each in server.rules.all_providers)):
            message = f"apiserver {server.name} does not show which key it encrypts with"
            yield Finding(
                "unproven",
                "retire",
                message,
                "take the envelope encryption metrics out of its --disabled-metrics, "
                "or run `kmsplugin check` on that node",
            )
    if names := ", ".join(sorted(unseen_apiservers(facts))):
        fix = "give a --kubeconfig, and a --server URL for each"
        if facts.nodes > 1 and not any(kek_ids & keks for keks in facts.here.keys.shared):
            # With a keyring of its own, a node may never have been given the newer key, however long ago that was made.
            yield Finding(
                "unproven", "retire", f"apiserver {names} cannot be seen, and may not have the newer key", fix
            )
        elif active_seconds < SETTLING_SECONDS:
            message = f"apiserver {names} cannot be seen, and the newer key is not yet five minutes old"
            yield Finding("unproven", "retire", message, f"wait, or {fix}")


def storage(facts: Facts) -> Iterator[Finding]:
    """Whether the scan was of the cluster that uses this config, and of all of it."""
    storage, keys = facts.storage, facts.here.keys
    yield from visibility.of_etcds(facts)
    if storage.foreign:
        return
    ours = {
        group.resource
        for group in facts.groups
        if keys.opens(group.protection.key_id) or group.protection.transit_version
    }
    shown = (facts.key_ids.get(each, "") for server in facts.apiservers for each in server.key_digests.values())
    if not ours and not any(map(keys.opens, shown)):
        message = (
            "this cluster stores nothing under any key of this config, and no apiserver of it shows one, "
            "so it may be another cluster"
        )
        yield Finding(
            "unproven",
            "seen",
            message,
            "check that --etcd and --kubeconfig, or ETCDCTL_ENDPOINTS and KUBECONFIG, belong to --config",
        )
    elif storage.leases or SECRETS not in ours:
        # Only data that no apiserver has ever run on can do without a live Lease.
        yield from visibility.of_liveness(facts)
    yield from visibility.of_completeness(facts)


def uses(facts: Facts, needs: Callable[[Protection], Kek | None]) -> Iterator[Finding]:
    for group in facts.groups:
        if kek := needs(group.protection):
            yield Finding(
                "failed",
                "retire",
                f"still in use: v{kek.version} protects {describe(group)}",
                how_to_rewrite(facts, group, ", then try again"),
            )
        elif group.protection.outcome == "damaged":
            message = f"cannot tell which key protects {describe(group)}: {group.protection.problem}"
            yield Finding("unproven", "retire", message, "restore it from a backup, or delete it")


def _about_to_write(server: Apiserver) -> set[str]:
    """Another node's daemon is ahead of its apiserver, which asks it only once a minute."""
    key_ids = (server.keys.writes, *server.keys.upcoming) if server.keys and not server.local else ()
    return {key_id.kek for key_id in map(keyid.parse, key_ids) if key_id}
