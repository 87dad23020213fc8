"""`reencrypt`: wait for the apiservers, rewrite, and verify."""

from collections.abc import Callable
from dataclasses import dataclass

from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.rewrite import Failure, Rewriter, Rewritten, Tally
from kmsplugin.tool.actions.verify import Verification, require_rules, verify_as_seen
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import encryption, visibility
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.client import KeySource, NoDaemon
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.finding import Finding, failures
from kmsplugin.tool.kube.discovery import resolve
from kmsplugin.tool.kube.leases import digest
from kmsplugin.tool.output import tell
from kmsplugin.tool.progress import wait_while

_CAVEAT = "Continuing. An apiserver that lacks the active key rewrites nothing, so run `kmsplugin check` afterwards."


@dataclass(frozen=True)
class Options:
    chosen: ChosenResources
    wait: float
    dry_run: bool


@dataclass(frozen=True)
class Result:
    ok: bool
    key_id: str | None
    dry_run: bool
    resources: list[Tally]
    failures: list[Failure]
    verification: Verification | None
    findings: list[Finding]  # With no verification, what is known against the objects being under the active key.
    left_out: list[str]  # What is encrypted too, and was not chosen.
    rotated: bool = False  # Whether this run added a key.


class Job:
    """The steps that `reencrypt` and `rotate-keys` share. `facts` is the latest look at the cluster."""

    def __init__(self, options: Options, survey: Survey, daemon: KeySource) -> None:
        """Reaches everything that the job needs, so that a mistake shows before anything has changed."""
        self.options, self.survey = options, survey
        self.kube = survey.kube
        # With --etcd, names come from there. An etcd that was only found serves to verify at the end.
        self.names_from_etcd = survey.where.etcd.endpoints is not None
        if self.names_from_etcd or survey.node:
            try:
                survey.require_etcd()
            except KmsError as error:
                if self.names_from_etcd:
                    raise
                tell(f"The result will not be verified: {error}")
        self.setup = survey.setup(daemon)
        require_rules(self.setup, options.chosen)
        self.facts = survey.look(self.setup, wait_for_leases=False)
        for finding in failures(visibility.of_etcds(self.facts)):
            raise KmsError(str(finding))
        served = resolve(self.kube, options.chosen.scope)
        self.served = [each for each in served if options.chosen.covers(self.facts, each.resource)]
        if not self.served:
            raise ConfigError("--all: nothing that is encrypted is served in these namespaces")

    def look(self, *, wait_for_leases: bool = False) -> Facts:
        self.setup = self.setup.refreshed()
        self.setup.active_key_id()
        self.facts = self.survey.look(self.setup, wait_for_leases=wait_for_leases)
        return self.facts

    def move(self, *, every_apiserver: bool, announce: Callable[[str], None] = lambda step: None) -> Result:
        """Brings the objects under the active key. If another rotation adds a key meanwhile, it follows that."""

        def obstacles() -> list[str]:
            facts = self.look()
            unseen = [f"apiserver {each.name} has not answered" for each in facts.apiservers if each.address is None]
            return (
                encryption.not_on_active_key(facts)
                + (list(filter(None, [facts.api_problem])) or unseen) * every_apiserver
            )

        while True:
            announce("wait")
            wait_while(obstacles, self.options.wait, "run `kmsplugin status` on that node")
            key_id = self.facts.here.keys.writes
            announce("rewrite")
            rewrite = self.rewrite(skip_current=True)
            if self.look().here.keys.writes == key_id:
                announce("verify")
                return self.conclude(key_id, rewrite)
            tell(f"{key_id} was replaced by a newer key meanwhile, so continuing with {self.facts.here.keys.writes}.")

    def refuse_to_decrypt(self) -> None:
        if finding := next(encryption.would_decrypt(self.facts, [each.resource for each in self.served]), None):
            raise KmsError(f"nothing was rewritten: {finding.message}", finding.fix)

    def rewriter(self) -> Rewriter:
        return Rewriter(self.survey, self.options.chosen.named.namespaces, dry_run=self.options.dry_run)

    def rewrite(self, *, skip_current: bool) -> Rewritten:
        self.refuse_to_decrypt()
        rewriter = self.rewriter()
        if not (self.survey.stores and self.names_from_etcd):
            return rewriter.run(self.served)
        key_id = self.facts.here.keys.writes
        writers = {each.resource: self._writer(each.resource) for each in self.served} if skip_current else {}
        return rewriter.run(
            self.served, lambda resource, now: (now.provider, now.key_id) != (writers.get(resource), key_id)
        )

    def conclude(self, key_id: str | None, rewrite: Rewritten) -> Result:
        options, verification = self.options, None
        findings = failures(encryption.written(self.facts, options.chosen)) if key_id else []
        # Where this node's file has another provider write, the job is to move objects to that, as in going back.
        leaving = any(not self._writes_with_us(each.resource) for each in self.served)
        if key_id and self.survey.stores and not options.dry_run and (self.names_from_etcd or not leaving):
            # The apiserver has vouched for the resources' names, so one with no objects is no typo.
            verification = verify_as_seen(self.survey, self.setup, self.facts, options.chosen, allow_empty=True)
        ok = not rewrite.failures and (verification.ok if verification else leaving or options.dry_run or not findings)
        findings = [] if verification else findings
        return Result(
            ok, key_id, options.dry_run, rewrite.resources, rewrite.failures, verification, findings, self._left_out()
        )

    def _left_out(self) -> list[str]:
        chosen, rules = self.options.chosen, self.facts.here.rules
        left = ["objects in other namespaces"] if chosen.named.namespaces else []
        if chosen.encrypted:
            return left
        if rules is None:
            return [*left, "any other resource that is encrypted"]
        ours = (name for name in rules.resources if rules.writer(name).ours)
        return left + [str(name) for name in ours if not any(each.covers(name) for each in chosen.named.resources)]

    def _writes_with_us(self, resource: Resource) -> bool:
        rules = self.facts.here.rules
        return rules is None or rules.writer(resource).ours

    def _writer(self, resource: Resource) -> str | None:
        """The name of the provider that writes, if it can be told. An object under another name is not current."""
        if self.facts.here.rules is not None:
            return self.facts.here.rules.writer(resource).name
        active = digest(self.facts.here.keys.writes)
        names = {name for each in self.facts.apiservers for name, key in each.key_digests.items() if key == active}
        return names.pop() if len(names) == 1 else None


def reencrypt(job: Job) -> Result:
    job.refuse_to_decrypt()
    try:
        key_id = job.setup.active_key_id()
    except NoDaemon as error:
        if job.names_from_etcd:
            raise KmsError(f"--etcd needs the daemon: {error}") from None
        tell(f"Cannot see which key is active, so not waiting for the apiservers: {error}")
        return job.conclude(None, job.rewrite(skip_current=False))
    if job.options.dry_run:
        return job.conclude(key_id, job.rewrite(skip_current=True))
    if job.facts.api_problem:
        tell(f"Cannot see which key the apiservers have: {job.facts.api_problem}. {_CAVEAT}")
    for server in job.facts.apiservers if not job.facts.api_problem else ():
        if not visibility.shows_keys(server):
            why = "it is older than 1.29" if server.address else "give its address with --server"
            tell(f"Cannot see which key apiserver {server.name} has: {why}. {_CAVEAT}")
    return job.move(every_apiserver=False)
