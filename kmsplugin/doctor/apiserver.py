"""What keeps this node's apiserver from encrypting through this daemon: its flag, its mounts and its file."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from kmsplugin.address import SocketAddress
from kmsplugin.cluster.encryption import document
from kmsplugin.cluster.encryption.document import IDENTITY, Rule, providers_of
from kmsplugin.cluster.encryption.edit import DEFAULT_NAME
from kmsplugin.cluster.encryption.validation import refusals
from kmsplugin.cluster.node.find import Node, dialect_of, means_daemon
from kmsplugin.cluster.node.mounts import mount_problems
from kmsplugin.cluster.node.settings import ENCRYPTION_FLAG
from kmsplugin.core.errors import ConfigError
from kmsplugin.core.keyadmin import Finding
from kmsplugin.store.resources import SECRETS, Resource

_FILE = "encryption config"
_REFUSALS_SHOWN = 20


def check_apiserver(node: Node | None, named: Path | None, address: SocketAddress) -> Iterator[Finding]:
    """`named` is the file that the user says is in use. One that was only found may be from before kmsplugin."""
    own = node.settings.file_of(ENCRYPTION_FLAG) if node else None
    if node is not None:
        yield from _check_flag(node, own, named)
    if (path := named or own) is None:
        return
    if named is None and os.path.lexists(path.parent) and not os.access(path.parent, os.X_OK):
        yield Finding("warning", _FILE, f"this user cannot read {path}", "run `kmsplugin doctor` as root")
        return
    try:
        rules = document.read(path)
    except ConfigError as error:
        yield Finding("failure", _FILE, str(error), "mend the file; the apiserver cannot start with it")
        return
    if refused := list(itertools.islice(refusals(rules, dialect_of(node)), _REFUSALS_SHOWN)):
        yield from (Finding("failure", _FILE, each, "mend it; the apiserver refuses this file") for each in refused)
        return
    endpoints = [entry["kms"]["endpoint"] for rule in rules for entry in rule.providers if "kms" in entry]
    ours = [endpoint for endpoint in endpoints if means_daemon(node, endpoint, address)]
    if node is not None and own is not None:
        problems = [Finding("failure", "apiserver", *problem) for problem in mount_problems(node, address, ours)]
        yield from problems or [Finding("ok", "apiserver", f"{node.settings.source} has the flag, and sees its files")]
    for finding in _check_rules(path, rules, address, ours.__contains__):
        yield finding if named or finding.level == "ok" else replace(finding, level="warning")


def _check_flag(node: Node, own: Path | None, named: Path | None) -> Iterator[Finding]:
    source = node.settings.source
    if own is None:
        message = f"{source} has no --{ENCRYPTION_FLAG}, so nothing is encrypted"
        mend = "run `kmsplugin enable`, which adds the flag and its mounts"
        yield Finding("failure" if named else "warning", "apiserver", message, mend)
    elif named is not None:
        with contextlib.suppress(OSError):
            if not own.samefile(named):
                message = f"{source} gives the apiserver {own}, not {named}"
                yield Finding(
                    "warning", "apiserver", message, f"once `kmsplugin check` allows it, move the file to {own}"
                )


def _check_rules(
    path: Path, rules: list[Rule], address: SocketAddress, is_ours: Callable[[str], bool]
) -> Iterator[Finding]:
    providers = [entry for rule in rules for entry in rule.providers if "kms" in entry]
    ours = [entry for entry in providers if is_ours(entry["kms"]["endpoint"])]
    # A provider that has our usual name and another endpoint is ours, with a wrong endpoint.
    misplaced = not ours and any(document.kms_name(entry) == DEFAULT_NAME for entry in providers)

    def mended(resource: Resource) -> str:
        words = ["kmsplugin", "encryption-config", "--from", str(path), "--resource", str(resource)]
        return f"`{shlex.join(words + ['--name', DEFAULT_NAME] * misplaced)}` prints a mended file"

    if not ours:
        found = ", ".join(entry["kms"]["endpoint"] for entry in providers)
        problem = f"wrong endpoint: the file has {found}, not" if found else "no kms provider has the endpoint"
        yield Finding("failure", _FILE, f"{problem} {address.endpoint}", mended(SECRETS))
    if any(entry["kms"].get("apiVersion") != "v2" for entry in ours):
        yield Finding("failure", _FILE, "the provider asks for KMS v1", "set its apiVersion to v2, and drop cachesize")
    for resource in dict.fromkeys([SECRETS, *(resource for rule in rules for resource in rule.resources)]):
        first, *others = providers_of(rules, resource)
        rollout = f"unless this is a step of a rollout, {mended(resource)}"
        if first in ours:
            yield Finding("ok", _FILE, f"kmsplugin writes {resource}")
        elif first != IDENTITY:
            yield Finding("warning", _FILE, f"{next(iter(first))} writes {resource}, not kmsplugin", rollout)
        elif others:
            yield Finding("failure", _FILE, f"identity is first, so {resource} is written in plaintext", rollout)
        elif resource == SECRETS:
            yield Finding("failure", _FILE, "secrets has only identity, so it is written in plaintext", mended(SECRETS))
        else:
            yield Finding("ok", _FILE, f"{resource} is left in plaintext on purpose")
