"""Looks at this node and its cluster, and drafts the EncryptionConfiguration of each stage."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.providers.steps import ProviderState, StageFile
from kmsplugin.tool.checks.facts import Facts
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
from kmsplugin.tool.node.find import options_of
from kmsplugin.tool.node.flags import FlagChanges, flags_to_add, flags_to_remove, socket_for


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


class Inspection:
    """One look, which changes nothing. `file` is the EncryptionConfiguration that the rollout writes."""

    def __init__(self, request: Request, survey: Survey, key_source: KeySource, file: Path) -> None:
        self.request, self.survey, self.file = request, survey, file
        node = survey.node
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
        widest = drafts[-2][1] if drafts else self.current

        @functools.cache
        def scan() -> Facts:
            scanned = survey.scan(facts, widest, ALL_ENCRYPTED.scope, widest.opener())
            # While the nodes drop their flags one by one, kubeadm-config differs from some. `disable` updates it last.
            leaving = not request.enabling and self.state.stage == DONE
            return replace(scanned, upgrade=()) if leaving and node and node.settings.maker == "kubeadm" else scanned

        self.state = ProviderState(
            facts,
            scan,
            Goal((drafts[-1][1].here.rules if drafts else None) or NO_ENCRYPTION, request.enabling),
            [StageFile(rules, setup.here) for rules, setup in drafts],
            flags_to_add(node.settings, file, request.daemon) if node else FlagChanges(),
            self.leftover_flags() if node and node.settings.maker == "kubeadm" else FlagChanges(),
            plaintext=request.plaintext,
            no_first_stage=no_first_stage,
        )

    def leftover_flags(self) -> FlagChanges:
        """The flags and mounts that the apiserver does not need if its file no longer names kmsplugin."""
        assert self.survey.node
        providers = self.current.here.rules.all_providers if self.current.here.rules else []
        endpoints = [each.endpoint for each in providers if each.endpoint]
        encrypts = any(each.name != "identity" for each in providers)
        return flags_to_remove(self.survey.node.settings, endpoints, encrypts=encrypts)

    def _draft(self, others: list[Rules]) -> tuple[list[tuple[list[Rule], NodeSetup]], ConfigError | None]:
        request, options = self.request, replace(options_of(self.survey.node), reloads=True)
        if request.enabling:
            drawn = stages.toward_kmsplugin(self.rules, request.resources, others, self.socket, options)
        else:
            drawn = stages.away_from_kmsplugin(
                self.rules, [] if request.plaintext else self._earlier(), self.socket, options
            )
            if request.back_to:
                usual, drawn = (
                    drawn,
                    stages.away_from_kmsplugin(self.rules, document.read(request.back_to), self.socket, options),
                )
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
