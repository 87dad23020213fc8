"""Can every stored object be decrypted with this node's providers and keys?"""

import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.etcd.values import IDENTITY, KMS_V2
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.wording import counted

RESTORE_KEY = "give this node the key: import the newest keyring, keep or put back its backend, or undo its retirement"
_FIX_BACKEND = "fix the backend or plugin that is failing; `kmsplugin doctor` says how"
_RESTORE_OBJECT = (
    "restore each from a backup, or delete it with etcdctl: one such object makes every list of that resource fail"
)


def describe(group: ObjectGroup) -> str:
    return (
        f"{counted(group.count, 'object')} in {layout.label(group.resource)} (such as {', '.join(group.examples[:3])})"
    )


def object_name(group: ObjectGroup) -> str:
    """That of its first object, which tells one group from another."""
    return "/".join([layout.label(group.resource), *group.examples[:1]])


def subjects(group: ObjectGroup) -> tuple[str, ...]:
    """What a finding on these objects is about."""
    return tuple(filter(None, (object_name(group), group.protection.key_id)))


def summary(facts: Facts) -> str:
    return f"this node can read every stored object ({sum(group.count for group in facts.groups)} in all)"


def lacks_provider(rules: Rules | None, group: ObjectGroup) -> bool:
    if rules is None or group.resource in layout.INTERNAL:
        return False
    return all(provider.name != group.protection.provider for provider in rules.readers(group.resource))


def open_here(facts: Facts) -> Iterator[Finding]:
    here = facts.here
    for group in facts.groups:
        protection = group.protection
        if lacks_provider(here.rules, group):
            yield _stranded(group, here.file or "this node's apiserver")
        elif protection.outcome == "untried":
            fix = "name the apiserver's file with --encryption-config"
            if here.rules is not None:
                fix = "kmsplugin cannot ask a KMS v1 plugin, so move them with `kmsplugin reencrypt`"
            yield Finding(
                "unproven",
                "opens",
                f"{describe(group)} under {protection.provider} could not be tested",
                fix,
                about=subjects(group),
            )
        elif protection.outcome != "opens":
            yield unopened(group)


def unopened(group: ObjectGroup) -> Finding:
    protection = group.protection
    no_key = RESTORE_KEY if protection.provider.startswith(KMS_V2) else "put the earlier key back in the file"
    fix = {"damaged": _RESTORE_OBJECT, "unavailable": _FIX_BACKEND, "no key": no_key}[protection.outcome]
    message = f"{describe(group)} cannot be decrypted: {protection.problem}"
    return Finding("failed", "opens", message, fix, code=protection.code, about=subjects(group))


def stranded(facts: Facts) -> Iterator[tuple[ObjectGroup, Finding]]:
    """Only what this node's file has no provider for."""
    file = facts.here.file or "this node's apiserver"
    return ((group, _stranded(group, file)) for group in facts.groups if lacks_provider(facts.here.rules, group))


def lost(facts: Facts) -> Iterator[Finding]:
    """For objects that were opened with the recovery key alone."""
    for group in facts.groups:
        protection = group.protection
        if protection.problem:
            fix = "have the apiserver rewrite them with `kmsplugin reencrypt`, once recovery_public_key is this key's"
            fix = _RESTORE_OBJECT if protection.outcome == "damaged" else fix
            yield Finding("failed", "opens", f"{describe(group)} cannot be decrypted: {protection.problem}", fix)


def in_backup(facts: Facts) -> Iterator[Finding]:
    """For the objects of a snapshot, where a key that was not at hand is a failure like any other."""
    for group in facts.groups:
        if lacks_provider(facts.here.rules, group):
            fix = "restore with the file of the backup's day, or add that provider after the others in this one"
            yield replace(_stranded(group, facts.here.file), fix=fix)
        elif (protection := group.protection).outcome != "opens":
            problem = protection.problem or f"they are under {protection.provider}"
            yield Finding(
                "failed", "opens", f"{describe(group)} cannot be decrypted: {problem}", backup_fix(protection)
            )


def backup_fix(protection: Protection) -> str:
    if protection.outcome == "damaged":
        return "try another backup"
    if protection.ours:
        return (
            "give the key with --keyring (a keyring or its archive), --recovery-key or --config. In Vault, "
            "undo its retirement"
        )
    if protection.provider.startswith("kms:"):
        return "only the plugin that wrote it can open it, so restore with that plugin"
    return "give the apiserver's file of that time with --encryption-config"


def open_elsewhere(facts: Facts) -> Iterator[Finding]:
    """What a running apiserver is known to lack. That it lacks nothing follows from the other two questions."""
    keys = facts.here.keys
    for server in facts.apiservers:
        for group in facts.groups:
            key_id = group.protection.key_id
            if server.rules != facts.here.rules and lacks_provider(server.rules, group):
                yield _stranded(group, f"the file that apiserver {server.name} has loaded")
            elif server.keys and key_id != keys.writes and keys.opens(key_id) and not server.keys.opens(key_id):
                message = f"{describe(group)}: stored under {key_id}, which {server.name} lacked at its last check"
                yield Finding(
                    "failed",
                    "opens",
                    message,
                    "give it that key, and run `kmsplugin check` there",
                    about=subjects(group),
                )


def _stranded(group: ObjectGroup, file: str) -> Finding:
    provider, resource = group.protection.provider, layout.label(group.resource)
    how = "in plaintext" if provider == IDENTITY.name else f"under {provider}"
    return Finding(
        "failed",
        "opens",
        f"{describe(group)}: stored {how}, but {file} has no {provider} for {resource}",
        f"keep that provider, or put it back, until `kmsplugin reencrypt --resource {resource}` has moved them",
        about=subjects(group),
    )


def how_to_rewrite(facts: Facts, group: ObjectGroup, then: str = "") -> str:
    """The way to get these objects under the active key. The API cannot write every object that etcd holds."""
    command = f"run `kmsplugin reencrypt --resource {shlex.quote(layout.label(group.resource))}`{then}"
    if group.resource == layout.OUTSIDE:
        return "rewrite them through the cluster that owns them"
    if facts.served is not None and not any(layout.chooses(each.resource, group.resource) for each in facts.served):
        return (
            f"the API does not serve {layout.label(group.resource)}, "
            f"so {serve_again(group.resource, facts.storage.prefix)}. Once it is served, {command}"
        )
    namespaces = {name.partition("/")[0] for name in group.examples if "/" in name}
    if facts.namespaces is not None and (gone := sorted(namespaces - facts.namespaces)):
        return f"{create_again(gone)}, and {command}"
    return command


def create_again(namespaces: Sequence[str]) -> str:
    commands = " && ".join(shlex.join(["kubectl", "create", "namespace", each]) for each in namespaces)
    return f"the API cannot write an object whose namespace was force-deleted, so run `{commands}`"


def serve_again(resource: Resource, prefix: str) -> str:
    delete = shlex.join(["etcdctl", "del", "--prefix", prefix + layout.folder_of(resource)])
    return (
        "either apply its CRD again with `served: true`, "
        f"or take an etcd snapshot and delete the objects with `{delete}`"
    )
