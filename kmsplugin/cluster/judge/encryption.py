"""The third question: is all that should be encrypted under the active key, and written that way by all?"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from kmsplugin.cluster.encryption.rules import Rules
from kmsplugin.cluster.facts import Apiserver, Facts, digest
from kmsplugin.cluster.judge import sight
from kmsplugin.cluster.judge.agreement import resources_in
from kmsplugin.cluster.judge.findings import Finding
from kmsplugin.cluster.judge.objects import describe
from kmsplugin.core.errors import quoted
from kmsplugin.store import layout
from kmsplugin.store.census import Batch
from kmsplugin.store.resources import EVERYTHING, SECRETS, Resource, Selection
from kmsplugin.store.values import IDENTITY

_SAME_FILE = "have kmsplugin write on that node too, as docs/encryption.md shows"


@dataclass(frozen=True)
class Wanted:
    """What should be under kmsplugin's active key."""

    named: Selection
    encrypted: bool = False  # Also Secrets, and whatever a known file encrypts.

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


ALL_ENCRYPTED = Wanted(Selection(()), encrypted=True)


def written(facts: Facts, wanted: Wanted) -> Iterator[Finding]:
    yield from _with_kmsplugin(facts, wanted)
    for server in filter(sight.shows_keys, facts.apiservers):
        yield from _under_active_key(facts, server, _resources(facts, wanted))
    if facts.api_problem or facts.plan.rules is None or any(server.rules is None for server in facts.apiservers):
        yield Finding("unproven", "encrypted", "not every apiserver is known to write so", "see the findings above")


def able_to_follow(facts: Facts, wanted: Wanted) -> Iterator[Finding]:
    """What would keep an apiserver from writing under a new key. Being a key behind does not."""
    yield from (sight.too_old(each) for each in facts.apiservers if each.address and not sight.shows_keys(each))
    for server in filter(sight.shows_keys, facts.apiservers):
        ours = (facts.plan.keys.opens(facts.key_ids.get(each, "")) for each in server.key_digests.values())
        if not server.kms_problem and not any(ours):
            yield Finding("failed", "encrypted", f"apiserver {server.name} does not use this plugin", _SAME_FILE)
    yield from _with_kmsplugin(facts, wanted)


def counted(key_id: str, objects: int, written: int) -> Iterator[Finding]:
    """With no etcd to read: each object under a new key took one write under it, which some apiserver has counted."""
    if written < objects:
        evidence = (
            f"the apiservers wrote only {written} of {objects} object(s) under {key_id}; does kmsplugin only read?"
        )
        yield Finding("failed", "encrypted", evidence, "`kmsplugin check` on a control-plane node names the cause")


def stored(facts: Facts, wanted: Wanted) -> Iterator[Finding]:
    for batch in facts.batches:
        if wanted.covers(facts, batch.resource) and (problem := staleness(facts, batch)):
            resource = shlex.quote(layout.label(batch.resource))
            cure = f"once every apiserver writes them with kmsplugin, run `kmsplugin reencrypt --resource {resource}`"
            yield Finding("failed", "encrypted", f"{describe(batch)} are {problem}", cure)


def staleness(facts: Facts, batch: Batch) -> str | None:
    """How these objects differ from what kmsplugin would write now."""
    protection, plan = batch.protection, facts.plan
    if protection.provider == IDENTITY.name:
        return "plaintext"
    if not protection.ours:
        return f"under another provider, {quoted(protection.provider, 80)[1:-1]}"
    if protection.key_id != plan.keys.writes:
        return f"under an old key, {protection.key_id}"
    if plan.rules is not None:
        writer = plan.rules.writer(batch.resource)
        if writer.ours and writer.name != protection.provider:
            return f"under the provider {protection.provider}, while {writer.name} writes"
        return None
    names = {
        each.protection.provider for each in facts.batches if each.resource == batch.resource and each.protection.ours
    }
    if len(names) > 1:
        return f"under the provider {protection.provider}, one of {len(names)} names of which only one can write"
    return None


def lagging(facts: Facts) -> list[str]:
    """Why each apiserver that can be seen would not yet rewrite an object under the active key."""
    reasons = []
    for server in facts.apiservers:
        if server.kms_problem:
            reasons.append(sight.unhealthy(server))
        elif sight.shows_keys(server) and digest(facts.plan.keys.writes) not in server.key_digests.values():
            lag = "has another key id" if server.key_digests else "has no working KMS v2 provider"
            reasons.append(f"apiserver {server.name} {lag}")
    return reasons


def _known(facts: Facts) -> list[Rules]:
    return [rules for rules in (facts.plan.rules, *(server.rules for server in facts.apiservers)) if rules is not None]


def _how(provider: str) -> str:
    return "in plaintext" if provider == IDENTITY.name else f"with {provider}, not kmsplugin"


def _resources(facts: Facts, wanted: Wanted) -> list[Resource]:
    names = dict.fromkeys([*wanted.named.resources, *resources_in(*_known(facts))])
    return [resource for resource in names if wanted.covers(facts, resource)]


def _with_kmsplugin(facts: Facts, wanted: Wanted) -> Iterator[Finding]:
    plan, resources = facts.plan, _resources(facts, wanted)
    for server in facts.apiservers:
        if server.kms_problem:
            yield Finding("failed", "encrypted", sight.unhealthy(server), "run `kmsplugin doctor` on that node")
    for resource in resources:
        if plan.rules and not (writer := plan.rules.writer(resource)).ours:
            source = f"--from {shlex.quote(plan.file)} " if plan.file else ""
            command = f"kmsplugin encryption-config {source}--resource {shlex.quote(str(resource))}"
            evidence = f"{plan.file or 'this node'} writes {resource} {_how(writer.name)}"
            yield Finding("failed", "encrypted", evidence, f"roll out `{command}`, as docs/encryption.md shows")
    for server in facts.apiservers:
        for evidence in _other_writers(facts, server, resources):
            yield Finding("failed", "encrypted", f"apiserver {server.name} writes {evidence}", _SAME_FILE)


def _other_writers(facts: Facts, server: Apiserver, resources: list[Resource]) -> Iterator[str]:
    plan = facts.plan
    if server.rules is not None and server.rules != plan.rules:
        for resource in resources:
            writer, ours = server.rules.writer(resource), plan.rules.writer(resource) if plan.rules else None
            if not writer.ours:
                yield f"{resource} {_how(writer.name)}"
            elif ours and ours.ours and ours.name != writer.name:
                yield f"{resource} as {writer.name}, and {plan.file} as {ours.name}"
    elif server.rules is None and plan.rules is not None:
        writers = [plan.rules.writer(resource) for resource in plan.rules.resources]
        for kind in sorted(server.wrote):
            if not any(writer.is_of(kind) for writer in writers):
                yield f"with {kind}, which {plan.file} does not"


def _under_active_key(facts: Facts, server: Apiserver, resources: list[Resource]) -> Iterator[Finding]:
    active = facts.plan.keys.writes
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
        cure = "wait a minute after a rotation; else make `kmsplugin status` show one key id on every node"
        yield Finding("failed", "encrypted", f"apiserver {server.name} writes with {theirs}, not {active}", cure)
