"""Chooses and takes the stages of `migrate` on this node."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from msgspec import structs

from kmsplugin.daemon.config.schema import LocalConfig
from kmsplugin.daemon.core.report import BackendReport, Report, RestartReport
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.actions.migrate.configs import ConfigFiles, ConfigText
from kmsplugin.tool.actions.migrate.lending import LentKeys
from kmsplugin.tool.actions.migrate.settings import changed_settings
from kmsplugin.tool.actions.rollout import Blocked, NeedsOperator, Step, require, resources_of, rewriting
from kmsplugin.tool.checks.facts import DaemonKeys, Facts
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import migration, node
from kmsplugin.tool.checks.verdicts.encryption import ALL_ENCRYPTED
from kmsplugin.tool.checks.verdicts.rollout import DONE, READS, UNTOUCHED, WRITES
from kmsplugin.tool.client import DaemonClient, NoDaemon, NotConnected
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.in_process import try_config_here
from kmsplugin.tool.keys.recovery import private_key_beside, still_on_node
from kmsplugin.tool.output import tell
from kmsplugin.tool.progress import wait_while

# An apiserver asks its plugin for the key id once a minute.
_FOLLOW_SECONDS = 120.0
# systemd starts the daemon again every second, and the kubelet more slowly.
_START_SECONDS = 15.0
_NO_KEYS = LentKeys()


class Migration:
    """Moves this node's daemon to another config. Each stage is a config on disk, so a restart keeps its place."""

    def __init__(
        self,
        files: ConfigFiles,
        offered: LentKeys,
        survey: Survey,
        daemon: DaemonClient,
        *,
        dry_run: bool,
        without_recovery: bool,
    ) -> None:
        """`without_recovery` allows a goal that has no recovery key where today's config has one."""
        self._dry_run, self._without_recovery = dry_run, without_recovery
        self._files, self._offered, self._survey, self._daemon = files, offered, survey, daemon
        self._lent = LentKeys()
        self._stale: list[ObjectGroup] = []
        self._reloaded = False
        self.stage = UNTOUCHED
        survey.require_etcd()

    @cached_property
    def goal(self) -> RestartReport:
        """What the daemon would have with the new config. Raises unless all of it works."""
        name = self._files.goal_path or self._files.path
        try:
            self._daemon.report()
            tried = self._try_goal()
        except NotConnected:
            tried = self._try_goal_here()
        if problem := replace(tried, changed_settings=()).problem:
            problem = problem.replace("`kmsplugin key init`", f"`kmsplugin key init --config {shlex.quote(str(name))}`")
            raise KmsError(f"{name} does not work for the daemon, so nothing was changed: {problem}")
        return tried

    def _try_goal(self) -> RestartReport:
        """The daemon tries it, as its own user, unless that takes a file which a dry run may not write."""
        if self._files.goal.data == self._files.current().data:
            return self._daemon.try_restart()
        if self._dry_run and not self._files.is_offered:
            return self._try_goal_here()
        with self._files.offered():
            return self._daemon.try_restart(next_config=True)

    def _try_goal_here(self) -> RestartReport:
        return try_config_here(self._files.goal.config)

    def preview(self) -> tuple[list[Finding], list[str]]:
        try:
            self.next_step()
            findings = []
        except Blocked as blocked:
            findings = blocked.findings
        stages = {
            READS: f"this node's daemon would also decrypt with {self._added()}",
            WRITES: f"it would encrypt with {self.goal.key_id}, once every node can decrypt with that",
            3: f"it would rewrite {resources_of(self._stale) or 'nothing'}, once every apiserver uses that key",
            DONE: f"it would run {self._files.goal_path or self._files.path} as it is, and let go of all other keys",
        }
        left = (stage for stage in stages if stage > self.stage or (stage == 3 and self._stale))
        return findings, [*self._changes(), *(f"Stage {stage}: {stages[stage]}." for stage in left)]

    def _changes(self) -> list[str]:
        now = self._files.current().config
        lines = [] if now.migrating_to else changed_settings(now, self._files.goal.config)
        return ["These settings change:", *(f"  {line}" for line in lines)] if lines else []

    def next_step(self) -> Step | None:
        files, goal = self._files, self.goal
        facts, report = self._look(record=not self._dry_run)
        facts, now = self._survey.count(facts), files.current()
        running = report.backends[: len(now.config.backend)] if report else ()
        # Releases compare this text to share the lock. With the key in it, two different migrations never do.
        step = partial(Step, f"migrating to {goal.key_id}", shared=True)
        self._stale = migration.stale(facts, goal.key_id)
        held = DaemonKeys(holds=facts.here.keys.holds | facts.here.keys.lent | _keys_of(goal.backends).holds)
        self._lent = self._offered.needed_for(facts.groups, _keys_of([*running, *goal.backends]), held)
        self._refuse_less_protection(facts, report)
        if report and not self._reloaded:
            # A run that was killed may have left a file that the daemon has not loaded.
            self._refuse_edited_config(report)
            if not self._dry_run:
                return step(partial(self._load, None), urgent=True)

        # A backend of today's and one of the goal's may be the same key under other settings. Only one can be used.
        known = [at for at, each in enumerate(goal.backends) if _share_keys(each, running)]
        twins = [at for at, each in enumerate(running) if _share_keys(each, goal.backends)]
        # A daemon cannot start without a keyring that its config names. One that runs may have DEKs of it in memory.
        gone = [
            at
            for at, each in enumerate(now.config.backend)
            if isinstance(each, LocalConfig)
            and not os.path.lexists(each.keyring)
            and not (running and running[at].only_in_memory)
        ]
        reading, writing = files.reading(known), files.writing({*twins, *gone})
        if report is None and not gone:
            raise _no_daemon()
        staying = [each for at, each in enumerate(report.backends if report else ()) if at not in twins]
        later = _keys_of([*staying, *goal.backends])
        if objections := migration.against_replacing(facts, later):
            raise NeedsOperator(objections)
        if report and not (now.same_keys_as(reading) and not self._lent.ids):
            self.stage = UNTOUCHED
            # Decrypting with more keys can hurt no other node, and the API may be waiting for just that.
            return step(partial(self._read, reading), urgent=True)
        if not now.same_keys_as(writing):
            self.stage = READS
            records = [] if facts.api_problem else self._survey.node_records()
            ready = [
                each.host
                for each in records
                if each.keys.migrating and DaemonKeys(holds=each.keys.holds).opens(goal.key_id)
            ]
            require(migration.against_writing(facts, goal.key_id, ready))
            return step(partial(self._write, writing), urgent=bool(facts.here.keys.problem))
        assert report
        self.stage = DONE if now.data == files.goal.data and not report.migrating else WRITES
        return self._finishing_step(facts, step(self._finish))

    def _refuse_less_protection(self, facts: Facts, report: Report | None) -> None:
        objections = []
        if not self._without_recovery:
            public_key = report.recovery_public_key if report else ""
            objections += migration.against_losing_recovery(facts, self.goal.key_id, public_key)
        # A node that is broken, or needs lent keys, must get its keys back before anything else can be done.
        if not (facts.here.keys.problem or self._offered.ids):
            objections += migration.against_other_writers(facts)
            objections += self._unsaved_recovery_key(facts)
        if objections:
            raise NeedsOperator(objections)

    def _unsaved_recovery_key(self, facts: Facts) -> list[Finding]:
        """A new keyring has a recovery key of its own, which must be safe before it takes the place of the old one."""
        now, later = keyid.parse(facts.here.keys.writes), keyid.parse(self.goal.key_id)
        writer = self._files.goal.config.backend[0]
        if now and later and now.recovery not in (None, later.recovery) and isinstance(writer, LocalConfig):
            path = private_key_beside(writer.keyring, later.recovery)
            return [structs.replace(still_on_node(path), status="failed")] if path else []
        return []

    def _finishing_step(self, facts: Facts, finish: Step) -> Step | None:
        if problem := facts.here.keys.problem:
            raise NeedsOperator([Finding("failed", "seen", f"kmsplugin: {problem}", "run `kmsplugin doctor`")])
        if migration.not_following(facts, [facts.local] if facts.local else []):
            return replace(finish, take=self._await_apiserver)
        # The key may have been rotated since the goal was tried.
        if stale := migration.stale(facts, facts.here.keys.writes):
            require(migration.against_other_writers(facts) or migration.against_rewriting(facts))
            return rewriting(self._survey, stale)
        if self.stage < DONE:
            require(migration.against_dropping(facts))
            return finish
        setup = self._survey.setup(self._daemon)
        require(migration.unfinished(self._survey.scan(facts, setup, ALL_ENCRYPTED.scope, setup.opener())))
        if finding := node.not_encrypting(facts.here, SECRETS):
            tell(f"Note: {finding}.")
        return None

    def _read(self, config: ConfigText) -> None:
        tell(f"Stage 1: this node's daemon also decrypts with {self._added()}.")
        self._load(None if config.same_keys_as(self._files.current()) else config, self._lent)

    def _write(self, config: ConfigText) -> None:
        tell(f"Stage 2: this node's daemon encrypts with {self.goal.key_id}.")
        self._load(config, self._lent)
        self._await_apiserver()

    def _finish(self) -> None:
        files = self._files
        changes = files.current().data != files.goal.data
        tell(f"Stage 4: this node's daemon runs {files.goal_path or files.path}, and lets go of all other keys.")
        self._load(files.goal if changes else None, forget=True)
        if changes:
            tell("Keep the old keys for as long as you keep older backups.")
        tell(
            "etcd's files and its next backups still hold values under the old keys. "
            "If one of those keys may have leaked, run `kmsplugin scrub` to remove them."
        )

    def _load(self, config: ConfigText | None, lent: LentKeys = _NO_KEYS, *, forget: bool = False) -> None:
        """Has the daemon run `config`, or the file that is there, with these keys beside it."""
        before, changes = self._files.current(), self._changes()
        if config and (kept := self._files.install(config)):
            tell("\n".join([*changes, f"The old config is kept as {kept}."]))
        try:
            wait_while(self._daemon_absent, _START_SECONDS)
        except KmsError:
            raise _no_daemon() from None
        keyrings = [ring.encode().decode() for ring in lent.keyrings]
        if problem := self._daemon.reload(keyrings, lent.recovery_keys, forget=forget).reload_problem:
            if config:
                self._files.put_back(before)
                self._daemon.reload()
            raise KmsError(f"the daemon did not take its config, and {self._files.path} is as it was: {problem}")
        self._reloaded = True
        self._look()

    def _daemon_absent(self) -> list[str]:
        try:
            self._daemon.report()
        except NoDaemon:
            return ["the daemon has not started yet"]
        return []

    def _await_apiserver(self) -> None:
        def obstacles() -> list[str]:
            facts, _ = self._look()
            behind = migration.not_following(facts, [facts.local] if facts.local else [])
            return ["this node's apiserver has not switched to the key yet; it asks for it once a minute"] * bool(
                behind
            )

        try:
            wait_while(obstacles, _FOLLOW_SECONDS, pause=2)
        except KmsError as error:
            raise NeedsOperator([Finding("unproven", "seen", str(error), "run `kmsplugin doctor`")]) from None

    def _refuse_edited_config(self, report: Report) -> None:
        """Loading a file that a person has changed could take away keys that are in use."""
        ours = self._files.current().config.migrating_to or (report.migrating and not self._stale)
        if not ours and (changed := self._daemon.try_restart().changed_settings):
            path = shlex.quote(str(self._files.path))
            message = f"the daemon is not running {path} as it is now ({', '.join(changed)} changed)"
            fix = "save that file under another name, put the earlier config back, and name the new one with --to"
            raise NeedsOperator([Finding("failed", "seen", message, fix)])

    def _look(self, *, record: bool = True) -> tuple[Facts, Report | None]:
        setup = self._survey.setup(self._daemon)
        facts = self._survey.look(setup)
        if isinstance(setup.report, NoDaemon):
            return facts, None
        if record and not facts.storage.foreign:
            self._survey.record(facts, facts.here.keys)
        return facts, setup.report

    def _added(self) -> str:
        return ", ".join([*(each.name for each in self.goal.backends), *sorted(self._lent.ids)])


def _keys_of(backends: Sequence[BackendReport]) -> DaemonKeys:
    return DaemonKeys(holds=frozenset(key.id for backend in backends for key in backend.keys))


def _share_keys(backend: BackendReport, others: Sequence[BackendReport]) -> bool:
    return not _keys_of([backend]).holds.isdisjoint(_keys_of(others).holds)


def _no_daemon() -> NeedsOperator:
    return NeedsOperator([Finding("failed", "seen", "the daemon is not running", "run `systemctl start kmsplugin`")])
