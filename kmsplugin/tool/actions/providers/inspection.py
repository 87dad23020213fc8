"""Looks at this node and its cluster, and drafts the EncryptionConfiguration of each stage."""

import contextlib
import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.engine import Stopped
from kmsplugin.tool.actions.providers.steps import ProviderState, StageFile
from kmsplugin.tool.checks.identify import recorded_rules
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts.encryption import ALL_ENCRYPTED
from kmsplugin.tool.checks.verdicts.rollout import DONE, Goal
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.encryption import document, stages
from kmsplugin.tool.encryption.document import Rule
from kmsplugin.tool.encryption.rules import NO_ENCRYPTION, Rules
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube import kubeadm
from kmsplugin.tool.node.find import Node, names_daemon, options_of
from kmsplugin.tool.node.flags import FlagChanges, file_for, flags_to_add, flags_to_keep, flags_to_remove, socket_for
from kmsplugin.tool.node.installers import distribution_of, how_to_restart
from kmsplugin.tool.node.manifest_edit import PendingManifest
from kmsplugin.tool.node.processes import exact_start
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, ApiserverSettings


@dataclass(frozen=True)
class Request:
    """What the operator asked for."""

    enabling: bool
    daemon: SocketAddress
    resources: Sequence[Resource] = ()
    back_to: Path | None = None
    plaintext: bool = False
    scrub: bool = False  # Whether to end by compacting and defragmenting etcd.


def kept_file(file: Path) -> Path:
    """Where the file with the earlier providers is kept."""
    return file.with_name(f"{file.name}.before-kmsplugin")


def managed_file(request: Request, survey: Survey, node: Node | None) -> Path:
    """The EncryptionConfiguration that the rollout writes."""
    if node is None:
        return _file_for_joining(request, survey)
    named = survey.where.encryption_config
    # Cluster API gives each new machine its own copy of the file in use, which would not have our edit.
    theirs = node.settings.maker == "cluster-api" and request.enabling
    file = file_for(node.settings, named, keep_in_use=theirs and not names_daemon(node, request.daemon))
    in_use = node.settings.file_of(ENCRYPTION_FLAG) or file
    if named and os.path.realpath(named) not in (os.path.realpath(file), os.path.realpath(in_use)):
        message = f"{node.settings.source} gives the apiserver {file}, not {named}"
        raise ConfigError(message, "leave --encryption-config out")
    return file


def _file_for_joining(request: Request, survey: Survey) -> Path:
    if request.enabling and (survey.where.kube.kubeconfig or survey.where.kube.in_environment):
        if distributions := Distribution.installed():
            return distributions[0].encryption_file
        cluster = kubeadm.ClusterConfiguration.read(survey.kube)
        if cluster and (expected := cluster.settings.file_of(ENCRYPTION_FLAG)):
            return expected
    raise ConfigError(
        "no apiserver was found on this machine; run this as root on a control-plane node, or give "
        "--apiserver-manifest. Before a node joins an encrypted cluster, give that cluster's --kubeconfig"
    )


def needs_restart(distribution: Distribution) -> Finding:
    message = f"{distribution.unit} has not been restarted since its config changed"
    return Finding("unproven", "seen", message, how_to_restart(distribution))


class Inspection:
    """One look at this node and its cluster, which changes nothing. `state` is what the next step is chosen from."""

    def __init__(self, request: Request, survey: Survey, key_source: KeySource, *, must_defragment: bool) -> None:
        self.request, self.survey = request, survey
        self.node = node = survey.node_now()
        self._stop_at_overriding_drop_in()
        self.file = file = managed_file(request, survey, node)
        self.socket = socket_for(node.settings, request.daemon) if node else request.daemon
        self.current = NodeSetup.gather(None, node, request.daemon, key_source)
        here = self.current.here
        if here.file and here.rules is None and (Path(here.file).exists() or not here.refused):
            raise ConfigError(here.problem)
        self.rules = document.read(self.current.file.path) if self.current.file else []
        # What the others have loaded decides the drafts, and the drafts' digests tell what the others have loaded.
        drafts, no_first_stage = self._draft([] if self.rules else self._recorded())
        facts = survey.look(self.current, also=[setup for _, setup in drafts])
        if request.enabling and (known := [each.rules for each in facts.apiservers if not each.local and each.rules]):
            drafts, no_first_stage = self._draft(known)
        # Stage 2's file has the providers of all the others.
        self._widest = drafts[-2][1] if drafts else self.current
        pending = self.pending_manifest()
        self.state = ProviderState(
            facts,
            Goal((drafts[-1][1].here.rules if drafts else None) or NO_ENCRYPTION, request.enabling),
            [StageFile(rules, setup.here) for rules, setup in drafts],
            flags_to_add(node.settings, file, request.daemon) if node else FlagChanges(),
            self.leftover_flags() if self._is_kubeadm else FlagChanges(),
            plaintext=request.plaintext,
            no_first_stage=no_first_stage,
            joining=node is None,
            has_file=os.path.exists(file),  # noqa: PTH110, since Path.exists raises where the folder is closed to us.
            restart_pending=bool(pending and pending.began),
            needs_restart=self._k3s_needs_restart(),
            must_defragment=must_defragment,
        )
        if self._flags_are_final() and self.kubeadm_update():
            self.state = replace(self.state, kubeadm_outdated=True)

    def scanned(self) -> "Inspection":
        facts = self.survey.scan(self.state.facts, self._widest, ALL_ENCRYPTED.scope, self._widest.opener())
        # While the nodes drop their flags one by one, kubeadm-config differs from some. `disable` updates it last.
        if not self.request.enabling and self.state.stage == DONE and self._is_kubeadm:
            facts = replace(facts, upgrade=())
        other = copy.copy(self)
        other.state = replace(self.state, scanned=facts)
        return other

    @property
    def settings(self) -> ApiserverSettings:
        assert self.node
        return self.node.settings

    def pending_manifest(self) -> PendingManifest | None:
        return PendingManifest(self.settings.files[0]) if self._is_kubeadm else None

    def kubeadm_update(self) -> kubeadm.ClusterConfiguration | None:
        """kubeadm-config with this node's flags and mounts, unless it has them already."""
        before = kubeadm.ClusterConfiguration.read(self.survey.kube) if self._is_kubeadm else None
        after = before.with_flags(flags_to_keep(self.settings, self.request.daemon)) if before else None
        return None if after == before else after

    def leftover_flags(self) -> FlagChanges:
        """The flags and mounts that the apiserver does not need if its file no longer names kmsplugin."""
        providers = self.current.here.rules.all_providers if self.current.here.rules else []
        endpoints = [each.endpoint for each in providers if each.endpoint]
        encrypts = any(each.name != "identity" for each in providers)
        return flags_to_remove(self.settings, endpoints, encrypts=encrypts)

    @property
    def _is_kubeadm(self) -> bool:
        return self.node is not None and self.node.settings.maker == "kubeadm"

    def _flags_are_final(self) -> bool:
        state = self.state
        if state.facts.api_problem or state.restart_pending:
            return False
        if self.request.enabling:
            return state.loaded and not state.flags_to_add
        return state.stage == DONE and not state.flags_to_remove

    def _k3s_needs_restart(self) -> Finding | None:
        """Its settings are read from its files, which it reads only as it starts."""
        if self.node is None or self.node.process is None or self.settings.maker != "k3s":
            return None
        started = exact_start(self.node.process.started)
        changed = any(path.stat().st_mtime > started for path in self.settings.files)
        return needs_restart(Distribution("k3s")) if changed else None

    def _stop_at_overriding_drop_in(self) -> None:
        """This node's settings are then not those that its apiserver runs with, so nothing can be told from them."""
        distribution = distribution_of(self.settings) if self.node else next(iter(Distribution.installed()), None)
        if distribution is None:
            return
        planned = distribution.drop_in_text(distribution.encryption_file, self.request.daemon)
        is_new = self.request.enabling and not distribution.drop_in.exists()
        if problem := distribution.overriding_drop_in(planned if is_new else None):
            raise Stopped([Finding("failed", "seen", *problem)])

    def _draft(self, others: list[Rules]) -> tuple[list[tuple[list[Rule], NodeSetup]], ConfigError | None]:
        request, options = self.request, replace(options_of(self.node), reloads=True)
        if request.enabling:
            drawn = stages.toward_kmsplugin(self.rules, request.resources, others, self.socket, options)
        else:
            earlier = [] if request.plaintext else self._earlier()
            drawn = usual = stages.away_from_kmsplugin(self.rules, earlier, self.socket, options)
            if request.back_to:
                drawn = stages.away_from_kmsplugin(self.rules, document.read(request.back_to), self.socket, options)
                self._refuse_plaintext(usual.drop, drawn.drop)
        drafts = [
            (rules, self.current.with_file(document.dump(rules).encode(), self.file, request.daemon))
            for rules in (drawn.read, drawn.write, drawn.drop)
            if isinstance(rules, list) and rules
        ]
        return drafts, drawn.read if isinstance(drawn.read, ConfigError) else None

    def _earlier(self) -> list[Rule] | None:
        """The rules that `disable` goes back to by default. None stands for the providers that the file still has."""
        kept = kept_file(self.file)
        return document.read(kept) if kept.exists() and not stages.has_old_providers(self.rules, self.socket) else None

    def _refuse_plaintext(self, usual: list[Rule], asked: list[Rule]) -> None:
        for earlier, rule in zip(usual, asked, strict=True):
            if rule.providers[0] == document.IDENTITY != earlier.providers[0]:
                raise ConfigError(
                    f"{self.request.back_to} has no other provider for {', '.join(map(str, rule.resources))}, "
                    "so they would be stored in plaintext",
                    f"leave --to out to go back to {next(iter(earlier.providers[0]))}, or pass --plaintext",
                )

    def _recorded(self) -> list[Rules]:
        """A guess at the cluster's rules, for a node that has no file. Nothing is allowed on the strength of it."""
        with contextlib.suppress(KmsError):
            newest = sorted(self.survey.node_records(), key=lambda record: -record.time)
            return list(filter(None, map(recorded_rules, newest)))[:1]
        return []
