"""`reencrypt` on the engine: what it looks at, and how it rewrites."""

from dataclasses import dataclass
from functools import cached_property

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.engine import Engine, Refuse, Step, Wait
from kmsplugin.tool.actions.reencrypt import steps
from kmsplugin.tool.actions.reencrypt.result import Result, conclude
from kmsplugin.tool.actions.reencrypt.steps import Rewrite, RewriteState
from kmsplugin.tool.actions.rewrite import Rewriter, Rewritten
from kmsplugin.tool.actions.verify import require_rules
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import visibility
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.client import DaemonClient, NoDaemon
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.discovery import resolve
from kmsplugin.tool.kube.served import Served
from kmsplugin.tool.output import tell
from kmsplugin.tool.wording import format_duration

_CAVEAT = "Continuing. An apiserver that lacks the active key rewrites nothing, so run `kmsplugin check` afterwards."


@dataclass(frozen=True)
class Request:
    """What the operator asked for."""

    chosen: ChosenResources
    wait: float | None
    dry_run: bool


@dataclass(frozen=True)
class Targets:
    """The state that a step is chosen from, and the resources that a rewrite would patch."""

    state: RewriteState
    setup: NodeSetup
    served: list[Served]


def reencrypt(request: Request, survey: Survey, daemon: DaemonClient) -> Result:
    change = Reencryption(request, survey, daemon, for_rotation=False)
    ending = Engine(change, survey, request.wait).run(dry_run=request.dry_run)
    if not (request.dry_run and isinstance(ending.step, Wait)):
        raise_unless_done(ending.step, request.wait)
    assert ending.state
    return change.result(ending.state)


def raise_unless_done(step: Step[object], waited: float | None) -> None:
    if isinstance(step, Refuse | Wait):
        first = step.findings[0]
        after = f"after {format_duration(waited)}, " if isinstance(step, Wait) and waited is not None else ""
        raise KmsError(after + first.message, first.fix, code=first.code)


class Reencryption:
    """Brings the chosen objects under the active key."""

    def __init__(self, request: Request, survey: Survey, daemon: DaemonClient, *, for_rotation: bool) -> None:
        self._request, self._survey, self._daemon, self._for_rotation = request, survey, daemon, for_rotation
        # With --etcd, names come from there. An etcd that was only found serves to verify at the end.
        self.names_from_etcd = survey.where.etcd.endpoints is not None
        if self.names_from_etcd:
            survey.require_etcd()
        elif survey.node and survey.etcd_problem:
            tell(f"The result will not be verified: {survey.etcd_problem}")
        self._without_daemon = not for_rotation and self._daemon_is_absent()
        self._rewritten_under: str | None = None
        self.rewritten = Rewritten()

    def survey(self, *, wait_for_leases: bool = False) -> Targets:
        chosen, setup = self._request.chosen, self._survey.setup(self._daemon)
        require_rules(setup, chosen)
        in_scope = self._in_scope
        facts = self._survey.look(setup, wait_for_leases=wait_for_leases)
        served = [each for each in in_scope if chosen.covers(facts, each.resource)]
        if not served:
            raise ConfigError("nothing that is encrypted is served in these namespaces")
        resources = [each.resource for each in served]
        problem = None if self._without_daemon else _daemon_problem(setup)
        return Targets(
            RewriteState(facts, resources, problem, self._rewritten_under, self._for_rotation), setup, served
        )

    def scan(self, state: Targets) -> Targets:
        return state

    def choose(self, state: Targets) -> Step[Rewrite]:
        return steps.choose(state.state)

    def report(self, state: Targets, step: Step[Rewrite]) -> None:
        key_id = state.state.facts.here.keys.writes
        if self._rewritten_under not in (None, key_id) and not isinstance(step, Refuse):
            tell(f"{self._rewritten_under} was replaced by a newer key meanwhile, so continuing with {key_id}.")
            self._rewritten_under = None

    def apply(self, action: Rewrite, state: Targets) -> None:
        facts = state.state.facts
        if not (self._for_rotation or self._without_daemon):
            _tell_what_is_unseen(facts)
        self.rewritten = self._rewrite(state, skip_current=True)
        self._rewritten_under = facts.here.keys.writes

    def result(self, state: Targets, *, new_key: bool = False) -> Result:
        """A dry run counts the objects here. With a `new_key` still to come, none of them is current."""
        request = self._request
        rewritten = self._rewrite(state, skip_current=not new_key) if request.dry_run else self.rewritten
        return conclude(
            self._survey,
            state.setup,
            state.state,
            request.chosen,
            rewritten,
            dry_run=request.dry_run,
            names_from_etcd=self.names_from_etcd,
        )

    def rewriter(self) -> Rewriter:
        return Rewriter(self._survey, self._request.chosen.named.namespaces, dry_run=self._request.dry_run)

    @cached_property
    def _in_scope(self) -> list[Served]:
        return resolve(self._survey.kube, self._request.chosen.scope)

    def _rewrite(self, targets: Targets, *, skip_current: bool) -> Rewritten:
        if not (self._survey.stores and self.names_from_etcd):
            return self.rewriter().run(targets.served)
        facts = targets.state.facts
        current = {each: (_writer(facts, each), facts.here.keys.writes) for each in targets.state.resources}
        return self.rewriter().run(
            targets.served,
            lambda resource, now: not skip_current or (now.provider, now.key_id) != current.get(resource),
        )

    def _daemon_is_absent(self) -> bool:
        try:
            self._daemon.report()
        except NoDaemon as error:
            if self.names_from_etcd:
                raise error.within("--etcd needs the daemon") from None
            tell(f"Cannot see which key is active, so not waiting for the apiservers: {error}")
            return True
        return False


def _daemon_problem(setup: NodeSetup) -> Finding | None:
    try:
        setup.active_key_id()
    except KmsError as error:
        return Finding("failed", "seen", error.cause, error.fix, code=error.code or setup.here.keys.code)
    return None


def _writer(facts: Facts, resource: Resource) -> str | None:
    """The name of the provider that writes, if it can be told. An object under another name is not current."""
    if facts.here.rules is not None:
        return facts.here.rules.writer(resource).name
    active = digest(facts.here.keys.writes)
    names = {name for each in facts.apiservers for name, key in each.key_digests.items() if key == active}
    return names.pop() if len(names) == 1 else None


def _tell_what_is_unseen(facts: Facts) -> None:
    if facts.api_problem:
        tell(f"Cannot see which key the apiservers have: {facts.api_problem}. {_CAVEAT}")
        return
    for server in facts.apiservers:
        if not visibility.shows_keys(server):
            why = "it is older than 1.29" if server.address else "give its address with --server"
            tell(f"Cannot see which key apiserver {server.name} has: {why}. {_CAVEAT}")
