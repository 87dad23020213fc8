"""`enable` and `disable` on the engine: what each of their actions does."""

from dataclasses import replace

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.engine import Do, Done, Engine, Refuse, Step
from kmsplugin.tool.actions.providers import apiserver, files, steps
from kmsplugin.tool.actions.providers.defragment import can_defragment, defragment_every_etcd, what_backups_hold
from kmsplugin.tool.actions.providers.inspection import Inspection, Request, kept_file, managed_file, needs_restart
from kmsplugin.tool.actions.providers.steps import Action, StageFile
from kmsplugin.tool.actions.rollout import Outcome, RewriteObjects, StageThree, changing_files_in
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts.rollout import DONE, READS, UNTOUCHED, WRITES
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube import kubeadm
from kmsplugin.tool.kube.client import ApiError
from kmsplugin.tool.kube.discovery import served_resources
from kmsplugin.tool.kube.lock import LockHeld
from kmsplugin.tool.kube.served import full_name
from kmsplugin.tool.node.flags import FlagChanges, access_problems
from kmsplugin.tool.node.installers import distribution_of, how_to_restart, instructions_for
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.output import tell

# Longer than the five minutes for which a kubelet may hold back a pod that has been failing.
_TIMEOUT = 360.0


def change_providers(
    request: Request, where: ClusterFlags, key_source: KeySource, wait: float | None, *, dry_run: bool
) -> Outcome:
    survey = Survey(where, request.daemon, any_process=True)
    if request.resources:
        served = served_resources(survey.kube)
        request = replace(request, resources=[full_name(name, served) for name in request.resources])
    if survey.node:
        survey.require_etcd()
    change = ProviderChange(request, survey, key_source, _TIMEOUT if wait is None else wait)
    # The file's own folder may not exist yet.
    folder = next(each for each in managed_file(request, survey, survey.node).parent.parents if each.is_dir())
    with changing_files_in(folder, dry_run=dry_run):
        ending = Engine(change, survey, wait).run(dry_run=dry_run)
    if (inspection := ending.state) is None:
        return Outcome.of(ending.step, UNTOUCHED, dry_run=dry_run)
    outcome = Outcome.of(ending.step, inspection.state.stage, dry_run=dry_run)
    if dry_run:
        return replace(outcome, differences=_preview(inspection, ending.step))
    if isinstance(ending.step, Done) and request.enabling:
        _tell_after_enable(inspection)
        return replace(outcome, note=what_backups_hold(survey, defragmented=change.defragmented))
    if isinstance(ending.step, Done):
        _tell_after_disable(inspection)
    return outcome


class ProviderChange:
    """Moves this node's apiserver to kmsplugin, or away from it."""

    def __init__(self, request: Request, survey: Survey, key_source: KeySource, timeout: float) -> None:
        """`timeout` is how long the apiserver has to follow each step."""
        self._request, self._survey, self._key_source, self._timeout = request, survey, key_source, timeout
        self._stage_three = StageThree(survey)
        self.defragmented = False

    def survey(self) -> Inspection:
        must_defragment = self._request.scrub and not self.defragmented and can_defragment(self._survey)
        return Inspection(self._request, self._survey, self._key_source, must_defragment=must_defragment)

    def scan(self, state: Inspection) -> Inspection:
        return state.scanned()

    def choose(self, state: Inspection) -> Step[Action]:
        return steps.choose(state.state)

    def report(self, state: Inspection, step: Step[Action] | None = None) -> None:
        self._survey.record(state.state.facts, state.state.facts.here.keys)

    def apply(self, action: Action, state: Inspection) -> Refuse | None:
        match action:
            case steps.ReplaceFile(file):
                _write(state, file)
                apiserver.await_file(self._survey_and_report, self._timeout)
            case steps.AwaitFile():
                apiserver.await_file(self._survey_and_report, self._timeout)
            case steps.Restart(change, file):
                if refusal := _begin_restart(state, change, file):
                    return refusal
                apiserver.await_restart(self._survey_and_report, state, self._timeout)
            case steps.AwaitRestart():
                apiserver.await_restart(self._survey_and_report, state, self._timeout)
            case steps.PrepareToJoin(file):
                return _prepare_to_join(state, file)
            case steps.RecordFlags():
                _record_flags(state)
            case RewriteObjects():
                self._stage_three.apply(action)
            case steps.Defragment():
                if left := defragment_every_etcd(self._survey):
                    return Refuse(left)
                self.defragmented = True
        return None

    def _survey_and_report(self) -> Inspection:
        inspection = self.survey()
        self.report(inspection)
        return inspection


def _write(inspection: Inspection, file: StageFile) -> None:
    goal = inspection.state.goal
    stage = goal.stage_of(file.here.rules)
    earlier = ", ".join(dict.fromkeys(goal.rules.writer(each).name for each in goal.rules.resources))
    target = "kmsplugin" if goal.enabling else earlier.replace("identity", "identity (plaintext)")
    effect = {READS: "can also decrypt with", WRITES: "stores new data with", DONE: "uses only"}[stage]
    tell(f"Stage {stage}: writing {inspection.file}, so that this node's apiserver {effect} {target}.")
    for kept in files.write_file(inspection, file):
        tell(f"Kept the old file as {kept}. Old backups may need its keys, so keep a copy off this node.")


def _begin_restart(inspection: Inspection, change: FlagChanges, file: StageFile | None) -> Refuse | None:
    settings, request = inspection.settings, inspection.request
    if file:
        _write(inspection, file)
    if request.enabling and (problems := list(access_problems(settings, inspection.file, request.daemon))):
        return Refuse(problems)
    if distribution := distribution_of(settings):
        files.write_drop_in(distribution, inspection)
        return Refuse([needs_restart(distribution)])
    manifest, pending = files.new_manifest(settings, change), inspection.pending_manifest()
    if manifest is None or pending is None:
        message = f"this command cannot change {settings.source}"
        return Refuse([Finding("unproven", "seen", message, instructions_for(settings, change, request.daemon))])
    pending.begin(manifest)
    tell(f"Changed flags and mounts in {settings.source}. The old manifest is kept as {pending.copy}.")
    return None


def _prepare_to_join(inspection: Inspection, file: StageFile | None) -> Refuse:
    if file:
        _write(inspection, file)
    fix = "run `kubeadm join --control-plane`, and then this command again"
    if distributions := Distribution.installed():
        files.write_drop_in(distributions[0], inspection)
        fix = f"run `systemctl enable --now {distributions[0].unit}`, and then this command again"
    return Refuse([Finding("unproven", "seen", "this node has its file, and no apiserver yet", fix)])


def _record_flags(inspection: Inspection) -> None:
    if (update := inspection.kubeadm_update()) is None:
        return
    try:
        update.write(inspection.survey.kube)
    except ApiError as error:
        kind = LockHeld if error.status == 409 else KmsError
        raise kind(f"cannot change {kubeadm.NAME}: {error}") from None
    tell(f"Recorded the flags and mounts in {kubeadm.NAME}.")


def _preview(inspection: Inspection, step: Step[Action]) -> list[str]:
    action = step.action if isinstance(step, Do) else None
    shown = list(filter(None, files.differences(inspection, action)))
    if isinstance(action, RewriteObjects):
        shown.insert(0, f"Would rewrite {action.resources}.")
    if isinstance(action, steps.RecordFlags):
        shown.insert(0, f"Would record the flags and mounts in {kubeadm.NAME}.")
    if inspection.state.must_defragment:
        shown.append("Would end by compacting etcd and defragmenting its members, one at a time.")
    return shown


def _tell_after_enable(inspection: Inspection) -> None:
    tell(
        "What was stored before is still in old backups, and in etcd's write-ahead log. "
        "`kmsplugin scrub` says when it has left the log."
    )
    if (kept := kept_file(inspection.file)).exists():
        tell(
            f"{kept} has the earlier providers and their keys, and so may your installer's own file. "
            "Move it off this node once you will not go back, and keep it as long as you keep older backups."
        )
    if inspection.settings.maker in ("cluster-api", "kops"):
        tell(
            f"Give your installer {inspection.file} as it is now. "
            "Until then, each new machine starts with an earlier one."
        )


def _tell_after_disable(inspection: Inspection) -> None:
    if distribution := distribution_of(inspection.settings):
        tell(
            f"If its own file still has the same key, you may now delete {distribution.drop_in}, "
            f"and {how_to_restart(distribution)}."
        )
    elif leftover := inspection.leftover_flags():
        tell(f"You may now {instructions_for(inspection.settings, leftover, inspection.request.daemon)}.")
