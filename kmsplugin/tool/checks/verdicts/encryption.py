"""Is everything that should be encrypted under the active key, and does every apiserver use that key?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import quoted
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.checks.facts import Apiserver, Facts
from kmsplugin.tool.checks.verdicts import visibility
from kmsplugin.tool.checks.verdicts.agreement import resources_in
from kmsplugin.tool.checks.verdicts.node import described, not_encrypting
from kmsplugin.tool.checks.verdicts.objects import describe, how_to_rewrite, subjects
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.resources import EVERYTHING, SECRETS, Resource, Selection
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.served import meanings
from kmsplugin.tool.wording import counted

_SAME_FILE = "run `kmsplugin enable` on that node"


@dataclass(frozen=True)
class ChosenResources:
    """What should be under kmsplugin's active key."""

    named: Selection
    encrypted: bool = False  # Also Secrets, and whatever a known file encrypts.
    implied: bool = False  # No flag has asked for that, so it is no error if no file is known.

    @property
    def scope(self) -> Selection:
        """What must be scanned to find it."""
        return Selection((EVERYTHING,), self.named.namespaces) if self.encrypted else self.named

    def covers(self, facts: Facts, resource: Resource) -> bool:
        if resource in layout.INTERNAL:
            return False
        if any(layout.chooses(name, resource) for name in self.named.resources):
            return True
        return self.encrypted and (resource == SECRETS or any(rules.encrypts(resource) for rules in _known(facts)))


ALL_ENCRYPTED = ChosenResources(Selection(()), encrypted=True)


def written(facts: Facts, chosen: ChosenResources) -> Iterator[Finding]:
    yield from _with_kmsplugin(facts, chosen)
    for server in filter(visibility.shows_keys, facts.apiservers):
        yield from _under_active_key(facts, server, _resources(facts, chosen))
    if facts.api_problem or facts.here.rules is None or any(server.rules is None for server in facts.apiservers):
        yield visibility.for_lack_of_sight("encrypted", "not every apiserver is known to encrypt with the active key")


def able_to_follow(facts: Facts, chosen: ChosenResources) -> Iterator[Finding]:
    """What would keep an apiserver from writing under a new key. Being a key behind does not."""
    yield from (
        visibility.too_old(each) for each in facts.apiservers if each.address and not visibility.shows_keys(each)
    )
    for server in filter(visibility.shows_keys, facts.apiservers):
        ours = (facts.here.keys.opens(facts.key_ids.get(each, "")) for each in server.key_digests.values())
        if not server.kms_problem and not any(ours):
            yield Finding("failed", "encrypted", f"apiserver {server.name} does not use this plugin", _SAME_FILE)
    yield from _with_kmsplugin(facts, chosen)


def would_decrypt(facts: Facts, resources: Sequence[Resource]) -> Iterator[Finding]:
    """A rewrite stores an object with the first provider, which may be `identity` while others still decrypt."""
    files = [
        (facts.here.file, facts.here.rules),
        *((f"apiserver {each.name}", each.rules) for each in facts.apiservers),
    ]
    for name, rules in files:
        for resource in resources:
            if rules and rules.encrypts(resource) and rules.writer(resource) == IDENTITY:
                message = f"{name} stores {resource} in plaintext, so a rewrite would decrypt those that are encrypted"
                fix = "run `kmsplugin enable` to encrypt them, or `kmsplugin disable` if they are to be in plaintext"
                yield Finding("failed", "encrypted", message, fix)


def writes_counted(key_id: str, objects: int, written: int) -> Iterator[Finding]:
    """With no etcd to read: each object under a new key took one write under it, which some apiserver has counted."""
    if written < objects:
        message = (
            f"the apiservers wrote only {written} of {counted(objects, 'object')} under {key_id}, "
            "so kmsplugin may not be their first provider"
        )
        yield Finding("failed", "encrypted", message, "`kmsplugin check` on a control-plane node names the cause")


def stored(facts: Facts, chosen: ChosenResources) -> Iterator[Finding]:
    for group in facts.groups:
        if chosen.covers(facts, group.resource) and (problem := staleness(facts, group)):
            fix = activate_staged(facts, group.protection.key_id) or how_to_rewrite(
                facts, group, ", once every apiserver encrypts them with kmsplugin"
            )
            code = Code.PLAINTEXT if group.protection.provider == IDENTITY.name else Code.NONE
            yield Finding("failed", "encrypted", f"{describe(group)}: {problem}", fix, code=code, about=subjects(group))


def activate_staged(facts: Facts, key_id: str) -> str | None:
    """The fix if the cluster is ahead of this node, as after a restore of its keyring. A rewrite would move it back."""
    parsed, upcoming = keyid.parse(key_id), map(keyid.parse, facts.here.keys.upcoming)
    if parsed and any(each and each.kek == parsed.kek for each in upcoming):
        return f"run `kmsplugin key activate {parsed.version}`, since the cluster already uses that key"
    return None


def misspelt(facts: Facts) -> Iterator[Finding]:
    """Names that match nothing, while kubectl would take them for a resource that is then left in plaintext."""
    for name in unmatched(facts):
        for meant in meanings(name, facts.served or ()):
            if facts.here.rules and not facts.here.rules.encrypts(meant):
                message = f"the name {name} in {facts.here.file} matches nothing, so {meant} is not encrypted"
                yield Finding("failed", "encrypted", message, f"run `kmsplugin enable --resource {meant}`")


def unmatched(facts: Facts) -> list[Resource]:
    """The names that this node's file encrypts, and that the apiserver does not serve."""
    rules, served = facts.here.rules, facts.served
    if rules is None or served is None:
        return []
    return [
        name
        for name in rules.resources
        if rules.encrypts(name) and not any(name.covers(each.resource) for each in served)
    ]


def staleness(facts: Facts, group: ObjectGroup) -> str | None:
    """How these objects differ from what kmsplugin would write now."""
    protection, here = group.protection, facts.here
    if protection.provider == IDENTITY.name:
        return "plaintext"
    if not protection.ours:
        return f"under another provider, {quoted(protection.provider, 80)[1:-1]}"
    if here.keys.writes and protection.key_id != here.keys.writes:
        age = (
            "a newer key that is only staged on this node"
            if activate_staged(facts, protection.key_id)
            else "an old key"
        )
        return f"under {age}, {protection.key_id}"
    if here.rules is not None:
        writer = here.rules.writer(group.resource)
        if writer.ours and writer.name != protection.provider:
            return f"under the provider {protection.provider}, while new data goes under {writer.name}"
        return None
    names = {
        each.protection.provider for each in facts.groups if each.resource == group.resource and each.protection.ours
    }
    if len(names) > 1:
        return f"under the provider {protection.provider}, which is one of {len(names)} names in use for kmsplugin"
    return None


def not_on_active_key(facts: Facts) -> list[str]:
    """Why each apiserver that can be seen would not yet rewrite an object under the active key."""
    reasons = []
    for server in facts.apiservers:
        if server.kms_problem:
            reasons.append(visibility.unhealthy(server))
        elif visibility.shows_keys(server) and digest(facts.here.keys.writes) not in server.key_digests.values():
            lag = "does not use the active key yet" if server.key_digests else "has no working KMS v2 provider"
            reasons.append(f"apiserver {server.name} {lag}")
    return reasons


def _known(facts: Facts) -> list[Rules]:
    return [rules for rules in (facts.here.rules, *(server.rules for server in facts.apiservers)) if rules is not None]


def _resources(facts: Facts, chosen: ChosenResources) -> list[Resource]:
    names = dict.fromkeys([*chosen.named.resources, *resources_in(*_known(facts))])
    return [resource for resource in names if chosen.covers(facts, resource)]


def _with_kmsplugin(facts: Facts, chosen: ChosenResources) -> Iterator[Finding]:
    here, resources = facts.here, _resources(facts, chosen)
    for server in facts.apiservers:
        if server.kms_problem:
            yield Finding("failed", "encrypted", visibility.unhealthy(server), "run `kmsplugin doctor` on that node")
    yield from filter(None, (not_encrypting(here, resource) for resource in resources))
    for server in facts.apiservers:
        for message in _other_writers(facts, server, resources):
            yield Finding("failed", "encrypted", f"apiserver {server.name} stores {message}", _SAME_FILE)


def _other_writers(facts: Facts, server: Apiserver, resources: list[Resource]) -> Iterator[str]:
    here = facts.here
    if server.rules is not None and server.rules != here.rules:
        for resource in resources:
            writer, ours = server.rules.writer(resource), here.rules.writer(resource) if here.rules else None
            if not writer.ours:
                yield f"{resource} {described(writer)}"
            elif ours and ours.ours and ours.name != writer.name:
                yield f"{resource} as {writer.name}, and {here.file} as {ours.name}"
    elif server.rules is None and here.rules is not None:
        writers = [here.rules.writer(resource) for resource in here.rules.resources]
        for kind in sorted(server.wrote):
            if not any(writer.is_of(kind) for writer in writers):
                yield f"objects with {kind}, which {here.file} does not"


def _under_active_key(facts: Facts, server: Apiserver, resources: list[Resource]) -> Iterator[Finding]:
    active = facts.here.keys.writes
    if server.kms_problem or not active:
        return
    if server.rules is not None:
        writers = {server.rules.writer(resource) for resource in resources}
        shown = [server.key_digests.get(provider.name, "") for provider in writers if provider.ours]
        behind = any(each != digest(active) for each in shown)
    else:
        shown = list(server.key_digests.values())
        behind = digest(active) not in shown
    if behind and not shown:
        yield Finding("failed", "encrypted", f"apiserver {server.name} does not use this plugin", _SAME_FILE)
    elif behind:
        theirs = ", ".join(sorted({facts.key_ids.get(each, "a key that this node lacks") for each in shown}))
        fix = (
            "after a rotation, wait a minute. Otherwise, "
            "make sure that `kmsplugin status` shows the same key id on every node"
        )
        yield Finding(
            "failed",
            "encrypted",
            f"apiserver {server.name} encrypts with {theirs}, not {active}",
            activate_staged(facts, theirs) or fix,
            about=tuple(sorted({facts.key_ids[each] for each in shown if each in facts.key_ids})),
        )
