"""Chooses the next step of `rotate-keys`. It does no I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.actions.engine import Do, Done, Refuse, Scan, Step, Wait
from kmsplugin.tool.actions.reencrypt import steps as reencrypt
from kmsplugin.tool.actions.reencrypt.steps import Rewrite, RewriteState
from kmsplugin.tool.actions.rotate import exchange_steps
from kmsplugin.tool.actions.rotate.exchange_steps import ROTATING, ExchangeState
from kmsplugin.tool.checks.verdicts import encryption, next_event, visibility
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.checks.verdicts.objects import describe
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding, failures


@dataclass(frozen=True)
class Trial:
    """What is slow to find out."""

    # What the backend, the operator's rights or etcd's free space have against a rotation.
    objections: Sequence[Finding] = ()
    groups: Sequence[ObjectGroup] = ()  # The stored objects, if a key is staged.


@dataclass(frozen=True)
class RotationState:
    """All that the choice depends on."""

    rewrite: RewriteState
    chosen: ChosenResources
    # Whether the active key is to be replaced. One that was added after this command began never is.
    due: bool
    timer: bool = False  # Whether --if-older-than was given.
    dry_run: bool = False
    own_keyring: bool = False  # Whether the key is in a keyring of this node's, and not in a backend for all.
    added: Kek | None = None  # By this run.
    trial: Trial | None = None
    several_keyrings: bool = False  # Whether other nodes have copies of that keyring.
    exchange: ExchangeState | None = None  # With several keyrings, if this node's apiserver is seen.
    given_up: bool = False  # The rotation that this run took part in has gone from the Lease before its end.
    rewrite_failed: bool = False  # Whether the apiserver has refused to rewrite some object in this run.

    @property
    def under_way(self) -> exchange_steps.Rotation | None:
        return exchange_steps.under_way(self.exchange) if self.exchange else None


@dataclass(frozen=True)
class AddKey:
    """Add a version, and have it encrypt."""


Action = AddKey | Rewrite | exchange_steps.Action


def choose(now: RotationState) -> Step[Action]:
    active = keyid.parse(now.rewrite.facts.here.keys.writes)
    if now.added:
        if active and active.version < now.added.version:
            fix = "see `kmsplugin status`"
            return Wait([Finding("unproven", "seen", "the daemon has not switched to the new key", fix)], False)
        return reencrypt.choose(now.rewrite)
    if now.several_keyrings and (step := _go_on_with_other_nodes(now)):
        return step
    if now.timer and now.own_keyring and active and active.recovery is None:
        message = "this keyring has no recovery key, and nobody would be there to back up a key that a timer makes"
        fix = "set one as docs/recovery.md shows, or rotate by hand, without --if-older-than"
        return Refuse([Finding("failed", "seen", message, fix)])
    if now.exchange and (now.due or now.exchange.nodes_disagree):
        return _take_part(now, exchange_steps.next_rotation(now.exchange))
    if now.due:
        return _unless_objected_to(now, "nothing was changed", Do(AddKey(), ROTATING))
    step = _finish_rewrite(now)
    # A dry run ends before the rewrite, so it makes the proof that would follow it.
    if now.timer and (isinstance(step, Done) or (now.dry_run and isinstance(step, Do))):
        return _unless_objected_to(now, "the rotation would fail when it is due", step)
    return step


def _go_on_with_other_nodes(now: RotationState) -> Step[Action] | None:
    """None if no rotation is under way."""
    facts, exchange = now.rewrite.facts, now.exchange
    if now.rewrite.daemon_problem:
        return Refuse([now.rewrite.daemon_problem])
    if facts.here.keys.migrating:
        return Refuse([Finding("failed", "seen", "a migration has not ended on this node", "run `kmsplugin migrate`")])
    if now.given_up:
        message = "this rotation was given up, or etcd was restored, and nothing is lost"
        return Refuse([Finding("failed", "agree", message, "run this command again to begin another")])
    if exchange is None:
        unseen = Finding("unproven", "seen", "this node's apiserver does not answer", "bring it back")
        return Wait(list(visibility.of_apiservers(facts)) if facts.api_problem else [unseen])
    if step := exchange_steps.leaving(exchange):
        return step
    return _take_part(now, now.under_way) if now.under_way else None


def _take_part(now: RotationState, rotation: exchange_steps.Rotation) -> Step[Action]:
    if step := exchange_steps.choose(rotation):
        return step if rotation.is_joined else _unless_objected_to(now, "nothing was changed", step)
    last_stage = reencrypt.choose(now.rewrite)
    if isinstance(last_stage, Done) and not now.rewrite_failed:
        return Do(exchange_steps.End(), ROTATING)
    return last_stage


def _finish_rewrite(now: RotationState) -> Step[Action]:
    """After a run that was cut short, or a rotation that was made elsewhere."""
    facts = now.rewrite.facts
    if now.rewrite.daemon_problem:
        return Refuse([now.rewrite.daemon_problem])
    if objections := list(encryption.able_to_follow(facts, now.chosen)):
        return Refuse(objections)
    if facts.here.keys.upcoming:
        if now.trial is None:
            return Scan()
        for group in now.trial.groups:
            if fix := encryption.activate_staged(facts, group.protection.key_id):
                message = f"a rewrite would move {describe(group)} back to an older key"
                return Refuse([Finding("failed", "encrypted", message, fix)])
    return reencrypt.choose(now.rewrite)


def _unless_objected_to(now: RotationState, consequence: str, step: Step[Action]) -> Step[Action]:
    objections = list(_against_rotating(now))
    if not objections:
        if now.trial is None:
            return Scan()
        objections = list(now.trial.objections)
    if objections:
        return Refuse([replace(each, message=f"{consequence}: {each.message}") for each in objections])
    return step


def _against_rotating(now: RotationState) -> Iterator[Finding]:
    facts = now.rewrite.facts
    keys = facts.here.keys
    yield from failures(visibility.of_etcds(facts))
    if now.rewrite.daemon_problem:
        yield now.rewrite.daemon_problem
    if keys.problem:
        yield Finding("failed", "seen", f"the daemon's backend {keys.problem}", code=keys.code)
    if facts.api_problem:
        fix = visibility.api_fix(facts, "deploy/rbac-cluster.yaml")
        yield Finding("failed", "seen", f"cannot watch the apiservers: {facts.api_problem}", fix)
    if now.exchange:
        # A node that is away is waited for. One that is behind must get the others' key, whatever else is wrong.
        if not (now.exchange.nodes_disagree or now.under_way):
            yield from encryption.able_to_follow(facts, now.chosen)
        return
    yield from encryption.able_to_follow(facts, now.chosen)
    if now.own_keyring:
        yield from next_event.of_down_nodes(facts)
    for problem in facts.unreachable:
        yield Finding("unproven", "seen", problem)
    yield from (visibility.out_of_reach(server) for server in facts.apiservers if server.address is None)
