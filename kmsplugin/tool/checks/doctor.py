"""What `doctor` looks at: this node's files, backends and daemon, a sample of etcd, and the apiserver if it answers."""

import contextlib
import dataclasses
import itertools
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
from kmsplugin.tool.client import DaemonClient, KeySource, ask_to_refresh
from kmsplugin.tool.etcd.client import Etcd, EtcdUnreachable
from kmsplugin.tool.etcd.inventory import Entry, take_inventory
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
    except ConfigError as error:
        fix = "correct it, and run `systemctl reload kmsplugin`; docs/configuration.md lists every setting"
        return [Finding("failed", "config", str(error), fix, caution=causes.KEEP_RUNNING)]
    found = [Finding("proven", "config", f"{source.path} is valid" if source.path else "no file; the defaults apply")]
    survey, named = None, where.encryption_config
    try:
        # A daemon on the usual socket is meant for this machine's apiserver, even if that has forgotten it.
        where = dataclasses.replace(where, kube=dataclasses.replace(where.kube, patient=False))
        survey = Survey(where, config.address, any_process=config.address.is_at(Config().address))
    except ConfigError as error:
        found.append(
            Finding("failed", "apiserver", str(error), "correct that file, or name another with --apiserver-manifest")
        )
    node = survey.node if survey else None
    own = node.settings.file_of(ENCRYPTION_FLAG) if node else None

    # The daemon goes first, so that a PIN which it has seen rejected is not tried a second time.
    report = ask_to_refresh(config.address)
    backends, key_id = audit_backends(
        config, RejectedPins(report.rejected_pin_files if isinstance(report, Report) else ())
    )
    with contextlib.ExitStack() as stack:
        keys: KeySource = DaemonClient(config.address)
        if isinstance(report, KmsError) and key_id and not failures(backends) and node:
            keys = stack.enter_context(opened_keys(config))
        facts, cluster = _look_at_cluster(survey, keys) if survey else (Facts(ThisNode()), [])
    in_use = any(group.protection.ours for group in facts.groups)
    daemon = list(audit_daemon(config, report, key_id, in_use=in_use))

    found += [*backends, *daemon, *audit_socket(config.address), *audit_files(config, source.path, named or own)]
    found += audit_flag(node, own, named) if node else ()
    found += (
        audit_encryption_config(node, path, config.address, named=named is not None) if (path := named or own) else ()
    )
    found = sorted(merged(found, cluster), key=lambda finding: _BY_URGENCY.index(finding.status))
    if facts.here.overridden:
        return causes.explained(facts, found)
    if not facts.groups and not facts.here.refused:
        return sorted(found, key=lambda finding: finding.topic != "etcd" or finding.status != "failed")
    if (
        not in_use
        and not any(objects.stranded(facts))
        and not facts.here.refused
        and not failures(objects.open_here(facts))
    ):
        return found  # Not being encrypted yet is no fault here.
    keyring = next((str(each.keyring) for each in config.backend if isinstance(each, LocalConfig)), "")
    here = dataclasses.replace(facts.here, keys=dataclasses.replace(facts.here.keys, keyring=keyring))
    broken = isinstance(report, KmsError) or report.backends[0].state != "ok"
    plugin = next(iter(failures([*backends, *daemon])), None) if broken else None
    return causes.explained(dataclasses.replace(facts, here=here), found, plugin)


def _look_at_cluster(survey: Survey, keys: KeySource) -> tuple[Facts, list[Finding]]:
    if survey.node is None and survey.where.etcd.endpoints is None:
        return Facts(ThisNode()), [Finding("proven", "etcd", "not read, since no apiserver was found on this machine")]
    try:
        setup = survey.setup(keys)
    except ConfigError:
        return Facts(ThisNode()), []  # The audit of that file reports it.
    try:
        survey.open_etcds()
    except EtcdUnreachable as error:
        fix = "bring etcd back, until `etcdctl endpoint health` passes. The apiserver can read nothing without it"
        return Facts(setup.here), [
            Finding("failed", "etcd", error.cause, error.fix or fix, caution=causes.KEEP_RUNNING)
        ]
    except KmsError as error:
        return Facts(setup.here), [
            Finding("unproven", "etcd", str(error), "run this as root, or see --help for etcd's flags")
        ]
    facts = survey.look(setup, wait_for_leases=False)
    apiserver = list(_of_apiserver(survey, facts))
    facts, sampled = _with_objects(survey, setup, facts, everything=False), True
    suspect = failures(apiserver) or any(each.failed_reads for each in survey.observations)
    if suspect and not failures(objects.open_here(facts)):
        # One object outside the sample is enough to fail every list.
        facts, sampled = _with_objects(survey, setup, facts, everything=True), False
    count = counted(sum(group.count for group in facts.groups), "object")
    read = f"a sample of {count} opens; `kmsplugin check` reads them all" if sampled else f"all {count} open"
    opens = list(objects.open_here(facts)) or [Finding("proven", "opens", read)]
    return facts, [*(replace(each, topic="etcd") for each in visibility.of_etcds(facts)), *opens, *apiserver]


def _with_objects(survey: Survey, setup: NodeSetup, facts: Facts, *, everything: bool) -> Facts:
    named = (each for each in setup.here.rules.resources if not each.wild) if setup.here.rules else ()
    selection = Selection((EVERYTHING,) if everything else (SECRETS, _CONFIGMAPS, *named))
    stores = survey.etcds if everything else map(_Sample, survey.etcds)
    groups = take_inventory(stores, selection, setup.opener(), setup.providers_of)
    return dataclasses.replace(facts, groups=groups)


class _Sample:
    """The first objects of each resource in an etcd."""

    def __init__(self, etcd: Etcd) -> None:
        self._etcd, self.prefix = etcd, etcd.prefix

    def scan(self, folder: str) -> Iterator[Entry]:
        return itertools.islice(self._etcd.scan(folder), _SAMPLE)


def _of_apiserver(survey: Survey, facts: Facts) -> Iterator[Finding]:
    """The fixes are for when no other cause is found."""
    if survey.node is None:
        return
    if facts.api_problem and not facts.api_down:
        yield Finding(
            "unproven",
            "apiserver",
            f"it could not be asked: {facts.api_problem}",
            visibility.api_fix(facts, "deploy/rbac-check.yaml"),
        )
    elif (local := facts.local) is None or local.address is None:
        fix = (
            "this node's files and keys open the stored data, so start it; its log and the kubelet's say why it stopped"
        )
        yield Finding(
            "failed",
            "apiserver",
            f"this node's apiserver does not answer{': ' * bool(facts.api_problem)}{facts.api_problem}",
            fix,
        )
    elif local.kms_code is Code.SOCKET_FORBIDDEN:
        fix = (
            "set socket_group to a group of the apiserver's user, and run `systemctl restart kmsplugin`. "
            "With SELinux, correct the socket's label"
        )
        yield Finding("failed", "apiserver", visibility.unhealthy(local), fix)
    elif (
        problem := local.kms_problem
        or survey.finder.read_problem(local.address, "secrets")
        or survey.finder.read_problem(local.address, "configmaps")
    ):
        fix = "this node's files and keys open the stored data, so give it a minute, and then restart the apiserver"
        yield Finding("failed", "apiserver", f"this node's apiserver cannot read its data: {problem}", fix)
    else:
        yield Finding("proven", "apiserver", "this node's apiserver reads its Secrets")
