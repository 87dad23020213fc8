"""The command that gets stored objects readable again. A word in capitals is for the operator to fill in."""

import shlex
from pathlib import Path

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.values import IDENTITY, KMS_V2

_THEN_LOAD = "Then restart this node's apiserver, unless it reloads the file by itself"


def how_to_add_provider(facts: Facts, group: ObjectGroup) -> str:
    """For a provider that stored objects need, and that this node's file lacks or points elsewhere."""
    file, provider = facts.here.file, group.protection.provider
    if group.protection.ours:
        return _new_file(facts, ["--from", file, "--name", provider.removeprefix(KMS_V2)], group)
    if provider == IDENTITY.name:
        return (
            how_to_rebuild_file(facts, group) or f"add `- identity: {{}}` as the last provider in {file}. {_THEN_LOAD}"
        )
    earlier = f"OLD_FILE is an earlier file that has {provider}, such as {file}.before-kmsplugin"
    return f"{_new_file(facts, ['--from', 'OLD_FILE'], group)}. {earlier}"


def how_to_rebuild_file(facts: Facts, group: ObjectGroup | None = None) -> str | None:
    """Makes the file from what etcd holds. That cannot be done if an object needs any provider but one of ours."""
    providers = {each.protection.provider for each in facts.groups} - {IDENTITY.name}
    if len(providers) != 1 or not any(each.protection.ours for each in facts.groups):
        return None
    return _new_file(facts, ["--name", providers.pop().removeprefix(KMS_V2)], group)


def _new_file(facts: Facts, flags: list[str], group: ObjectGroup | None) -> str:
    rules = facts.here.rules
    names = [str(each) for each in rules.resources if rules.writer(each).ours] if rules else []
    names += [layout.label(each.resource) for each in facts.groups if each.protection.ours or each is group]
    resources = [word for name in dict.fromkeys(names) for word in ("--resource", name)]
    command = shlex.join(["kmsplugin", "encryption-config", *flags, *resources])
    # The file may hold keys, so the new one is private and the old one is kept.
    draft, file = shlex.quote(f"{facts.here.file}.new"), shlex.quote(facts.here.file)
    return f"run `(umask 077; {command} > {draft}) && mv --backup=numbered {draft} {file}`. {_THEN_LOAD}"


def if_key_is_gone(facts: Facts, code: Code, protection: Protection) -> str | None:
    """The daemon says to make a key, since it cannot know that objects are stored under the one that is gone."""
    if code is Code.NO_SUCH_KEY:
        make = (
            "kmsplugin key init --force --token-file TOKEN_FILE"
            if protection.key_id.startswith("vault:")
            else "kmsplugin key init --force"
        )
        return f"restore that key from the backend's own backup. A new key opens nothing. {_recover(protection, make)}"
    if code is Code.KEYRING_MISSING:
        if facts.here.keys.writes:
            return f"run {_import(facts)}. If there is no copy, follow docs/migration.md#a-deleted-keyring"
        recover = _recover(protection, "kmsplugin key init --force")
        return f"run {_import(facts)}. A new keyring opens nothing. {recover}"
    return None


def _import(facts: Facts) -> str:
    """It names the keyring, since a config has two during a move from one to another."""
    named = ["--keyring", facts.here.keys.keyring] if facts.here.keys.keyring else []
    command = shlex.join(["kmsplugin", "key", "import", *named, "BACKUP"])
    return f"`{command}`, with a backup of the keyring or another node's `kmsplugin key export`"


def how_to_get_key(facts: Facts, protection: Protection) -> str:
    keys, wanted = facts.here.keys, keyid.parse(protection.key_id)
    if protection.code is Code.KEY_RETIRED:
        return f"{protection.fix}, and then `kmsplugin migrate`"
    versions = [
        each.version for each in map(keyid.parse, keys.holds) if each and wanted and each.backend == wanted.backend
    ]
    keyring = shlex.quote(keys.keyring)
    if wanted is None or wanted.backend != "local":
        fix = (
            "restore that key in its backend"
            if versions
            else "put its backend back in the config, last, and run `systemctl reload kmsplugin`"
        )
    elif not keys.keyring or (wanted.version in versions and _holds_most(facts)):
        fix = "they are under another keyring, so run `kmsplugin migrate --keyring BACKUP`, with a copy of that one"
    elif wanted.version in versions:
        draft = shlex.quote(f"{keys.keyring}.new")
        command = f"kmsplugin key import --keyring {draft} BACKUP && mv --backup=numbered {draft} {keyring}"
        fix = f"{keys.keyring} is not this cluster's keyring, so run `{command}`, with a copy of the right one"
    elif wanted.version < max(versions, default=0):
        archive = Path(keys.keyring).with_stem(f"{Path(keys.keyring).stem}.archive")
        fix = f"that key was retired, so run `kmsplugin migrate --keyring {shlex.quote(str(archive))}`"
    else:
        fix = f"this node's keyring is older than the cluster's, so run {_import(facts)}"
    return f"{fix}. {_recover(protection)}"


def _holds_most(facts: Facts) -> bool:
    """Of two keyrings that are both in use, the one with more objects under it is taken for the cluster's own."""
    local = [group for group in facts.groups if group.protection.key_id.startswith("local:")]
    return sum(group.count if facts.here.keys.opens(group.protection.key_id) else -group.count for group in local) > 0


def _recover(protection: Protection, make_key: str = "") -> str:
    if protection.sealed_to is None:
        return (
            "No recovery key covers these objects. If the key is lost for good, "
            "only an apiserver that has not restarted can still rewrite them; see docs/migration.md#a-lost-kek"
        )
    command = "kmsplugin migrate --recovery-key RECOVERY_KEY"
    if make_key:
        command = f"{make_key} && {command}"
    return (
        f"If it is lost for good, recover with the recovery key {protection.sealed_to}: `{command}`. "
        "With several nodes, see docs/migration.md#a-lost-kek"
    )


def how_to_replace_object(facts: Facts, group: ObjectGroup) -> str:
    key = shlex.quote(facts.storage.prefix + layout.folder_of(group.resource) + group.examples[0])
    return (
        f"take an etcd snapshot, delete the object with `etcdctl del {key}`, and create it again. "
        "`kmsplugin snapshot get` prints it from a backup. One such object makes every list of its resource fail"
    )
