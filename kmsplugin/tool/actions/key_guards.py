"""Keeps a command that makes or activates a key from cutting a node off from what its cluster stores."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from kmsplugin.daemon.backends import backend_name
from kmsplugin.daemon.config.schema import (
    BackendConfig,
    Config,
    LocalConfig,
)
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.actions.turns import waiting_for_turn
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts import agreement, next_event
from kmsplugin.tool.checks.verdicts.objects import describe
from kmsplugin.tool.client import DaemonClient, ask_to_refresh
from kmsplugin.tool.keys.admin import KeyAdmin
from kmsplugin.tool.keys.opening import (
    backend_at,
)
from kmsplugin.tool.kube.lock import Turn
from kmsplugin.tool.kube.records import read_records

# A user who may not read the apiserver's manifest can still see that these exist.
_CONTROL_PLANE_FILES = ("/etc/kubernetes/admin.conf", "/etc/rancher/k3s/k3s.yaml", "/etc/rancher/rke2/rke2.yaml")
_USE_THE_CLUSTERS_KEY = (
    "bring the cluster's keyring here with `kmsplugin key import BACKUP`, from a backup or from another node's "
    "`kmsplugin key export`, or restore the key in its backend. If it is lost for good, pass --force, and move the "
    "data to the new key with `kmsplugin migrate`, as docs/migration.md#a-lost-kek shows"
)


def changing_keys(survey: Survey, doing: str) -> contextlib.AbstractContextManager[None]:
    """Takes the lock of this machine's cluster. Whether to go on if that cannot be seen is for the guards to say."""
    if _any_sign_of_cluster(survey):
        return waiting_for_turn(survey, Turn(doing, optional=True))
    return contextlib.nullcontext()


def refuse_during_rotation(survey: Survey) -> None:
    """For `key rotate`, whose key would get the version that `rotate-keys` gives to another key on another node."""
    if not _any_sign_of_cluster(survey):
        return
    try:
        under_way = read_records(survey.kube).rotation
    except KmsError:
        return  # A staged key encrypts nothing, and `key activate` refuses while the cluster cannot be seen.
    if under_way:
        raise KmsError(
            "nothing was changed: a rotation on several nodes is under way, and it makes the next key",
            "finish it with `kmsplugin rotate-keys` on each node, or end it with `kmsplugin rotate-keys --give-up`",
        )


def refuse_if_others_lack(config: Config, survey: Survey, admin: KeyAdmin, kek: Kek | None) -> None:
    """For `key rotate` and `key activate`. `kek` is None for a key that is yet to be made."""
    facts = _look(survey, config)
    rules, own = facts.here.rules, {each.id for each in admin.list_keys().keys}
    in_use = rules is None or any(provider.ours for provider in rules.all_providers)
    # A keyring that the daemon does not encrypt with yet, as in a move to it, can hurt no other node.
    active = keyid.parse(facts.here.keys.writes)
    if not in_use or (active and active.kek not in own):
        return
    if facts.nodes > 1 and kek is None:
        raise KmsError(
            f"nothing was changed: each of the {facts.nodes} control-plane nodes has its own copy of the keyring",
            "run `kmsplugin rotate-keys` on each of them, or stage the key as docs/by-hand.md#rotate-a-local-keyring "
            "shows. With --force, the other nodes fail until they have the key",
        )
    if problem := facts.api_problem or facts.down_problem:
        if sign := _any_sign_of_cluster(survey):
            raise cannot_see(sign, problem)
    elif kek and (problems := [*agreement.lacking(facts, kek.id), *next_event.of_down_nodes(facts)]):
        raise KmsError(
            "\n".join(["nothing was changed, and --force would activate the key anyway:", *map(str, problems)])
        )


def refuse_if_cluster_has_a_key(config: Config, survey: Survey, backend: BackendConfig) -> None:
    """For `key init`, whose key would open nothing that the cluster has stored."""
    report = ask_to_refresh(config.address)
    if isinstance(report, Report) and _is_a_further_key(backend, report):
        return
    sign = sign_of_cluster(survey)
    if not (sign or _kubeconfig_in_environment(survey.where)):
        return
    facts = _look(survey, config)
    for group in survey.count(facts).groups:
        if group.protection.ours:
            stored = f"this cluster stores {describe(group)} under {group.protection.key_id}"
            raise KmsError(f"{stored}, which a new key would not open", _USE_THE_CLUSTERS_KEY)
    for record in facts.records:
        if record.keys.writes:
            raise KmsError(
                f"this cluster has a key already: {record.host} uses {record.keys.writes}", _USE_THE_CLUSTERS_KEY
            )
    if sign and survey.etcd_problem:
        raise cannot_see(sign, survey.etcd_problem.cause)


def sign_of_cluster(survey: Survey) -> str:
    """What shows that this machine belongs to a cluster. Empty if nothing does."""
    where = survey.where
    if survey.node:
        return f"this machine has an apiserver, by {survey.node.settings.source}"
    if where.kube.kubeconfig or where.servers or where.etcd.endpoints:
        return "a flag or a variable names a cluster"
    return next((f"this machine has {path}" for path in _CONTROL_PLANE_FILES if os.path.lexists(path)), "")


def cannot_see(sign: str, problem: str) -> KmsError:
    return KmsError(
        f"nothing was changed, because {sign}, and this command cannot see that cluster: {problem}",
        "fix that, or pass --force to go ahead without the check",
    )


def _any_sign_of_cluster(survey: Survey) -> str:
    """As `sign_of_cluster`, but the user's own kubeconfig counts too."""
    return sign_of_cluster(survey) or _kubeconfig_in_environment(survey.where)


def _kubeconfig_in_environment(where: ClusterFlags) -> str:
    return next((f"this user has the kubeconfig {path}" for path in where.kube.files if os.path.exists(path)), "")  # noqa: PTH110


def _is_a_further_key(backend: BackendConfig, report: Report) -> bool:
    """Whether the running daemon has its key elsewhere, as it does before `migrate`."""
    writer = report.backends[0]
    if isinstance(backend, LocalConfig):
        return not writer.keyring or os.path.realpath(writer.keyring) != os.path.realpath(backend.keyring)
    return writer.state == "ok" or writer.name != backend_name(backend)


def _look(survey: Survey, config: Config) -> Facts:
    where = survey.where
    if where.etcd.endpoints:
        survey.require_etcd()
    setup = NodeSetup.gather(where.encryption_config, survey.node, config.address, DaemonClient(config.address))
    return survey.look(setup, wait_for_leases=False)


def refuse_to_displace(config: Config, number: int, incoming: Collection[str] = ()) -> None:
    """Raises if new keys in this backend would take the place of those that only the running daemon still has."""
    backend, report = backend_at(config, number), ask_to_refresh(config.address)
    if not isinstance(backend, LocalConfig) or not isinstance(report, Report) or os.path.lexists(backend.keyring):
        return
    for each in report.backends:
        here = each.keyring and os.path.realpath(each.keyring) == os.path.realpath(backend.keyring)
        if here and each.state != "ok" and (lost := [key.id for key in each.keys if key.id not in incoming]):
            raise KmsError(
                f"{backend.keyring} is gone, and the running daemon still serves DEKs of {', '.join(lost)} from "
                "memory. A keyring without that key would hide that it is lost",
                rescue_advice(backend.keyring),
            )


def rescue_advice(keyring: Path) -> str:
    return (
        "do not restart the daemon or the apiserver. Restore the keyring with `kmsplugin key import`, "
        "from a backup or from another node's `kmsplugin key export`. "
        "If there is no copy, `kmsplugin migrate` can move the data as docs/migration.md#a-deleted-keyring shows"
    )
