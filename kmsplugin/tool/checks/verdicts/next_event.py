"""Would what holds now still hold after the daemon restarts, the cluster is upgraded, or a node comes back?"""

import shlex
from collections.abc import Iterator

from kmsplugin.daemon.core.report import RestartReport
from kmsplugin.tool.checks.facts import DaemonKeys, Facts
from kmsplugin.tool.checks.verdicts.objects import describe
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding

DO_NOT_RESTART = "do not restart the daemon until this is fixed"


def problems(facts: Facts) -> list[Finding]:
    return [*of_restart(facts), *facts.upgrade, *of_down_nodes(facts)]


def of_restart(facts: Facts) -> Iterator[Finding]:
    restart, here = facts.restart, facts.here
    in_use = here.rules is None or any(provider.ours for provider in here.rules.all_providers)
    if restart is None or here.keys.problem or not in_use:
        return
    if restart.config_problem:
        yield Finding("failed", "opens", f"the daemon would not start again: {restart.config_problem}", DO_NOT_RESTART)
    elif restart.changed_settings:
        yield _unloaded(facts, restart)
    else:
        for backend in (each for each in restart.backends if each.state != "ok"):
            # A backend that only decrypts matters only if something is stored under it.
            certain = backend.state == "failed" and (backend.writes or _lost(facts, restart))
            message = (
                f"after a restart, the daemon {'could' if certain else 'might'} not use {backend.name}: {backend.cause}"
            )
            repair = "fix that cause" if backend.name == "local" else "put a working credential in the backend's file"
            untried = "run `kmsplugin check`" if backend.name.startswith("vault:") else "reload the daemon"
            fix = repair if backend.state == "failed" else untried
            yield Finding(
                "failed" if certain else "unproven",
                "opens",
                message,
                f"{fix}, and {DO_NOT_RESTART}",
                code=backend.code,
                about=(backend.name,),
            )


def of_down_nodes(facts: Facts) -> Iterator[Finding]:
    if facts.down_problem:
        yield Finding(
            "unproven",
            "seen",
            f"cannot tell whether a control-plane node is down: {facts.down_problem}",
            "give a --kubeconfig with the rights in deploy/rbac-check.yaml",
        )
    for name in facts.down:
        message = f"the apiserver of {name} is down, and may come back with other keys or another file"
        node, lease = shlex.quote(name), shlex.quote(f"kubernetes.io/hostname={name}")
        commands = f"`kubectl delete node {node} --ignore-not-found && kubectl -n kube-system delete lease -l {lease}`"
        yield Finding("unproven", "seen", message, f"bring it back. If it is gone for good, run {commands}")


def _unloaded(facts: Facts, restart: RestartReport) -> Finding:
    file, changed = restart.config_file or "its config", ", ".join(restart.changed_settings)
    message = f"the daemon is not running {file} as it is now ({changed} changed)"
    if all(each.state != "degraded" for each in restart.backends) and (lost := _lost(facts, restart)):
        message += f", and with that file it could not decrypt {describe(lost[0])}"
        return Finding(
            "failed", "opens", message, f"do not reload or restart the daemon. Put the earlier config back in {file}"
        )
    if {"socket", "socket_group"} & set(restart.changed_settings):
        return Finding(
            "failed",
            "opens",
            message,
            f"put the earlier socket back in {file}, unless the apiserver will find the new one",
        )
    command = shlex.join(["kmsplugin", "check", "--next-config", file])
    return Finding(
        "failed",
        "opens",
        message,
        f"reload the daemon if `{command}` passes, and otherwise put the earlier config back",
    )


def _lost(facts: Facts, restart: RestartReport) -> list[ObjectGroup]:
    later = DaemonKeys.after(restart)
    return [
        each
        for each in facts.groups
        if facts.here.keys.opens(each.protection.key_id) and not later.opens(each.protection.key_id)
    ]
