"""`verify`: proves from etcd what protects each chosen object, and that it opens."""

from dataclasses import dataclass

from kmsplugin.client import Keyholder
from kmsplugin.cluster import judge
from kmsplugin.cluster.facts import Facts, Plan, Storage
from kmsplugin.cluster.jobs.rows import Row, rows_of
from kmsplugin.cluster.judge import objects, sight
from kmsplugin.cluster.judge.encryption import Wanted
from kmsplugin.cluster.judge.findings import Finding, failures
from kmsplugin.cluster.setup import Setup
from kmsplugin.cluster.survey import Survey
from kmsplugin.core.errors import ConfigError
from kmsplugin.core.formats import keyid, recovery
from kmsplugin.store import layout
from kmsplugin.store.census import take_census
from kmsplugin.store.opening import Opener
from kmsplugin.store.resources import Selection


@dataclass(frozen=True)
class Verification:
    ok: bool
    key_id: str | None
    recovery_key: str | None
    deks: int
    resources: list[Row]
    unmatched: list[str]
    findings: list[Finding]  # What failed, and what was not seen. Only the first kind counts against `ok`.


def verify(survey: Survey, daemon: Keyholder, wanted: Wanted, *, allow_empty: bool) -> Verification:
    """An etcd that is not the live one, such as a restored snapshot, is verified on its own, unless a flag objects."""
    alone = survey.where.kube.kubeconfig is None
    if (foreign := survey.open_etcds().foreign) and alone:
        survey.set_aside(foreign)
    setup = survey.setup(daemon)
    setup.active_key_id()
    require_rules(setup, wanted)
    facts = survey.look(setup, patient=False)
    if facts.storage.foreign and alone:
        survey.set_aside(f"the kubeconfig leads to {survey.kube.server}, which stores in another etcd")
        setup = survey.setup(daemon)
        facts = survey.look(setup, patient=False)
    return verify_as_seen(survey, setup, facts, wanted, allow_empty=allow_empty)


def verify_as_seen(survey: Survey, setup: Setup, facts: Facts, wanted: Wanted, *, allow_empty: bool) -> Verification:
    opener, key_id = setup.opener(), setup.active_key_id()
    facts = survey.scan(facts, setup, wanted.scope, opener)
    recovery_key = parsed.recovery if (parsed := keyid.parse(key_id)) else None
    rows = rows_of(facts, lambda resource: wanted.covers(facts, resource), recovery_key)
    findings = judge.verify(facts, wanted)
    return _conclude(facts, wanted.named, key_id, recovery_key, opener.deks, rows, findings, allow_empty)


def drill(survey: Survey, selection: Selection, key: recovery.PrivateKey, *, allow_empty: bool) -> Verification:
    """Passes if the recovery key alone opens every chosen object that is under a KMS provider, and there is one."""
    stores, opener = survey.open_etcds(), Opener(lambda provider, wrapped: key.open(wrapped))
    facts = Facts(
        Plan(),
        storage=Storage(unread=stores.unread),
        batches=take_census(stores.etcds, selection, opener, lambda _: ()),
    )
    rows = rows_of(facts, lambda resource: resource not in layout.INTERNAL, key.public.fingerprint)
    findings = [*sight.of_etcds(facts), *objects.lost(facts)]
    return _conclude(facts, selection, None, key.public.fingerprint, opener.deks, rows, findings, allow_empty)


def require_rules(setup: Setup, wanted: Wanted) -> None:
    if wanted.encrypted and setup.plan.rules is None:
        raise ConfigError(f"--all needs the apiserver's file: {setup.plan.problem}; name it with --encryption-config")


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
    stored = {batch.resource for batch in facts.batches}
    unmatched = [str(name) for name in named.resources if not any(layout.chooses(name, each) for each in stored)]
    ok = (allow_empty or (deks > 0 and not unmatched)) and not failures(findings)
    return Verification(ok, key_id, recovery_key, deks, rows, unmatched, findings)
