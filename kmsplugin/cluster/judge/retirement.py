"""May these keys go? Only if no apiserver can still write under them, and then nothing is stored under them."""

import shlex
from collections.abc import Callable, Iterator, Set

from kmsplugin.cluster.facts import Apiserver, Facts
from kmsplugin.cluster.judge import sight
from kmsplugin.cluster.judge.findings import Finding
from kmsplugin.core.backend import Kek
from kmsplugin.core.formats import keyid
from kmsplugin.store import layout
from kmsplugin.store.opening import Protection
from kmsplugin.store.resources import SECRETS

# An apiserver asks its plugin for the key id every minute, and stops writing three minutes after the last answer.
SETTLING_SECONDS = 300


def unwatched(facts: Facts) -> list[str]:
    """The live apiservers whose key cannot be seen."""
    return [server.name for server in facts.apiservers if not sight.shows_keys(server)]


def writers(facts: Facts, kek_ids: Set[str], active_seconds: float) -> Iterator[Finding]:
    """`active_seconds` is how long this node has been writing with a newer key."""
    for server in filter(sight.shows_keys, facts.apiservers):
        shown = {name: keyid.parse(facts.key_ids.get(each, "")) for name, each in server.key_digests.items()}
        known = [key_id.kek for key_id in shown.values() if key_id]
        foreign = {each.name for each in server.rules.all_providers if not each.ours} if server.rules else set()
        see_node = f"see `kmsplugin status` on {server.name}"
        if going := sorted(kek_ids & set(known)):
            cure = f"it follows within a minute once its daemon has the newer key; {see_node}"
            yield Finding("failed", "retire", f"apiserver {server.name} still writes under {going[0]}", cure)
        elif going := sorted(kek_ids & _about_to_write(server)):
            cure = f"if it will not, run `kmsplugin check` on {server.name}"
            yield Finding("failed", "retire", f"the daemon on {server.name} is about to write under {going[0]}", cure)
        elif server.kms_problem:
            # It keeps its last DEK until an Encrypt succeeds, whichever key id it shows.
            yield Finding("unproven", "retire", sight.unhealthy(server), see_node)
        elif not known and shown.keys() - foreign:
            evidence = f"apiserver {server.name} writes under a key id that this node does not know"
            yield Finding("unproven", "retire", evidence, see_node)
    if (names := unwatched(facts)) and active_seconds < SETTLING_SECONDS:
        evidence = f"apiserver {', '.join(sorted(names))} cannot be seen, and the newer key is not yet five minutes old"
        yield Finding("unproven", "retire", evidence, "wait, or give a --kubeconfig, and a --server URL for each")


def storage(facts: Facts) -> Iterator[Finding]:
    """Whether the scan was of this cluster, and of all of it."""
    storage = facts.storage
    yield from sight.of_etcds(facts)
    if storage.named_by_node or storage.foreign or (storage.live_leases and not facts.api_problem):
        return
    # Neither the node nor the API vouches for this etcd, so its content must.
    ours = {
        batch.resource
        for batch in facts.batches
        if facts.plan.keys.opens(batch.protection.key_id) or batch.protection.transit_version
    }
    if not ours:
        evidence = "this etcd holds nothing under any key of this node, so it may be another cluster's"
        yield Finding("unproven", "seen", evidence, "check --etcd, and give a --kubeconfig to match it with")
    elif storage.leases or SECRETS not in ours:
        # Only data that no apiserver has ever run on can do without a live Lease.
        yield from sight.of_liveness(facts)


def uses(facts: Facts, needs: Callable[[Protection], Kek | None]) -> Iterator[Finding]:
    for batch in facts.batches:
        resource, example = layout.label(batch.resource), batch.examples[0]
        if kek := needs(batch.protection):
            evidence = f"still in use: v{kek.version} protects {batch.count} in {resource} (such as {example})"
            cure = f"run `kmsplugin reencrypt --resource {shlex.quote(resource)}`, then try again"
            if batch.resource == layout.OUTSIDE:
                cure = "rewrite them through the cluster that owns them"
            yield Finding("failed", "retire", evidence, cure)
        elif batch.protection.outcome == "damaged":
            evidence = f"cannot tell which key protects {resource} {example}: {batch.protection.problem}"
            yield Finding("unproven", "retire", evidence, "restore it from a backup, or delete it")


def _about_to_write(server: Apiserver) -> set[str]:
    """Another node's daemon is ahead of its apiserver, which asks it only once a minute."""
    key_ids = (server.keys.writes, *server.keys.upcoming) if server.keys and not server.local else ()
    return {key_id.kek for key_id in map(keyid.parse, key_ids) if key_id}
