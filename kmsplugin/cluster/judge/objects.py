"""The first question: does every stored object open, with these providers and these keys?"""

from collections.abc import Iterator

from kmsplugin.cluster.encryption.rules import Rules
from kmsplugin.cluster.facts import Facts
from kmsplugin.cluster.judge.findings import Finding
from kmsplugin.store import layout
from kmsplugin.store.census import Batch
from kmsplugin.store.opening import Protection
from kmsplugin.store.values import IDENTITY, KMS_V2

_RESTORE_KEY = "give this node the key: import the newest keyring, keep or put back its backend, or undo its retirement"
_MEND_BACKEND = "mend the backend or plugin that fails, and check again; see `kmsplugin doctor`"
_RESTORE_OBJECT = "restore each from a backup, or delete it with etcdctl: one such object fails every list"


def describe(batch: Batch) -> str:
    return f"{batch.count} in {layout.label(batch.resource)} (such as {', '.join(batch.examples[:3])})"


def summary(facts: Facts) -> str:
    return f"all {sum(batch.count for batch in facts.batches)} stored object(s) open on this node"


def lacks_provider(rules: Rules | None, batch: Batch) -> bool:
    if rules is None or batch.resource in layout.INTERNAL:
        return False
    return all(provider.name != batch.protection.provider for provider in rules.readers(batch.resource))


def open_here(facts: Facts) -> Iterator[Finding]:
    plan = facts.plan
    for batch in facts.batches:
        protection = batch.protection
        if lacks_provider(plan.rules, batch):
            yield _stranded(batch, plan.file or "this node's apiserver")
        elif protection.outcome == "damaged":
            yield Finding("failed", "opens", f"{describe(batch)} do not open: {protection.problem}", _RESTORE_OBJECT)
        elif protection.outcome == "unavailable":
            yield Finding("failed", "opens", f"{describe(batch)} do not open: {protection.problem}", _MEND_BACKEND)
        elif protection.outcome == "shut":
            cure = _RESTORE_KEY if protection.provider.startswith(KMS_V2) else "put the earlier key back in the file"
            yield Finding("failed", "opens", f"{describe(batch)} do not open: {protection.problem}", cure)
        elif protection.outcome == "untried":
            cure = "name the apiserver's file with --encryption-config"
            if plan.rules is not None:
                cure = "kmsplugin cannot ask a KMS v1 plugin, so move them with `kmsplugin reencrypt`"
            yield Finding("unproven", "opens", f"{describe(batch)} under {protection.provider} were not opened", cure)


def stranded(facts: Facts) -> Iterator[Finding]:
    """Only what the plan has no provider for."""
    file = facts.plan.file or "this node's apiserver"
    return (_stranded(batch, file) for batch in facts.batches if lacks_provider(facts.plan.rules, batch))


def lost(facts: Facts) -> Iterator[Finding]:
    """For objects that were opened with the recovery key alone."""
    for batch in facts.batches:
        protection = batch.protection
        if protection.problem:
            cure = "have the apiserver rewrite them with `kmsplugin reencrypt`, once recovery_public_key is this key's"
            cure = _RESTORE_OBJECT if protection.outcome == "damaged" else cure
            yield Finding("failed", "opens", f"{describe(batch)} do not open: {protection.problem}", cure)


def in_backup(facts: Facts) -> Iterator[Finding]:
    """For the objects of a snapshot, where a key that was not at hand is a failure like any other."""
    for batch in facts.batches:
        if (protection := batch.protection).outcome != "opens":
            problem = protection.problem or f"they are under {protection.provider}"
            yield Finding("failed", "opens", f"{describe(batch)} do not open: {problem}", backup_cure(protection))


def backup_cure(protection: Protection) -> str:
    if protection.outcome == "damaged":
        return "try another backup"
    if protection.ours:
        return (
            "give --keyring or its archive, --recovery-key, or a --config that has the key; undo a retirement in Vault"
        )
    if protection.provider.startswith("kms:"):
        return "only the plugin that wrote it can open it, so restore with that plugin"
    return "give the apiserver's file of that time with --encryption-config"


def open_elsewhere(facts: Facts) -> Iterator[Finding]:
    """What a running apiserver is known to lack. That it lacks nothing follows from the other two questions."""
    keys = facts.plan.keys
    for server in facts.apiservers:
        for batch in facts.batches:
            key_id = batch.protection.key_id
            if server.rules != facts.plan.rules and lacks_provider(server.rules, batch):
                yield _stranded(batch, f"the file that apiserver {server.name} has loaded")
            elif server.keys and key_id != keys.writes and keys.opens(key_id) and not server.keys.opens(key_id):
                evidence = f"{describe(batch)} are under {key_id}, which {server.name} lacked at its last check"
                yield Finding("failed", "opens", evidence, "give it that key, and run `kmsplugin check` there")


def _stranded(batch: Batch, file: str) -> Finding:
    provider, resource = batch.protection.provider, layout.label(batch.resource)
    how = "are plaintext" if provider == IDENTITY.name else f"are under {provider}"
    return Finding(
        "failed",
        "opens",
        f"{describe(batch)} {how}, and {file} has no {provider} for {resource}",
        f"keep that provider, or put it back, until `kmsplugin reencrypt --resource {resource}` has moved them",
    )
