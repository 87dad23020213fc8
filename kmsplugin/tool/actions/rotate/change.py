"""`rotate-keys` on the engine: what it looks at, and what each of its actions does."""

import functools
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.actions.engine import DEFAULT_WAIT, Do, Done, Engine, Step, Wait
from kmsplugin.tool.actions.reencrypt.change import Reencryption, Request, Targets, raise_unless_done
from kmsplugin.tool.actions.reencrypt.result import Result
from kmsplugin.tool.actions.reencrypt.steps import Rewrite
from kmsplugin.tool.actions.rotate import exchange_steps, steps
from kmsplugin.tool.actions.rotate.exchange import KeyExchange
from kmsplugin.tool.actions.rotate.rights import require_rights
from kmsplugin.tool.actions.rotate.steps import Action, AddKey, RotationState, Trial
from kmsplugin.tool.actions.turns import waiting_for_turn
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import encryption
from kmsplugin.tool.client import DaemonClient
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.admin import KeyAdmin
from kmsplugin.tool.keys.local import LocalAdmin
from kmsplugin.tool.kube.client import Unreachable
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.output import tell
from kmsplugin.tool.wording import format_duration

FINISH = "`kmsplugin reencrypt`, with the same options, finishes the job."
# A timer's run that still waits for other nodes after this long fails, so that somebody looks.
_OVERDUE = 3 * 86400


@dataclass(frozen=True)
class Surveyed:
    """The state that a step is chosen from, and the resources that a rewrite would patch."""

    state: RotationState
    targets: Targets
    key_age: float | None  # In seconds, when the command began. None if the backend does not say.

    @property
    def key_id(self) -> str:
        """The key id that this node's daemon encrypts with."""
        return self.targets.state.facts.here.keys.writes


def rotate_keys(
    request: Request, max_age: float | None, survey: Survey, daemon: DaemonClient, admin: KeyAdmin
) -> Result:
    """With a `max_age`, it replaces only a key that is older than that many seconds."""
    change = Rotation(request, max_age, survey, daemon, admin)
    try:
        ending = Engine(change, survey, request.wait).run(dry_run=request.dry_run)
        if ending.state and ending.state.state.several_keyrings and isinstance(ending.step, Wait):
            return _waiting(ending.state.state, ending.step, change, dry_run=request.dry_run)
        if not (request.dry_run and isinstance(ending.step, Wait)):
            raise_unless_done(ending.step, DEFAULT_WAIT if request.wait is None else request.wait)
        assert ending.state
        return change.result(ending.state)
    except (KmsError, KeyboardInterrupt) as error:
        if change.added:
            cause = str(error) or "interrupted"
            raise KmsError(f"{cause}\n{change.added.id} was added, and nothing is lost. {FINISH}") from None
        if isinstance(error, KeyboardInterrupt) and change.exchange and change.exchange.took_part:
            raise KmsError("interrupted, and nothing is lost; run the same command again to continue") from None
        if isinstance(error, KeyboardInterrupt):
            raise KmsError(f"interrupted. If `kmsplugin key list` shows a new key, {FINISH}") from None
        raise


def give_up(survey: Survey, admin: KeyAdmin) -> bool:
    """Ends the rotation that is under way on several nodes, and returns whether there was one. No keyring changes."""
    if not isinstance(admin, LocalAdmin):
        raise ConfigError("--give-up is for a local keyring. With this backend, a rotation never waits for other nodes")
    with waiting_for_turn(survey, exchange_steps.ROTATING):
        return KeyExchange(survey, admin).end() > 0


def _waiting(state: RotationState, step: Wait, change: "Rotation", *, dry_run: bool) -> Result:
    rotation = state.under_way
    if rotation and state.timer and (waited := rotation.state.now - rotation.begun) > _OVERDUE:
        first = step.findings[0]
        raise KmsError(f"the rotation has not ended in {format_duration(waited)}: {first.message}", first.fix)
    return Result(
        ok=False,
        key_id=state.rewrite.facts.here.keys.writes,
        dry_run=dry_run,
        resources=[],
        failures=[],
        verification=None,
        findings=step.findings,
        left_out=[],
        rotated=change.has_added_a_key,
        stage=rotation.stage if rotation else 0,
    )


class Rotation:
    """Replaces the active key, and then does what `reencrypt` does."""

    def __init__(
        self, request: Request, max_age: float | None, survey: Survey, daemon: DaemonClient, admin: KeyAdmin
    ) -> None:
        self._request, self._max_age, self._survey, self._admin = request, max_age, survey, admin
        self._reencryption = Reencryption(request, survey, daemon, for_rotation=True)
        self._began = datetime.now(UTC)
        self._first_key_id: str | None = None
        self._tell_once = functools.cache(tell)
        self.added: Kek | None = None
        self.exchange = KeyExchange(survey, admin) if isinstance(admin, LocalAdmin) else None

    @property
    def has_added_a_key(self) -> bool:
        return self.added is not None or (self.exchange is not None and self.exchange.added_key)

    def survey(self) -> Surveyed:
        targets = self._reencryption.survey(wait_for_leases=self.added is None)
        key_id, age = targets.state.facts.here.keys.writes, self._age(targets)
        if self._first_key_id is None:
            self._first_key_id = key_id
        old_enough = self._max_age is None or age is None or age > self._max_age
        state = RotationState(
            targets.state,
            self._request.chosen,
            due=old_enough and key_id == self._first_key_id,
            timer=self._max_age is not None,
            dry_run=self._request.dry_run,
            own_keyring=self._admin.copied_by_hand,
            added=self.added,
        )
        facts, exchange = targets.state.facts, self.exchange
        if exchange and not self.added and (exchange.took_part or exchange.is_needed(facts)):
            state = replace(
                state,
                due=state.due and not exchange.took_part,
                several_keyrings=True,
                exchange=exchange.survey(facts),
                given_up=exchange.given_up,
                rewrite_failed=bool(self._reencryption.rewritten.failures),
            )
        if self._survey.stores and not self.added and (state.several_keyrings or not state.due):
            self._reencryption.names_from_etcd = True  # So that only what is stale gets a request.
        return Surveyed(state, targets, age)

    def scan(self, state: Surveyed) -> Surveyed:
        facts, objections = state.targets.state.facts, []
        try:
            self._try_rotating(state)
        except Unreachable:
            raise
        except KmsError as error:
            # No lock need be held here, so another run may have added a key since the survey. The trial has then
            # compared the daemon as it was with the backend as it is, and proves nothing.
            if (newer := self.survey()).key_id != state.key_id:
                return self.scan(newer)
            objections.append(Finding("failed", "seen", error.cause, error.fix, code=error.code))
        groups = self._survey.count(facts).groups if facts.here.keys.upcoming else ()
        return replace(state, state=replace(state.state, trial=Trial(objections, groups)))

    def choose(self, state: Surveyed) -> Step[Action]:
        return steps.choose(state.state)

    def report(self, state: Surveyed, step: Step[Action]) -> None:
        if self.exchange and (rotation := state.state.under_way):
            self.exchange.took_part |= rotation.is_joined
        elif self.added is None:
            self._tell_whether_due(state)
        elif (active := keyid.parse(state.key_id)) and active.version >= self.added.version:
            self._tell_stage(3, f"Waiting for every apiserver to switch to {state.key_id}")
        if isinstance(step, Do) and isinstance(step.action, Rewrite):
            self._reencryption.report(state.targets, Do(step.action, step.turn))
        if self.added and isinstance(step, Done) and self._survey.stores:
            self._tell_stage(5, "Verifying")

    def apply(self, action: Action, state: Surveyed) -> None:
        match action:
            case AddKey():
                self._tell_stage(2, "Adding a key")
                self.added = self._admin.rotate(stage=False)
            case Rewrite():
                if self.added:
                    self._tell_stage(4, "Rewriting")
                elif state.state.under_way:
                    tell("Stage 5: every apiserver encrypts with the new key, so rewriting the objects.")
                self._reencryption.apply(action, state.targets)
            case _:
                assert self.exchange
                self.exchange.apply(action)

    def result(self, state: Surveyed) -> Result:
        if self._request.dry_run:
            self._tell_whether_due(state)
        result = self._reencryption.result(state.targets, new_key=state.state.due)
        if not self.has_added_a_key:
            return result
        if result.verification or not result.key_id:
            return replace(result, rotated=True)
        observations = state.targets.state.facts.observations
        written = sum(each.key_writes.get(digest(result.key_id), 0) for each in observations)
        objects = sum(tally.rewritten + tally.unchanged for tally in result.resources)
        findings = [*result.findings, *encryption.writes_counted(result.key_id, objects, written)]
        return replace(result, ok=result.ok and not findings, findings=findings, rotated=True)

    def _age(self, targets: Targets) -> float | None:
        report = targets.setup.report
        keys = report.backends[0].keys if isinstance(report, Report) else ()
        created = next((key.created for key in keys if key.active), None)
        return (self._began - created).total_seconds() if created else None

    def _try_rotating(self, state: Surveyed) -> None:
        """Raises if it would fail."""
        targets, reencryption = state.targets, self._reencryption
        active = keyid.parse(state.key_id)
        if active and self._admin.list_keys().require_active().id != active.kek:
            raise KmsError(f"the daemon encrypts with {active.kek}, and this config would not", "reload the daemon")
        verbs = ("patch",) if reencryption.names_from_etcd else ("list", "patch")
        require_rights(self._survey.kube, targets.served, self._request.chosen.named.namespaces, verbs)
        reencryption.rewriter().measure_free_space(targets.served)
        if self.exchange and state.state.several_keyrings:
            # The other nodes must not come to wait for one that cannot take the key.
            self.exchange.require_place_for_key()
            self._admin.prove_rotation(0)
        elif not state.state.due:
            self._admin.prove_rotation(self._max_age or 0)
        elif self._request.dry_run:
            self._admin.prove_rotation(0)

    def _tell_whether_due(self, state: Surveyed) -> None:
        key_id, age = state.key_id, state.key_age
        if not key_id or (self.exchange and self.exchange.took_part):
            return
        if state.state.due:
            if state.state.timer:
                why = "its backend does not say its age" if age is None else f"it is {format_duration(age)} old"
                self._tell_once(f"{key_id} is due: {why}.")
            if not state.state.several_keyrings:
                self._tell_stage(1, "Checking the daemon, the apiservers and your rights")
        elif key_id != self._first_key_id:
            self._tell_once(f"{key_id} has been added since this command began, so continuing with that key.")
        else:
            self._tell_once(f"{key_id} is not due for {format_duration((self._max_age or 0) - (age or 0))}.")

    def _tell_stage(self, number: int, text: str) -> None:
        self._tell_once(f"[{number}/{5 if self._survey.stores else 4}] {text}")
