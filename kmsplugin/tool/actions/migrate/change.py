"""`migrate` on the engine: what it looks at, and what each of its actions does."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from kmsplugin.daemon.config.schema import LocalConfig
from kmsplugin.daemon.core.report import BackendReport, Report, RestartReport
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.actions.engine import Done, Engine, Refuse, Step
from kmsplugin.tool.actions.migrate import steps
from kmsplugin.tool.actions.migrate.configs import ConfigFiles, ConfigText
from kmsplugin.tool.actions.migrate.goal import try_goal
from kmsplugin.tool.actions.migrate.lending import LentKeys
from kmsplugin.tool.actions.migrate.settings import changed_settings
from kmsplugin.tool.actions.migrate.steps import Action, ConfigAction, MigrationState
from kmsplugin.tool.actions.rollout import Outcome, RewriteObjects, StageThree, changing_files_in
from kmsplugin.tool.checks.facts import DaemonKeys, Facts
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import migration, node
from kmsplugin.tool.checks.verdicts.encryption import ALL_ENCRYPTED
from kmsplugin.tool.checks.verdicts.rollout import DONE, READS, UNTOUCHED, WRITES
from kmsplugin.tool.client import DaemonClient, NoDaemon
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.recovery import private_key_beside, still_on_node
from kmsplugin.tool.output import tell
from kmsplugin.tool.progress import wait_while

# An apiserver asks its plugin for the key id once a minute.
_FOLLOW_SECONDS = 120.0
# systemd starts the daemon again every second, and the kubelet more slowly.
_START_SECONDS = 15.0
_NO_KEYS = LentKeys()


@dataclass(frozen=True)
class Request:
    """What the operator asked for."""

    files: ConfigFiles
    offered: LentKeys
    without_recovery: bool  # Whether the new config may lack a recovery key where today's has one.
    dry_run: bool


@dataclass(frozen=True)
class Plan:
    """The state that a step is chosen from, and the configs and keys that a step would give the daemon."""

    state: MigrationState
    setup: NodeSetup
    decrypting: ConfigText
    encrypting: ConfigText
    lent: LentKeys


def migrate(request: Request, survey: Survey, daemon: DaemonClient, wait: float | None) -> Outcome:
    survey.require_etcd()
    dry_run = request.dry_run
    with changing_files_in(request.files.path.parent, dry_run=dry_run):
        change = Migration(request, try_goal(request.files, daemon, dry_run=dry_run), survey, daemon)
        ending = Engine(change, survey, wait).run(dry_run=dry_run)
    if (plan := ending.state) is None:
        return Outcome.of(ending.step, UNTOUCHED, dry_run=dry_run)
    if isinstance(ending.step, Done) and (finding := node.not_encrypting(plan.state.facts.here, SECRETS)):
        tell(f"Note: {finding}.")
    outcome = Outcome.of(ending.step, plan.state.stage, dry_run=dry_run)
    return replace(outcome, differences=change.preview(plan)) if dry_run else outcome


class Migration:
    """Moves this node's daemon to another config."""

    def __init__(self, request: Request, goal: RestartReport, survey: Survey, daemon: DaemonClient) -> None:
        """`goal` is what the daemon would have with that config."""
        self._request, self._files, self._goal = request, request.files, goal
        self._survey, self._daemon = survey, daemon
        self._stage_three = StageThree(survey)
        self._reloaded = False

    def survey(self) -> Plan:
        files, goal, offered = self._files, self._goal, self._request.offered
        setup = self._survey.setup(self._daemon)
        report = setup.report if isinstance(setup.report, Report) else None
        facts, now = self._survey.count(self._survey.look(setup)), files.current()
        loaded = report.backends if report else ()
        running = loaded[: len(now.config.backend)]

        # A backend of today's and one of the goal's may be the same key under other settings. Only one can be used.
        known = [at for at, each in enumerate(goal.backends) if _share_keys(each, running)]
        superseded = [at for at, each in enumerate(running) if _share_keys(each, goal.backends)]
        gone = _missing_keyrings(now, running)
        decrypting, encrypting = files.reading(known), files.writing({*superseded, *gone})
        staying = [each for at, each in enumerate(loaded) if at not in superseded]

        usable = DaemonKeys(holds=facts.here.keys.holds | facts.here.keys.lent | _keys_of(goal.backends).holds)
        lent = offered.needed_for(facts.groups, _keys_of([*running, *goal.backends]), usable)
        encrypts = now.same_keys_as(encrypting)
        state = MigrationState(
            facts,
            goal.key_id,
            later_keys=_keys_of([*staying, *goal.backends]),
            decrypts=now.same_keys_as(decrypting),
            encrypts=encrypts,
            finished=encrypts and now.data == files.goal.data and not facts.here.keys.migrating,
            daemon_runs=report is not None,
            keyring_gone=bool(gone),
            reloaded=self._reloaded or self._request.dry_run,
            edited=self._edit_by_hand(facts, report) if report and not self._reloaded else None,
            keys_offered=bool(offered.ids),
            keys_to_lend=bool(lent.ids),
            against_goal=self._against_losing_recovery(facts, report),
            unsaved_recovery_key=self._unsaved_recovery_key(facts),
        )
        return Plan(state, setup, decrypting, encrypting, lent)

    def scan(self, state: Plan) -> Plan:
        scanned = self._survey.scan(state.state.facts, state.setup, ALL_ENCRYPTED.scope, state.setup.opener())
        return replace(state, state=replace(state.state, scanned=scanned))

    def choose(self, state: Plan) -> Step[Action]:
        return steps.choose(state.state)

    def report(self, state: Plan, step: Step[Action]) -> None:
        if state.state.daemon_runs:
            self._survey.record(state.state.facts, state.state.facts.here.keys)

    def apply(self, action: Action, state: Plan) -> Refuse | None:
        match action:
            case ConfigAction.RELOAD:
                return self._load(None)
            case ConfigAction.DECRYPT:
                tell(f"Stage 1: this node's daemon also decrypts with {self._added(state)}.")
                return self._load(None if state.state.decrypts else state.decrypting, state.lent)
            case ConfigAction.ENCRYPT:
                tell(f"Stage 2: this node's daemon encrypts with {self._goal.key_id}.")
                return self._load(state.encrypting, state.lent) or self._await_apiserver()
            case ConfigAction.AWAIT_APISERVER:
                return self._await_apiserver()
            case RewriteObjects():
                self._stage_three.apply(action)
                return None
            case ConfigAction.FINISH:
                return self._finish()

    def preview(self, plan: Plan) -> list[str]:
        stale = RewriteObjects(migration.stale(plan.state.facts, self._goal.key_id))
        stages = {
            READS: f"this node's daemon would also decrypt with {self._added(plan)}",
            WRITES: f"it would encrypt with {self._goal.key_id}, once every node can decrypt with that",
            3: f"it would rewrite {stale.resources or 'nothing'}, once every apiserver uses that key",
            DONE: f"it would run {self._files.goal_path or self._files.path} as it is, and let go of all other keys",
        }
        reached = UNTOUCHED if plan.state.keys_to_lend else plan.state.stage
        left = (stage for stage in stages if stage > reached or (stage == 3 and stale.groups))
        return [*self._changes(), *(f"Stage {stage}: {stages[stage]}." for stage in left)]

    def _against_losing_recovery(self, facts: Facts, report: Report | None) -> list[Finding]:
        if self._request.without_recovery:
            return []
        return migration.against_losing_recovery(facts, self._goal.key_id, report.recovery_public_key if report else "")

    def _unsaved_recovery_key(self, facts: Facts) -> Finding | None:
        """A new keyring has a recovery key of its own, which must be safe before it takes the place of the old one."""
        now, later = keyid.parse(facts.here.keys.writes), keyid.parse(self._goal.key_id)
        writer = self._files.goal.config.backend[0]
        if not (now and later and now.recovery not in (None, later.recovery) and isinstance(writer, LocalConfig)):
            return None
        path = private_key_beside(writer.keyring, later.recovery)
        return structs.replace(still_on_node(path), status="failed") if path else None

    def _edit_by_hand(self, facts: Facts, report: Report) -> Finding | None:
        """Loading a file that a person has changed could take away keys that are in use."""
        at_last_stage = report.migrating and not migration.stale(facts, self._goal.key_id)
        if self._files.current().config.migrating_to or at_last_stage:
            return None
        if not (changed := self._daemon.try_restart().changed_settings):
            return None
        path = shlex.quote(str(self._files.path))
        message = f"the daemon is not running {path} as it is now ({', '.join(changed)} changed)"
        fix = "save that file under another name, put the earlier config back, and name the new one with --to"
        return Finding("failed", "seen", message, fix)

    def _finish(self) -> Refuse | None:
        files = self._files
        changes = files.current().data != files.goal.data
        tell(f"Stage 4: this node's daemon runs {files.goal_path or files.path}, and lets go of all other keys.")
        if refusal := self._load(files.goal if changes else None, forget=True):
            return refusal
        if changes:
            tell("Keep the old keys for as long as you keep older backups.")
        tell(
            "etcd's files and its next backups still hold values under the old keys. "
            "If one of those keys may have leaked, run `kmsplugin scrub` to remove them."
        )
        return None

    def _load(self, config: ConfigText | None, lent: LentKeys = _NO_KEYS, *, forget: bool = False) -> Refuse | None:
        """Has the daemon run `config`, or the file that is there, with these keys beside it."""
        before, changes = self._files.current(), self._changes()
        if config and (kept := self._files.install(config)):
            tell("\n".join([*changes, f"The old config is kept as {kept}."]))
        try:
            wait_while(self._daemon_absent, _START_SECONDS)
        except KmsError:
            return Refuse([steps.NO_DAEMON])
        keyrings = [ring.encode().decode() for ring in lent.keyrings]
        if problem := self._daemon.reload(keyrings, lent.recovery_keys, forget=forget).reload_problem:
            if config:
                self._files.put_back(before)
                self._daemon.reload()
            raise KmsError(f"the daemon did not take its config, and {self._files.path} is as it was: {problem}")
        self._reloaded = True
        # The other nodes must learn of it before the lock lets them go on.
        self._look_and_record()
        return None

    def _daemon_absent(self) -> list[str]:
        try:
            self._daemon.report()
        except NoDaemon:
            return ["the daemon has not started yet"]
        return []

    def _await_apiserver(self) -> Refuse | None:
        def obstacles() -> list[str]:
            facts = self._look_and_record()
            if facts.local and migration.not_following(facts, [facts.local]):
                return ["this node's apiserver has not switched to the key yet; it asks for it once a minute"]
            return []

        try:
            wait_while(obstacles, _FOLLOW_SECONDS, pause=2)
        except KmsError as error:
            return Refuse([Finding("unproven", "seen", str(error), "run `kmsplugin doctor`")])
        return None

    def _look_and_record(self) -> Facts:
        setup = self._survey.setup(self._daemon)
        facts = self._survey.look(setup)
        if isinstance(setup.report, Report):
            self._survey.record(facts, facts.here.keys)
        return facts

    def _changes(self) -> list[str]:
        now = self._files.current().config
        lines = [] if now.migrating_to else changed_settings(now, self._files.goal.config)
        return ["These settings change:", *(f"  {line}" for line in lines)] if lines else []

    def _added(self, plan: Plan) -> str:
        return ", ".join([*(each.name for each in self._goal.backends), *sorted(plan.lent.ids)])


def _missing_keyrings(now: ConfigText, running: Sequence[BackendReport]) -> list[int]:
    """A daemon cannot start without a keyring that its config names. One that runs may still serve it from memory."""
    in_memory = {at for at, report in enumerate(running) if report.only_in_memory}
    return [
        at
        for at, backend in enumerate(now.config.backend)
        if isinstance(backend, LocalConfig) and not os.path.lexists(backend.keyring) and at not in in_memory
    ]


def _keys_of(backends: Sequence[BackendReport]) -> DaemonKeys:
    return DaemonKeys(holds=frozenset(key.id for backend in backends for key in backend.keys))


def _share_keys(backend: BackendReport, others: Sequence[BackendReport]) -> bool:
    return not _keys_of([backend]).holds.isdisjoint(_keys_of(others).holds)
