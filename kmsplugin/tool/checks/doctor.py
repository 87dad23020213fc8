"""`doctor`: judges the facts that `check` gathers, for a sample of etcd, and adds this node's files and backends."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from msgspec.structs import replace

from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import Config, LocalConfig
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.checks.audit_backends import audit_backends
from kmsplugin.tool.checks.audit_files import audit_files, audit_socket
from kmsplugin.tool.checks.audit_node import audit_daemon, audit_encryption_config, audit_flag
from kmsplugin.tool.checks.facts import Facts, ThisNode
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts import causes, objects, visibility
from kmsplugin.tool.client import DaemonClient, DaemonTooOld, KeySource, ask_to_refresh
from kmsplugin.tool.etcd.client import EtcdUnreachable
from kmsplugin.tool.etcd.resources import EVERYTHING, SECRETS, Resource, Selection
from kmsplugin.tool.finding import Finding, failures, merged
from kmsplugin.tool.keys.in_process import opened_keys
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG
from kmsplugin.tool.wording import counted

_SAMPLE = 200
_CONFIGMAPS = Resource("configmaps", "")
_BY_URGENCY = ("failed", "unproven", "warning", "proven")


def examine(source: ConfigSource, where: ClusterFlags) -> list[Finding]:
    """The root cause comes first, then what follows from it, and then the rest by urgency."""
    try:
        config = source.load()
        # The daemon goes first, so that a PIN which it has seen rejected is not tried a second time.
        report = ask_to_refresh(config.address)
    except ConfigError as error:
        fix = "correct it, and run `systemctl reload kmsplugin`; docs/configuration.md lists every setting"
        return [Finding("failed", "config", str(error), fix, caution=causes.KEEP_RUNNING)]
    except DaemonTooOld as error:
        return [Finding("failed", "daemon", error.cause, error.fix, code=error.code)]
    found = [Finding("proven", "config", f"{source.path} is valid" if source.path else "no file; the defaults apply")]
    survey, unread_manifest = _survey_of(where, config)
    node, named = survey.node, where.encryption_config
    own = node.settings.file_of(ENCRYPTION_FLAG) if node else None

    pins = RejectedPins(report.rejected_pin_files if isinstance(report, Report) else ())
    backends, key_id = audit_backends(config, pins)
    with contextlib.ExitStack() as stack:
        keys: KeySource = DaemonClient(config.address)
        if isinstance(report, KmsError) and key_id and not failures(backends) and node:
            keys = stack.enter_context(opened_keys(config))
        facts, cluster = _gather(survey, config, keys)
    in_use = any(group.protection.ours for group in facts.groups)
    daemon = list(audit_daemon(config, report, facts, key_id, in_use=in_use))

    found += [*unread_manifest, *backends, *daemon, *audit_socket(config.address)]
    found += audit_files(config, source.path, named or own)
    if node:
        found += audit_flag(node, own, named)
    if path := named or own:
        found += audit_encryption_config(facts.here, node, path, config.address, named=named is not None)
    found = sorted(merged(found, cluster), key=lambda finding: _BY_URGENCY.index(finding.status))
    plugin_failures = []
    if isinstance(report, KmsError) or report.backends[0].state != "ok":
        plugin_failures = failures([*backends, *daemon])
    return _with_cause_first(found, facts, config, next(iter(plugin_failures), None))


def _with_cause_first(found: list[Finding], facts: Facts, config: Config, plugin: Finding | None) -> list[Finding]:
    """`plugin` is why the daemon does not work."""
    if facts.here.overridden:
        return causes.explained(facts, found)
    if not facts.here.refused:
        if not facts.groups:
            return sorted(found, key=lambda finding: finding.topic != "etcd" or finding.status != "failed")
        in_use = any(group.protection.ours for group in facts.groups)
        if not in_use and not failures(objects.open_here(facts)):
            return found  # Not being encrypted yet is no fault here.
    # A daemon that is down does not say where its keyring is. Of several, the advice is about one that is missing.
    keyrings = [str(each.keyring) for each in config.backend if isinstance(each, LocalConfig)]
    keyring = min(keyrings, key=os.path.lexists, default="")
    here = dataclasses.replace(facts.here, keys=dataclasses.replace(facts.here.keys, keyring=keyring))
    return causes.explained(dataclasses.replace(facts, here=here), found, plugin)


def _survey_of(where: ClusterFlags, config: Config) -> tuple[Survey, list[Finding]]:
    """Also returns why this node's manifest was not read, if it was not."""
    where = dataclasses.replace(where, kube=dataclasses.replace(where.kube, patient=False))
    try:
        # A daemon on the usual socket is meant for this machine's apiserver, even if that has forgotten it.
        return Survey(where, config.address, any_process=config.address.is_at(Config().address)), []
    except ConfigError as error:
        fix = "correct that file, or name another with --apiserver-manifest"
        return Survey(where, config.address, on_node=False), [Finding("failed", "apiserver", str(error), fix)]


def _gather(survey: Survey, config: Config, keys: KeySource) -> tuple[Facts, list[Finding]]:
    """The facts, and the findings on etcd, its objects and the apiserver."""
    if survey.etcd_problem:
        survey = survey.without_api("etcd was not read")
    try:
        setup = survey.setup(keys)
    except ConfigError as error:
        setup = NodeSetup.gather(None, None, config.address, keys)
        unread = ThisNode(problem=str(error), refused=True, keys=setup.here.keys)
        return survey.scan(Facts(unread), setup, Selection(()), setup.opener()), []
    facts = survey.try_reading(survey.look(setup, wait_for_leases=False))
    named = [each for each in setup.here.rules.resources if not each.wild] if setup.here.rules else []
    facts = survey.scan(facts, setup, Selection((SECRETS, _CONFIGMAPS, *named)), setup.opener(), sample=_SAMPLE)
    if survey.etcd_problem:
        return facts, [_why_no_etcd(survey, survey.etcd_problem)]

    apiserver = list(_of_apiserver(facts)) if survey.node else []
    read = "a sample of {} opens; `kmsplugin check` reads them all"
    suspect = failures(apiserver) or any(each.failed_reads for each in facts.observations)
    if suspect and not failures(objects.open_here(facts)):
        # One object outside the sample is enough to fail every list.
        facts, read = survey.scan(facts, setup, Selection((EVERYTHING,)), setup.opener()), "all {} open"
    count = counted(sum(group.count for group in facts.groups), "object")
    opens = list(objects.open_here(facts)) or [Finding("proven", "opens", read.format(count))]
    return facts, [*(replace(each, topic="etcd") for each in visibility.of_etcds(facts)), *opens, *apiserver]


def _why_no_etcd(survey: Survey, error: KmsError) -> Finding:
    if survey.node is None and survey.where.etcd.endpoints is None:
        return Finding("proven", "etcd", "not read, since no apiserver was found on this machine")
    if isinstance(error, EtcdUnreachable):
        fix = "bring etcd back, until `etcdctl endpoint health` passes. The apiserver can read nothing without it"
        return Finding("failed", "etcd", error.cause, error.fix or fix, caution=causes.KEEP_RUNNING)
    return Finding("unproven", "etcd", str(error), "run this as root, or see --help for etcd's flags")


def _of_apiserver(facts: Facts) -> Iterator[Finding]:
    """The fixes are for when no other cause is found."""
    local, all_opens = facts.local, "this node's files and keys open the stored data"
    if facts.api_problem and not facts.api_down:
        fix = visibility.api_fix(facts, "deploy/rbac-check.yaml")
        yield Finding("unproven", "apiserver", f"it could not be asked: {facts.api_problem}", fix)
    elif local is None or local.address is None:
        message = "this node's apiserver does not answer"
        if facts.api_problem:
            message += f": {facts.api_problem}"
        fix = f"{all_opens}, so start it; its log and the kubelet's say why it stopped"
        yield Finding("failed", "apiserver", message, fix)
    elif local.kms_code is Code.SOCKET_FORBIDDEN:
        fix = (
            "set socket_group to a group of the apiserver's user, and run `systemctl restart kmsplugin`. "
            "With SELinux, correct the socket's label"
        )
        yield Finding("failed", "apiserver", visibility.unhealthy(local), fix, code=local.kms_code)
    elif problem := local.kms_problem or facts.read_problem:
        fix = f"{all_opens}, so give it a minute, and then restart the apiserver"
        yield Finding("failed", "apiserver", f"this node's apiserver cannot read its data: {problem}", fix)
    else:
        yield Finding("proven", "apiserver", "this node's apiserver reads its Secrets")
