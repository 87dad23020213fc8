"""Of all that is wrong, which is the root cause, and which findings only follow from it?"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kmsplugin.daemon.codes import Code
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.verdicts import advice, node, objects
from kmsplugin.tool.checks.verdicts.objects import describe
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.finding import Finding

KEEP_RUNNING = "do not restart the daemon or any apiserver that still runs: its memory may hold the last copy of a key"
_KEEP_APISERVERS = "do not restart an apiserver that can still read: its memory holds keys"
_KEEP_OBJECTS = "Do not force-delete an object that Kubernetes calls corrupt: it is sound, and only its key is missing"


class _Cause(NamedTuple):
    finding: Finding
    explains: Callable[[Finding], bool]


def explained(facts: Facts, findings: Sequence[Finding], plugin: Finding | None = None) -> list[Finding]:
    """Puts the root cause first, and marks what follows from it.

    `plugin` is why the daemon does not work, from a caller that has looked closer than the daemon's own report.
    """
    keys = facts.here.keys
    # A daemon that has refused a reload has a problem, and still works.
    plugin = plugin or (None if keys.opens(keys.writes) else next(node.of_writer(keys), None))
    cause = next(_causes(facts, plugin), None)
    if cause is None:
        return list(findings)
    rest = [each for each in findings if each.message != cause.finding.message]
    follow = [each for each in rest if each.status in ("failed", "unproven") and cause.explains(each)]
    folded = [replace(each, fix="fix the first finding", follows=True) for each in follow]
    return [cause.finding, *folded, *(each for each in rest if each not in follow)]


def _causes(facts: Facts, plugin: Finding | None) -> Iterator[_Cause]:
    """In the order in which an apiserver needs things: its file, its plugin, the keys, and the stored values."""
    here = facts.here
    ours = [group for group in facts.groups if group.protection.ours]
    in_use = bool(ours) or (here.rules is not None and any(each.ours for each in here.rules.all_providers))
    if here.overridden:
        # Every other finding is about the settings that this leaves, and its fix may be a restart.
        yield _Cause(replace(here.overridden, caution=_KEEP_APISERVERS), lambda other: True)
    yield from _of_file(facts)
    if plugin and in_use:
        if ours and (fix := advice.if_key_is_gone(facts, plugin.code, ours[0].protection)):
            plugin = replace(plugin, fix=fix)
        yield _of_node(replace(plugin, caution=f"{KEEP_RUNNING}. {_KEEP_OBJECTS}"))
    for problem in here.mount_problems:
        if problem.code is Code.NOT_MOUNTED:
            fix = "run `kmsplugin enable`, which adds the mount"
            yield _of_node(replace(problem, fix=fix, caution=_KEEP_APISERVERS))
    yield from _of_objects(facts)
    if not in_use and (finding := node.not_encrypting(here, SECRETS)):
        yield _Cause(finding, lambda other: other.topic == "encrypted")


def _of_file(facts: Facts) -> Iterator[_Cause]:
    here, caution = facts.here, f"{_KEEP_APISERVERS}. {_KEEP_OBJECTS}"
    if here.refused:
        anew = advice.how_to_rebuild_file(facts)
        fix = "correct the file, or restore it from a backup" + (
            f". Or to make it anew from what etcd holds, {anew}" if anew else ""
        )
        yield _of_node(_failure("seen", here.problem, fix, _KEEP_APISERVERS))
    for group, finding in objects.stranded(facts):
        if here.file:
            yield _of_node(replace(finding, fix=advice.how_to_add_provider(facts, group), caution=caution))
        else:
            message = (
                "this node's apiserver is set up with no --encryption-provider-config, "
                f"and {describe(group)} cannot be read without one"
            )
            yield _of_node(_failure("opens", message, "run `kmsplugin enable`, which puts the flag back", caution))
    for group in facts.groups:
        name, key_id = group.protection.provider, group.protection.key_id
        if name in here.plugin_problems and here.keys.opens(key_id):
            message = f"{here.file} gives {name} another endpoint than this daemon's: {here.plugin_problems[name]}"
            yield _of_node(_failure("seen", message, advice.how_to_add_provider(facts, group), caution))


def _of_objects(facts: Facts) -> Iterator[_Cause]:
    closed = [group for group in facts.groups if group.protection.outcome in ("no key", "unavailable", "damaged")]
    opened = {group.protection.key_id for group in facts.groups if group.protection.outcome == "opens"}
    for group in sorted(closed, key=lambda group: group.protection.outcome == "damaged"):
        protection, caution = group.protection, f"{KEEP_RUNNING}. {_KEEP_OBJECTS}"
        finding = objects.unopened(group)
        if protection.outcome == "no key" and protection.ours:
            finding = replace(finding, fix=advice.how_to_get_key(facts, protection))
        elif (
            protection.outcome == "damaged"
            and protection.key_id
            and protection.key_id not in opened
            and group.count > 1
            and protection.code is not Code.OBJECT_ALTERED
        ):
            message = (
                f"nothing under {protection.key_id} opens, so another key may have taken its place: {finding.message}"
            )
            finding = replace(finding, message=message, fix=advice.how_to_get_key(facts, protection))
        elif protection.outcome == "damaged":
            finding, caution = replace(finding, fix=advice.how_to_replace_object(facts, group)), ""
        alike = [
            each
            for each in closed
            if (each.protection.outcome, each.protection.key_id) == (protection.outcome, protection.key_id)
        ]
        yield _Cause(replace(finding, caution=caution), _about(alike))


def _failure(topic: str, message: str, fix: str, caution: str) -> Finding:
    return Finding("failed", topic, message, fix, caution=caution)


def _of_node(finding: Finding) -> _Cause:
    """While the node cannot decrypt, little else that the rules say can be trusted. Plaintext is a fault of its own."""
    topics = ("opens", "agree", "encrypted", "daemon", "apiserver")

    def explains(other: Finding) -> bool:
        if other.code is Code.PLAINTEXT:
            return False
        return other.topic in topics or other.code is Code.APISERVERS_UNSEEN

    return _Cause(finding, explains)


def _about(groups: Sequence[ObjectGroup]) -> Callable[[Finding], bool]:
    """Objects that do not open explain whatever else concerns them, and unless they are damaged, their key."""
    subjects = {objects.object_name(group) for group in groups}
    subjects |= {group.protection.key_id for group in groups if group.protection.outcome != "damaged"}

    def explains(other: Finding) -> bool:
        if other.topic == "apiserver" or other.code is Code.APISERVERS_UNSEEN:
            return True
        return not subjects.isdisjoint(other.about)

    return explains
