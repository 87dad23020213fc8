"""Takes the steps of `enable` and `disable`, and waits for the apiserver to follow each."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.providers import files, steps
from kmsplugin.tool.actions.providers.defragment import can_defragment, defragment_every_etcd, what_backups_hold
from kmsplugin.tool.actions.providers.inspection import Inspection, Request, kept_file
from kmsplugin.tool.actions.providers.steps import AwaitFile, ReplaceFile, Restart, RewriteObjects, StageFile
from kmsplugin.tool.actions.rollout import (
    Blocked,
    NeedsOperator,
    Outcome,
    Rollout,
    Step,
    StillUnderWay,
    resources_of,
    rewriting,
)
from kmsplugin.tool.actions.scrub.members import DEFRAGMENTING
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts import objects, visibility
from kmsplugin.tool.checks.verdicts.rollout import DONE, READS, UNTOUCHED, WRITES
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.etcd.resources import EVERYTHING, Selection
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube import kubeadm
from kmsplugin.tool.kube.client import ApiError
from kmsplugin.tool.kube.discovery import full_name, served_resources
from kmsplugin.tool.kube.lock import LockHeld
from kmsplugin.tool.node.find import Node, names_daemon
from kmsplugin.tool.node.flags import FlagChanges, access_problems, file_for, flags_to_keep
from kmsplugin.tool.node.installers import distribution_of, how_to_restart, instructions_for
from kmsplugin.tool.node.manifest import parse_manifest
from kmsplugin.tool.node.manifest_edit import PendingManifest
from kmsplugin.tool.node.processes import exact_start
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, ApiserverSettings
from kmsplugin.tool.output import tell
from kmsplugin.tool.progress import wait_while

# Longer than the five minutes for which a kubelet may hold back a pod that has been failing.
_TIMEOUT = 360.0
_SHORTEST_RESTART = 60.0
_RESTARTING = "restarting its apiserver"


class ProviderChange:
    """Moves this node's apiserver to kmsplugin, or away from it."""

    def __init__(self, request: Request, survey: Survey, key_source: KeySource, wait: float | None) -> None:
        self._request, self._survey, self._key_source = request, survey, key_source
        self._timeout = _TIMEOUT if wait is None else wait
        self.stage, self.defragmented = UNTOUCHED, False
        if survey.node:
            survey.require_etcd()

    @property
    def folder(self) -> Path:
        """The nearest folder above the file's own that exists already."""
        return next(each for each in self._file().parent.parents if each.is_dir())

    def preview(self) -> tuple[list[Finding], list[str]]:
        inspection, node, findings = self._look(record=False), self._survey.node, []
        try:
            choice = steps.choose(inspection.state) if node else ReplaceFile(steps.for_joining(inspection.state))
        except Blocked as blocked:
            choice, findings = None, blocked.findings
        shown = list(filter(None, files.differences(inspection, node.settings if node else None, choice)))
        if isinstance(choice, RewriteObjects):
            shown.insert(0, f"Would rewrite {resources_of(choice.groups)}.")
        if self._must_defragment():
            shown.append("Would end by compacting etcd and defragmenting its members, one at a time.")
        return findings, shown

    def next_step(self) -> Step | None:
        if self._survey.node is None:
            raise self._prepare_to_join()
        if (pending := self._pending_manifest()) and pending.began:
            # A killed run has left the apiserver restarting, whoever holds the lock now.
            return Step(_RESTARTING, partial(self._await_restart, pending), urgent=True)
        inspection = self._look()
        if self._request.enabling and inspection.state.loaded and not inspection.state.flags_to_add:
            self._update_kubeadm_config()
        loading = f"loading a file for `{'enable' if self._request.enabling else 'disable'}`"
        match steps.choose(inspection.state):
            case ReplaceFile(file):
                return Step(loading, partial(self._replace_file, inspection, file), shared=True)
            case AwaitFile():
                self._require_restart_of_k3s()
                return Step(loading, self._await_file, shared=True)
            case Restart(change, file):
                return Step(_RESTARTING, partial(self._restart, inspection, change, file))
            case RewriteObjects(groups):
                return rewriting(self._survey, groups)
        if not self._request.enabling:
            self._update_kubeadm_config()
            if distribution := distribution_of(self._settings):
                tell(
                    f"If its own file still has the same key, you may now delete {distribution.drop_in}, "
                    f"and {how_to_restart(distribution)}."
                )
            elif leftover := inspection.leftover_flags():
                tell(f"You may now {instructions_for(self._settings, leftover, self._request.daemon)}.")
            return None
        if self._must_defragment():
            return Step(DEFRAGMENTING, self._defragment)
        tell(
            "What was stored before is still in old backups, and in etcd's write-ahead log. "
            "`kmsplugin scrub` says when it has left the log."
        )
        if (kept := kept_file(inspection.file)).exists():
            tell(
                f"{kept} has the earlier providers and their keys, and so may your installer's own file. "
                "Move it off this node once you will not go back, and keep it as long as you keep older backups."
            )
        if self._settings.maker in ("cluster-api", "kops"):
            tell(
                f"Give your installer {inspection.file} as it is now. Until then, "
                "each new machine starts with an earlier one."
            )
        return None

    def _must_defragment(self) -> bool:
        return self._request.scrub and not self.defragmented and can_defragment(self._survey)

    def _defragment(self) -> None:
        defragment_every_etcd(self._survey)
        self.defragmented = True

    def _replace_file(self, inspection: Inspection, file: StageFile) -> None:
        self._write(inspection, file)
        self._await_file()

    def _restart(self, inspection: Inspection, change: FlagChanges, file: StageFile | None) -> None:
        settings = self._settings
        if file:
            self._write(inspection, file)
        daemon = self._request.daemon
        if self._request.enabling and (problems := list(access_problems(settings, inspection.file, daemon))):
            raise NeedsOperator(problems)
        if distribution := distribution_of(settings):
            files.write_drop_in(distribution, inspection)
            raise _needs_restart(distribution)
        manifest, pending = files.new_manifest(settings, change), self._pending_manifest()
        if manifest is None or pending is None:
            message = f"this command cannot change {settings.source}"
            raise NeedsOperator([Finding("unproven", "seen", message, instructions_for(settings, change, daemon))])
        pending.begin(manifest)
        tell(f"Changed flags and mounts in {settings.source}. The old manifest is kept as {pending.copy}.")
        self._await_restart(pending)

    def _write(self, inspection: Inspection, file: StageFile) -> None:
        goal = inspection.state.goal
        stage = goal.stage_of(file.here.rules)
        earlier = ", ".join(dict.fromkeys(goal.rules.writer(each).name for each in goal.rules.resources))
        target = "kmsplugin" if goal.enabling else earlier.replace("identity", "identity (plaintext)")
        effect = {READS: "can also decrypt with", WRITES: "stores new data with", DONE: "uses only"}[stage]
        tell(f"Stage {stage}: writing {inspection.file}, so that this node's apiserver {effect} {target}.")
        for kept in files.write_file(inspection, file):
            tell(f"Kept the old file as {kept}. Old backups may need its keys, so keep a copy off this node.")

    def _require_restart_of_k3s(self) -> None:
        """Its settings are read from its files, which it reads only as it starts."""
        process = self._survey.node.process if self._survey.node else None
        if self._settings.maker == "k3s" and process:
            started = exact_start(process.started)
            if any(path.stat().st_mtime > started for path in self._settings.files):
                raise _needs_restart(Distribution("k3s"))

    def _await_file(self) -> None:
        def obstacles() -> list[str]:
            inspection = self._look()
            if inspection.state.facts.local is None:
                return ["this node's apiserver is not answering"]
            waiting = f"this node's apiserver has not loaded {inspection.file} yet; it checks the file once a minute"
            return [] if inspection.state.loaded else [waiting]

        try:
            wait_while(obstacles, self._timeout, pause=3)
        except KmsError as error:
            fix = "run this command again; if that does not help, read the apiserver's log before anything restarts it"
            raise StillUnderWay([Finding("unproven", "seen", str(error), fix)]) from None

    def _await_restart(self, pending: PendingManifest) -> None:
        began = pending.began or 0

        def obstacles() -> list[str]:
            try:
                local = self._look().state.facts.local
            except KmsError as error:
                return [str(error)]
            if local is None or exact_start(local.started or 0) < began - 0.05:
                return ["the kubelet has not restarted this node's apiserver yet"]
            if local.ready:
                return []
            return [visibility.unhealthy(local) if local.kms_problem else "the apiserver is not ready yet"]

        try:
            wait_while(obstacles, max(self._timeout, _SHORTEST_RESTART), pause=3)
        except KmsError as error:
            raise KmsError(f"{error}. {self._go_back(pending)}") from None
        pending.accept()

    def _go_back(self, pending: PendingManifest) -> str:
        """An apiserver that never became ready may still have stored objects under the new file."""
        stays = f"The new manifest stays, and the old one is {pending.copy}"
        before = Node(parse_manifest(pending.copy.read_bytes(), pending.copy), None)
        old = NodeSetup.gather(None, before, self._request.daemon, self._key_source)
        try:
            facts = self._survey.scan(Facts(old.here), old, Selection((EVERYTHING,)), old.opener())
        except KmsError as error:
            return f"{stays}: etcd did not show whether going back is safe: {error}"
        for _, finding in objects.stranded(facts):
            return f"{stays}. Going back is not safe: {finding.message}"
        pending.undo()
        return f"Put {pending.manifest} back as it was. The kubelet's and the apiserver's logs give the cause"

    def _update_kubeadm_config(self) -> None:
        """Otherwise kubeadm's next upgrade would write a manifest with which the apiserver cannot read its Secrets."""
        kube = self._survey.kube
        before = kubeadm.ClusterConfiguration.read(kube) if self._settings.maker == "kubeadm" else None
        if before and (after := before.with_flags(flags_to_keep(self._settings, self._request.daemon))) != before:
            try:
                after.write(kube)
            except ApiError as error:
                kind = LockHeld if error.status == 409 else KmsError
                raise kind(f"cannot change {kubeadm.NAME}: {error}") from None
            tell(f"Recorded the flags and mounts in {kubeadm.NAME}.")

    def _prepare_to_join(self) -> NeedsOperator:
        """A joining node must read the cluster's data from its first start, so it needs the file beforehand."""
        inspection = self._look()
        if not inspection.file.exists():
            self._write(inspection, steps.for_joining(inspection.state))
        fix = "run `kubeadm join --control-plane`, and then this command again"
        for distribution in Distribution.installed()[:1]:
            files.write_drop_in(distribution, inspection)
            fix = f"run `systemctl enable --now {distribution.unit}`, and then this command again"
        return NeedsOperator([Finding("unproven", "seen", "this node has its file, and no apiserver yet", fix)])

    def _refuse_overriding_drop_in(self) -> None:
        """Before any step, since this node's settings are then not those that its apiserver runs with."""
        distributions = [distribution_of(self._settings)] if self._survey.node else [*Distribution.installed()[:1]]
        for distribution in filter(None, distributions):
            planned = distribution.drop_in_text(distribution.encryption_file, self._request.daemon)
            is_new = self._request.enabling and not distribution.drop_in.exists()
            if problem := distribution.overriding_drop_in(planned if is_new else None):
                raise NeedsOperator([Finding("failed", "seen", *problem)])

    def _look(self, *, record: bool = True) -> Inspection:
        self._survey.node = self._survey.node_now()
        self._refuse_overriding_drop_in()
        inspection = Inspection(self._request, self._survey, self._key_source, self._file())
        self.stage, facts = inspection.state.stage, inspection.state.facts
        if record and not facts.storage.foreign:
            self._survey.record(facts, facts.here.keys)
        return look

    def _file(self) -> Path:
        survey = self._survey
        if survey.node:
            named = survey.where.encryption_config
            # Cluster API gives each new machine its own copy of the file in use, which would not have our edit.
            theirs = survey.node.settings.maker == "cluster-api" and self._request.enabling
            file = file_for(
                survey.node.settings, named, keep_in_use=theirs and not names_daemon(survey.node, self._request.daemon)
            )
            if named and os.path.realpath(named) not in map(
                os.path.realpath, (file, survey.node.settings.file_of(ENCRYPTION_FLAG) or file)
            ):
                raise ConfigError(
                    f"{survey.node.settings.source} gives the apiserver {file}, not {named}",
                    "leave --encryption-config out",
                )
            return file
        if self._request.enabling and (survey.where.kube.kubeconfig or survey.where.kube.in_environment):
            for distribution in Distribution.installed():
                return distribution.encryption_file
            cluster = kubeadm.ClusterConfiguration.read(survey.kube)
            if cluster and (expected := cluster.settings.file_of(ENCRYPTION_FLAG)):
                return expected
        raise ConfigError(
            "no apiserver was found on this machine; run this as root on a control-plane node, or give "
            "--apiserver-manifest. Before a node joins an encrypted cluster, give that cluster's --kubeconfig"
        )

    @property
    def _settings(self) -> ApiserverSettings:
        assert self._survey.node
        return self._survey.node.settings

    def _pending_manifest(self) -> PendingManifest | None:
        return PendingManifest(self._settings.files[0]) if self._settings.maker == "kubeadm" else None


def _needs_restart(distribution: Distribution) -> NeedsOperator:
    message = f"{distribution.unit} has not been restarted since its config changed"
    return NeedsOperator([Finding("unproven", "seen", message, how_to_restart(distribution))])


def change_providers(
    request: Request, where: ClusterFlags, key_source: KeySource, wait: float | None, *, dry_run: bool
) -> Outcome:
    survey = Survey(where, request.daemon, any_process=True)
    if request.resources:
        served = served_resources(survey.kube)
        request = replace(request, resources=[full_name(name, served) for name in request.resources])
    change = ProviderChange(request, survey, key_source, wait)
    outcome = Rollout(change, survey, wait).run(change.folder, dry_run=dry_run)
    if request.enabling and outcome.ok and not dry_run:
        return replace(outcome, note=what_backups_hold(survey, defragmented=change.defragmented))
    return outcome
