"""`verify`: proves from etcd what protects each chosen object, and that it opens."""

from dataclasses import dataclass

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.daemon.formats import keyid, recovery
from kmsplugin.tool.checks import verdicts
from kmsplugin.tool.checks.facts import Facts, Storage, ThisNode
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.rows import Row, rows_of
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import objects, visibility
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import take_inventory
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.etcd.resources import Selection
from kmsplugin.tool.finding import Finding, failures


@dataclass(frozen=True)
class Verification:
    ok: bool
    key_id: str | None
    recovery_key: str | None
    deks: int
    resources: list[Row]
    unmatched: list[str]
    findings: list[Finding]  # What failed, and what was not seen. Only the first kind counts against `ok`.


def verify(survey: Survey, daemon: KeySource, chosen: ChosenResources, *, allow_empty: bool) -> Verification:
    """An etcd that is not the live one, such as a restored snapshot, is verified on its own, unless a flag objects."""
    alone = survey.where.kube.kubeconfig is None
    if (foreign := survey.require_etcd().foreign) and alone:
        survey = survey.without_api(foreign)
    setup = survey.setup(daemon)
    setup.active_key_id()
    require_rules(setup, chosen)
    facts = survey.look(setup, wait_for_leases=False)
    if facts.storage.foreign and alone:
        survey = survey.without_api(f"the kubeconfig leads to {survey.kube.server}, which stores in another etcd")
        setup = survey.setup(daemon)
        facts = survey.look(setup, wait_for_leases=False)
    return verify_as_seen(survey, setup, facts, chosen, allow_empty=allow_empty)


def verify_as_seen(
    survey: Survey, setup: NodeSetup, facts: Facts, chosen: ChosenResources, *, allow_empty: bool
) -> Verification:
    opener, key_id = setup.opener(), setup.active_key_id()
    facts = survey.scan(facts, setup, chosen.scope, opener)
    recovery_key = parsed.recovery if (parsed := keyid.parse(key_id)) else None
    rows = rows_of(facts, lambda resource: chosen.covers(facts, resource), recovery_key)
    findings = verdicts.verify(facts, chosen)
    return _conclude(facts, chosen.named, key_id, recovery_key, opener.deks, rows, findings, allow_empty)


def drill(survey: Survey, selection: Selection, key: recovery.PrivateKey, *, allow_empty: bool) -> Verification:
    """Passes if the recovery key alone opens every chosen object that is under a KMS provider, and there is one."""
    stores, opener = survey.require_etcd(), Opener(lambda provider, wrapped: key.open(wrapped))
    facts = Facts(
        ThisNode(),
        storage=Storage(unread=stores.unread),
        groups=take_inventory(stores.etcds, selection, opener, lambda _: ()),
    )
    rows = rows_of(facts, lambda resource: resource not in layout.INTERNAL, key.public.fingerprint)
    findings = [*visibility.of_etcds(facts), *objects.lost(facts)]
    return _conclude(facts, selection, None, key.public.fingerprint, opener.deks, rows, findings, allow_empty)


def require_rules(setup: NodeSetup, chosen: ChosenResources) -> None:
    if chosen.encrypted and not chosen.implied and setup.here.rules is None:
        raise ConfigError(f"--all needs the apiserver's file: {setup.here.problem}; name it with --encryption-config")


def _conclude(
    facts: Facts,
    named: Selection,
    key_id: str | None,
    recovery_key: str | None,
    deks: int,
    rows: list[Row],
    findings: list[Finding],
    allow_empty: bool,
) -> Verification:
    stored = {group.resource for group in facts.groups}
    unmatched = [str(name) for name in named.resources if not any(layout.chooses(name, each) for each in stored)]
    ok = (allow_empty or (deks > 0 and not unmatched)) and not failures(findings)
    return Verification(ok, key_id, recovery_key, deks, rows, unmatched, findings)
