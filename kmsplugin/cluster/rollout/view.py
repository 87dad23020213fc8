"""One look at this node and its cluster, with the files that would take the node on."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kmsplugin.address import SocketAddress
from kmsplugin.client import Keyholder
from kmsplugin.cluster.api.roster import recorded_rules
from kmsplugin.cluster.encryption import document, stages
from kmsplugin.cluster.encryption.document import Rule
from kmsplugin.cluster.encryption.rules import NO_ENCRYPTION, Rules
from kmsplugin.cluster.facts import Apiserver, Facts
from kmsplugin.cluster.judge.encryption import ALL_ENCRYPTED
from kmsplugin.cluster.judge.rollout import Goal
from kmsplugin.cluster.node.find import dialect_of
from kmsplugin.cluster.node.wiring import socket_for
from kmsplugin.cluster.setup import Setup
from kmsplugin.cluster.survey import Survey
from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.store.resources import Resource


@dataclass(frozen=True)
class Request:
    """What the operator asked for."""

    enabling: bool
    daemon: SocketAddress
    resources: Sequence[Resource] = ()
    back_to: Path | None = None
    plaintext: bool = False


@dataclass(frozen=True)
class Draft:
    """A file that this node could be given."""

    rules: list[Rule]
    setup: Setup

    @property
    def data(self) -> bytes:
        return document.dump(self.rules).encode()


def kept_file(file: Path) -> Path:
    """Where the last file with the earlier providers stays."""
    return file.with_name(f"{file.name}.before-kmsplugin")


class View:
    """Making one changes nothing. `file` is the EncryptionConfiguration that the rollout writes."""

    def __init__(self, request: Request, survey: Survey, keyholder: Keyholder, file: Path) -> None:
        self.request, self.survey, self.file = request, survey, file
        node = survey.node
        self.socket = socket_for(node.settings, request.daemon) if node else request.daemon
        self.current = Setup.gather(None, node, request.daemon, keyholder)
        plan = self.current.plan
        if plan.file and plan.rules is None and (Path(plan.file).exists() or not plan.refused):
            raise ConfigError(plan.problem)
        self.rules = document.read(self.current.file.path) if self.current.file else []
        # What the others have loaded decides the drafts, and the drafts' digests tell what the others have loaded.
        self._draw(self._recorded() if not self.rules else [])
        self._look()
        if (
            known := [each.rules for each in self.facts.apiservers if not each.local and each.rules]
        ) and request.enabling:
            self._draw(known)

    @property
    def local(self) -> Apiserver | None:
        return next((each for each in self.facts.apiservers if each.local), None)

    @property
    def stage(self) -> int:
        return self.goal.stage_of(self.current.plan.rules)

    @cached_property
    def scanned(self) -> Facts:
        """Opened with stage 2's file, which has the providers of all the others."""
        widest = self._widest
        return self.survey.scan(self.facts, widest, ALL_ENCRYPTED.scope, widest.opener())

    def _look(self) -> None:
        facts = self.survey.look(self.current, also=[draft.setup for draft in self.drafts])
        self.facts = self.survey.with_down_nodes(facts)

    def _draw(self, others: list[Rules]) -> None:
        request, dialect = self.request, replace(dialect_of(self.survey.node), reloads=True)
        if request.enabling:
            drawn = stages.toward_kmsplugin(self.rules, request.resources, others, self.socket, dialect)
        else:
            drawn = stages.away_from_kmsplugin(self.rules, self._earlier(), self.socket, dialect)
        self.no_first_stage = drawn.read if isinstance(drawn.read, ConfigError) else None
        files = [rules for rules in (drawn.read, drawn.write, drawn.drop) if isinstance(rules, list) and rules]
        self.drafts = [
            Draft(rules, self.current.with_file(document.dump(rules).encode(), self.file, request.daemon))
            for rules in files
        ]
        self._widest = self.drafts[-2].setup if files else self.current
        self.goal = Goal((self.drafts[-1].setup.plan.rules if files else None) or NO_ENCRYPTION, request.enabling)

    def _earlier(self) -> list[Rule] | None:
        """None stands for the providers that the file still has."""
        request, kept = self.request, kept_file(self.file)
        if request.plaintext:
            return []
        if request.back_to:
            return document.read(request.back_to)
        return document.read(kept) if kept.exists() and not stages.has_old_providers(self.rules, self.socket) else None

    def _recorded(self) -> list[Rules]:
        """A guess at the cluster's rules, for a node that has no file. The judge does not go by it."""
        with contextlib.suppress(KmsError):
            newest = sorted(self.survey.node_records(), key=lambda record: -record.time)
            return list(filter(None, map(recorded_rules, newest)))[:1]
        return []
