"""`rotate-keys`: add a key, wait for every apiserver, rewrite, verify."""

import contextlib
import time
from dataclasses import replace
from datetime import UTC, datetime

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.actions.key_guards import STAGING
from kmsplugin.tool.actions.reencrypt import Job, Result
from kmsplugin.tool.actions.rewrite import missing_right
from kmsplugin.tool.checks.verdicts import encryption, next_event, visibility
from kmsplugin.tool.checks.verdicts.objects import describe
from kmsplugin.tool.etcd.inventory import take_inventory
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.keys.admin import KeyAdmin
from kmsplugin.tool.kube.client import ApiError
from kmsplugin.tool.kube.leases import digest
from kmsplugin.tool.kube.lock import ClusterLock, LockHeld
from kmsplugin.tool.kube.records import LEASE
from kmsplugin.tool.output import tell
from kmsplugin.tool.progress import wait_while
from kmsplugin.tool.wording import format_duration

FINISH = "`kmsplugin reencrypt`, with the same options, finishes the job."
_DAEMON_TIMEOUT = 30.0


def rotate_keys(job: Job, admin: KeyAdmin) -> Result:
    stages = 5 if job.survey.stores else 4
    tell(f"[1/{stages}] Checking the daemon, the apiservers and your rights")
    try:
        key_id = _check(job, admin)
        if job.options.dry_run:
            admin.prove_rotation(0)
    except KmsError as error:
        raise KmsError(f"nothing was changed: {error}") from None
    if job.options.dry_run:
        return job.conclude(key_id, job.rewrite(skip_current=False))

    def announce(step: str) -> None:
        if step == "wait":
            tell(f"[3/{stages}] Waiting for every apiserver to switch to {job.setup.here.keys.writes}")
        elif step == "rewrite" or job.survey.stores:
            tell(f"[4/{stages}] Rewriting" if step == "rewrite" else "[5/5] Verifying")

    tell(f"[2/{stages}] Adding a key")
    try:
        kek = admin.rotate(stage=False)
    except KeyboardInterrupt:
        raise KmsError(f"interrupted. If `kmsplugin key list` shows a new key, {FINISH}") from None
    try:
        _await_daemon(job, kek)
        result = replace(job.move(every_apiserver=True, announce=announce), rotated=True)
    except (KmsError, KeyboardInterrupt) as error:
        raise KmsError(f"{str(error) or 'interrupted'}\n{kek.id} was added, and nothing is lost. {FINISH}") from None
    if result.verification or not result.key_id:
        return result
    written = sum(observation.key_writes.get(digest(result.key_id), 0) for observation in job.facts.observations)
    objects = sum(tally.rewritten + tally.unchanged for tally in result.resources)
    findings = [*result.findings, *encryption.writes_counted(result.key_id, objects, written)]
    return replace(result, ok=result.ok and not findings, findings=findings)


def rotate_if_older(job: Job, admin: KeyAdmin, seconds: float) -> Result:
    """For a timer on every node. Each reads the key's age only once it holds the cluster's lock."""
    active = keyid.parse(job.setup.active_key_id())
    if admin.copied_by_hand and active and active.recovery is None:
        raise KmsError(
            "this keyring has no recovery key, and nobody would be there to back up a key that a timer makes",
            "set one as docs/recovery.md shows, or rotate by hand, without --if-older-than",
        )
    with contextlib.ExitStack() as stack:

        def obstacles() -> list[str]:
            try:
                stack.enter_context(ClusterLock(job.kube).hold("rotating keys"))
            except LockHeld as taken:
                return [str(taken)]
            except ApiError as error:
                raise KmsError(
                    f"cannot take the lock that the nodes share: {error}; see deploy/rbac-cluster.yaml"
                ) from None
            return []

        if not job.options.dry_run:
            wait_while(obstacles, job.options.wait)
        elif not _is_allowed(
            job, verb="patch", group="coordination.k8s.io", resource="leases", namespace="kube-system", name=LEASE
        ):
            raise KmsError("you lack the right to take the lock that the nodes share", "see deploy/rbac-cluster.yaml")
        job.look(wait_for_leases=True)
        report, key_id = job.setup.report, job.setup.active_key_id()
        assert isinstance(report, Report)
        created = next((key.created for key in report.backends[0].keys if key.active), None)
        age = (datetime.now(UTC) - created).total_seconds() if created else None
        if age is None or age > seconds:
            tell(
                f"{key_id} is due: "
                + (f"it is {format_duration(age)} old." if age else "its backend does not say its age.")
            )
            return rotate_keys(job, admin)
        tell(f"{key_id} is not due for {format_duration(seconds - age)}.")
        result = _finish_rewrite(job)
    try:
        _check(job, admin)
        admin.prove_rotation(seconds)
    except KmsError as error:
        raise KmsError(f"the rotation would fail when it is due: {error}") from None
    return result


def _finish_rewrite(job: Job) -> Result:
    """After a run that was cut short, or a rotation that was made in the backend itself."""
    for finding in encryption.able_to_follow(job.facts, job.options.chosen):
        raise KmsError(str(finding))
    if job.facts.here.keys.upcoming:
        for group in take_inventory(job.survey.etcds, job.options.chosen.scope, Opener(), lambda _: ()):
            if fix := encryption.activate_staged(job.facts, group.protection.key_id):
                raise KmsError(f"a rewrite would move {describe(group)} back to an older key", fix)
    job.names_from_etcd = job.survey.stores is not None  # So that only what is stale gets a request.
    if job.options.dry_run:
        return job.conclude(job.facts.here.keys.writes, job.rewrite(skip_current=True))
    return job.move(every_apiserver=True)


def _check(job: Job, admin: KeyAdmin) -> str:
    facts = job.look(wait_for_leases=True)
    keys = facts.here.keys
    if keys.problem or (active := keyid.parse(keys.writes)) is None:
        raise KmsError(f"the daemon's backend {keys.problem}")
    if admin.list_keys().require_active().id != active.kek:
        raise KmsError(f"the daemon encrypts with {active.kek}, and this config would not; reload the daemon")
    if facts.api_problem:
        fix = visibility.api_fix(facts, "deploy/rbac-cluster.yaml")
        raise KmsError(f"cannot watch the apiservers: {facts.api_problem}; {fix}")
    for finding in encryption.able_to_follow(facts, job.options.chosen):
        raise KmsError(str(finding))
    if admin.copied_by_hand and facts.nodes > 1:
        raise KmsError(STAGING.format(count=facts.nodes))
    for finding in next_event.of_down_nodes(facts) if admin.copied_by_hand else ():
        raise KmsError(str(finding))
    for problem in facts.unreachable:
        raise KmsError(problem)
    for server in facts.apiservers:
        if server.address is None:
            raise KmsError(str(visibility.out_of_reach(server)))
    _check_rights(job)
    job.rewriter().measure_free_space(job.served)
    return keys.writes


def _check_rights(job: Job) -> None:
    namespaces = job.options.chosen.named.namespaces
    for served in job.served:
        for namespace in namespaces or ("",):
            for verb in ("patch",) if job.names_from_etcd else ("list", "patch"):
                resource = served.resource
                if not _is_allowed(job, verb=verb, group=resource.group, resource=resource.plural, namespace=namespace):
                    raise missing_right(verb, served, namespace, scoped=bool(namespaces))


def _is_allowed(job: Job, **asked: str) -> bool:
    path, body = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", {"spec": {"resourceAttributes": asked}}
    return bool(job.kube.send("POST", path, body)["status"]["allowed"])


def _await_daemon(job: Job, kek: Kek) -> None:
    deadline = time.monotonic() + _DAEMON_TIMEOUT
    while True:
        job.setup = job.setup.refreshed()
        if (active := keyid.parse(job.setup.here.keys.writes)) and active.version >= kek.version:
            return
        if time.monotonic() > deadline:
            raise KmsError("the daemon has not switched to the new key; see `kmsplugin status`")
