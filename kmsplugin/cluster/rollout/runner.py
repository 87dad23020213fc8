"""Takes a node's steps one after another, each in its turn, and waits for what each sets going."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from kmsplugin import files
from kmsplugin.client import Keyholder
from kmsplugin.cluster.api import kubeadm
from kmsplugin.cluster.api.access import Unreachable
from kmsplugin.cluster.api.discovery import resolve
from kmsplugin.cluster.api.kube import ApiError
from kmsplugin.cluster.api.rewrite import Rewriter
from kmsplugin.cluster.api.turns import ClusterLock, LockHeld
from kmsplugin.cluster.facts import Facts
from kmsplugin.cluster.jobs.waiting import wait_while
from kmsplugin.cluster.judge import objects, sight
from kmsplugin.cluster.judge.findings import Finding
from kmsplugin.cluster.judge.rollout import DONE, REWRITING, UNTOUCHED
from kmsplugin.cluster.node.find import Node
from kmsplugin.cluster.node.manifest import parse_manifest
from kmsplugin.cluster.node.processes import exact_start
from kmsplugin.cluster.node.settings import Settings
from kmsplugin.cluster.node.trial import Trial
from kmsplugin.cluster.node.wiring import as_it_stands, by_hand, file_for, wiring_for
from kmsplugin.cluster.rollout import changes, steps
from kmsplugin.cluster.rollout.steps import AwaitFile, Blocked, NeedsOperator, Restart, Rewrite, Step, Swap
from kmsplugin.cluster.rollout.view import Draft, Request, View
from kmsplugin.cluster.setup import Setup
from kmsplugin.cluster.survey import Survey
from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.store import layout
from kmsplugin.store.resources import EVERYTHING, Selection

# Longer than the five minutes for which a kubelet may hold back a pod that has been failing.
_PATIENCE = 360.0
_SHORTEST_RESTART = 60.0
# How long to stay after the last sign that the command is running on other nodes too.
_LINGER = 20.0
_REWRITES = 3
_RESTARTING = "restarting its apiserver"


@dataclass(frozen=True)
class Outcome:
    ok: bool
    stage: int  # This node's: 0, 1, 2 or 4.
    dry_run: bool
    findings: list[Finding] = field(default_factory=list)  # What must happen first.
    differences: list[str] = field(default_factory=list)


class Rollout:
    """One run of `enable` or `disable` on one node."""

    def __init__(self, request: Request, survey: Survey, keyholder: Keyholder, wait: float | None) -> None:
        """With no `wait`, it waits for other nodes only while they are at work."""
        self._request, self._survey, self._keyholder, self._wait = request, survey, keyholder, wait
        self._tell = survey.tell
        self._stage, self._rewrites, self._dry_run = UNTOUCHED, 0, False
        self._last_activity = float("-inf")
        if survey.node:
            survey.open_etcds()

    def preview(self) -> Outcome:
        self._dry_run = True
        view, node, findings = self._look(), self._survey.node, []
        try:
            step = steps.next_step(view, node.settings) if node else Swap(steps.for_joining(view))
        except Blocked as blocked:
            step, findings = None, blocked.findings
        shown = list(filter(None, changes.differences(view, node.settings if node else None, step)))
        if isinstance(step, Rewrite):
            shown.insert(0, f"Would rewrite {', '.join(map(layout.label, step.resources))}.")
        return Outcome(not findings, self._stage, True, findings, shown)

    def run(self) -> Outcome:
        folder = self._file().parent
        try:
            # The folder of a file that is still to be written may not exist.
            with files.locked_folder(next(each for each in (folder.parent, *folder.parents) if each.is_dir())):
                self._advance_to_the_end()
        except Blocked as blocked:
            return Outcome(False, self._stage, False, blocked.findings)
        except OSError as error:
            raise KmsError(f"cannot change {error.filename or folder}: {error.strerror}") from None
        return Outcome(True, self._stage, False)

    def _advance_to_the_end(self) -> None:
        waiting_since, told = time.monotonic(), ""
        while True:
            began = time.monotonic()
            try:
                if not self._advance():
                    return
                waiting_since = self._last_activity = time.monotonic()
                continue
            except (LockHeld, Unreachable) as error:
                self._last_activity = began if isinstance(error, LockHeld) else self._last_activity
                blocked = Blocked([Finding("unproven", "seen", str(error), "run this again in a while")])
            except NeedsOperator:
                raise
            except Blocked as error:
                blocked = error
            took = time.monotonic() - began
            if not self._worth_waiting(time.monotonic() - waiting_since):
                raise blocked
            if blocked.findings[0].evidence != told:
                self._tell(f"Waiting: {(told := blocked.findings[0].evidence)}")
            time.sleep(min(max(2, took), 30))

    def _worth_waiting(self, waited: float) -> bool:
        if self._wait is not None:
            return waited < self._wait
        with contextlib.suppress(KmsError):
            if ClusterLock(self._survey.kube).other_holders():
                self._last_activity = time.monotonic()
        return time.monotonic() - self._last_activity < _LINGER

    def _advance(self) -> bool:
        """Takes one step. False if none was left."""
        if self._survey.node is None:
            raise self._prepare_to_join()
        if (trial := self._trial()) and trial.began:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(KmsError):  # This apiserver is restarting, whoever has the turn.
                    stack.enter_context(ClusterLock(self._survey.kube).hold(_RESTARTING))
                self._await_restart(trial)
            return True
        view, step = self._choose()
        if step is None:
            self._finish(view)
            return False
        doing = self._doing(step)
        with ClusterLock(self._survey.kube).hold(doing, shared=isinstance(step, Swap | AwaitFile)):
            # Another node may have changed the cluster since that look. Now none can, but in the same direction.
            try:
                view, step = self._choose()
            except Blocked as blocked:
                held_back: Blocked | None = blocked
            else:
                held_back = self._take(view, step) if step and self._doing(step) == doing else None
        if held_back:
            raise held_back  # Out here, since nothing is under way, and the turn can be given up.
        return True

    def _doing(self, step: Step) -> str:
        loading = f"loading a file for `{'enable' if self._request.enabling else 'disable'}`"
        return {Restart: _RESTARTING, Rewrite: "rewriting objects"}.get(type(step), loading)

    def _choose(self) -> tuple[View, Step | None]:
        view = self._look()
        if self._request.enabling and steps.loaded(view) and self._wired(view):
            self._tell_kubeadm()
        return view, steps.next_step(view, self._settings)

    def _take(self, view: View, step: Step) -> NeedsOperator | None:
        match step:
            case Swap(draft):
                self._write(view, draft)
                self._await_file()
            case AwaitFile():
                self._await_file()
            case Rewrite():
                self._rewrite(step)
            case Restart(wiring, draft):
                settings = self._settings
                if draft:
                    self._write(view, draft)
                manifest, trial = changes.new_manifest(settings, wiring), self._trial()
                if manifest is None or trial is None:
                    evidence = f"this command cannot change {settings.source}"
                    return NeedsOperator([Finding("unproven", "seen", evidence, by_hand(settings, wiring))])
                trial.begin(manifest)
                self._tell(f"Changed flags and mounts in {settings.source}. The old one is {trial.copy}.")
                self._await_restart(trial)
        return None

    def _write(self, view: View, draft: Draft) -> None:
        stage = view.goal.stage_of(draft.setup.plan.rules)
        writers = (view.goal.rules.writer(each).name for each in view.goal.rules.resources)
        earlier = ", ".join(dict.fromkeys(writers)).replace("identity", "identity (plaintext)")
        target = "kmsplugin" if view.goal.enabling else earlier
        also = {1: f"also read with {target}", 2: f"write with {target}", DONE: f"use only {target}"}[stage]
        self._tell(f"Stage {stage}: writing {view.file}, so that this node's apiserver will {also}.")
        if kept := changes.write_file(view, draft):
            self._tell(f"Kept the old file as {kept}. Old backups may need its keys, so keep a copy off this node.")

    def _await_file(self) -> None:
        def obstacles() -> list[str]:
            view = self._look()
            if view.local is None:
                return ["this node's apiserver is not answering"]
            return (
                []
                if steps.loaded(view)
                else [f"this node's apiserver has not loaded {view.file}; it looks once a minute"]
            )

        try:
            wait_while(obstacles, _PATIENCE if self._wait is None else self._wait, self._tell, pause=3)
        except KmsError as error:
            cure = "run this again; if that does not help, read the apiserver's log before anything restarts it"
            raise NeedsOperator([Finding("unproven", "seen", str(error), cure)]) from None

    def _await_restart(self, trial: Trial) -> None:
        began = trial.began or 0

        def obstacles() -> list[str]:
            try:
                local = self._look().local
            except KmsError as error:
                return [str(error)]
            if local is None or exact_start(local.started or 0) < began - 0.05:
                return ["the kubelet has not brought this node's apiserver back yet"]
            return (
                []
                if local.ready
                else [sight.unhealthy(local) if local.kms_problem else "the apiserver is not ready yet"]
            )

        patience = _PATIENCE if self._wait is None else max(self._wait, _SHORTEST_RESTART)
        try:
            wait_while(obstacles, patience, self._tell, pause=3)
        except KmsError as error:
            raise KmsError(f"{error}. {self._go_back(trial)}") from None
        trial.accept()

    def _go_back(self, trial: Trial) -> str:
        """An apiserver that never got ready may still have written with the new file."""
        survey, stays = self._survey, f"The new manifest stays, and the old one is {trial.copy}"
        before = Node(parse_manifest(trial.copy.read_bytes(), trial.copy), None)
        old = Setup.gather(None, before, self._request.daemon, self._keyholder)
        try:
            facts = survey.scan(Facts(old.plan), old, Selection((EVERYTHING,)), old.opener())
        except KmsError as error:
            return f"{stays}: etcd did not show whether going back is safe: {error}"
        for finding in objects.stranded(facts):
            return f"{stays}: with that, {finding.evidence}"
        trial.undo()
        return f"Put {trial.manifest} back as it was. The kubelet's and the apiserver's logs give the cause"

    def _rewrite(self, step: Rewrite) -> None:
        names, kube = ", ".join(map(layout.label, step.resources)), self._survey.kube
        self._rewrites += 1
        if self._rewrites > _REWRITES:
            raise KmsError(
                f"some objects in {names} do not move; `kmsplugin check` names them. No provider was dropped"
            )
        self._tell(f"Stage {REWRITING}: rewriting {names}.")
        served = resolve(kube, Selection((EVERYTHING,)), self._tell)
        chosen = [each for each in served if any(layout.chooses(each.resource, stored) for stored in step.resources)]
        result = Rewriter(kube, (), parallel=self._survey.where.kube.parallel, dry_run=False).run(chosen)
        self._tell(f"Rewrote {sum(tally.rewritten for tally in result.resources)} object(s).")
        for failure in result.failures:
            count = sum(tally.failed for tally in result.resources)
            raise KmsError(
                f"{count} object(s) were refused, such as {failure.resource} {failure.name}: {failure.problem}"
            )

    def _finish(self, view: View) -> None:
        if not self._request.enabling:
            self._tell_kubeadm()
            if wiring := steps.unwiring(view, self._settings):
                self._tell(f"You may now {by_hand(self._settings, wiring)}.")

    def _wired(self, view: View) -> bool:
        return not wiring_for(self._settings, view.file, self._request.daemon)

    def _tell_kubeadm(self) -> None:
        """Or its next upgrade would make a manifest with which the apiserver cannot read its Secrets."""
        kube = self._survey.kube
        before = kubeadm.ClusterConfiguration.read(kube) if self._settings.maker == "kubeadm" else None
        if before and (after := before.with_wiring(as_it_stands(self._settings, self._request.daemon))) != before:
            try:
                after.write(kube)
            except ApiError as error:
                raise (LockHeld if error.status == 409 else KmsError)(
                    f"cannot change {kubeadm.NAME}: {error}"
                ) from None
            self._tell(f"Recorded the flags and mounts in {kubeadm.NAME}.")

    def _prepare_to_join(self) -> NeedsOperator:
        """`kubeadm join` starts the apiserver with the cluster's flag, so the file must be there before."""
        view = self._look()
        if not view.file.exists():
            self._write(view, steps.for_joining(view))
        cure = "run `kubeadm join --control-plane`, and then this again"
        return NeedsOperator([Finding("unproven", "seen", "this node has its file, and no apiserver yet", cure)])

    def _look(self) -> View:
        self._survey.find_node_again()
        view = View(self._request, self._survey, self._keyholder, self._file())
        self._stage = view.stage
        if not self._dry_run and not view.facts.storage.foreign:
            self._survey.record(view.facts, view.current.plan.keys)
        return view

    def _file(self) -> Path:
        survey = self._survey
        if survey.node:
            return file_for(survey.node.settings, survey.where.encryption_config)
        if self._request.enabling and (survey.where.kube.kubeconfig or survey.where.kube.in_environment):
            cluster = kubeadm.ClusterConfiguration.read(survey.kube)
            if cluster and cluster.encryption_file:
                return cluster.encryption_file
        raise ConfigError(
            "no apiserver was found on this machine; run this as root on a control-plane node, or name its "
            "--apiserver-manifest. Before a node joins an encrypted cluster, give it that cluster's --kubeconfig"
        )

    @property
    def _settings(self) -> Settings:
        assert self._survey.node
        return self._survey.node.settings

    def _trial(self) -> Trial | None:
        return Trial(self._settings.files[0]) if self._settings.maker == "kubeadm" else None
