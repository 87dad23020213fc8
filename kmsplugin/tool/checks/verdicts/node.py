"""Do this node's own daemon, EncryptionConfiguration and mounts work? `doctor` and `check` both ask."""

import shlex
from collections.abc import Iterator

from kmsplugin.tool.checks.facts import DaemonKeys, ThisNode
from kmsplugin.tool.encryption.edit import DEFAULT_NAME
from kmsplugin.tool.etcd import values
from kmsplugin.tool.etcd.resources import SECRETS, Resource
from kmsplugin.tool.etcd.values import KMS_V2, Provider
from kmsplugin.tool.finding import Finding

_SEE_DOCTOR = "run `kmsplugin doctor`, which tests the backend and says how to fix it"


def problems(here: ThisNode) -> Iterator[Finding]:
    if here.rules is None and not here.refused:
        yield Finding("unproven", "seen", here.problem, "name the apiserver's file with --encryption-config")
    yield from of_file(here)
    if here.rules is None or any(provider.ours for provider in here.rules.all_providers):
        yield from of_writer(here.keys)
    yield from of_readers(here.keys)
    yield from of_mounts(here)
    for name, problem in here.plugin_problems.items():
        fix = "start that plugin, or correct the provider's endpoint"
        yield Finding("failed", "seen", f"the plugin of {name} in {here.file} does not work: {problem}", fix)


def of_file(here: ThisNode) -> Iterator[Finding]:
    if here.refused:
        yield Finding("failed", "seen", here.problem, "correct the file: an apiserver cannot start with it")


def of_mounts(here: ThisNode) -> Iterator[Finding]:
    yield from here.mount_problems
    yield from here.start_problems


def of_writer(keys: DaemonKeys) -> Iterator[Finding]:
    if keys.problem:
        yield Finding("failed", "seen", f"kmsplugin: {keys.problem}", _SEE_DOCTOR, code=keys.code)


def of_readers(keys: DaemonKeys) -> Iterator[Finding]:
    return (Finding("unproven", "seen", f"kmsplugin: {problem}", _SEE_DOCTOR) for problem in keys.failing_readers)


def not_encrypting(here: ThisNode, resource: Resource) -> Finding | None:
    """Says so if this node's file has another provider than kmsplugin encrypt the resource."""
    if here.rules is None or (writer := here.rules.writer(resource)).ours:
        return None
    message = f"{here.file or 'this node'} stores {resource} {described(writer)}"
    return Finding("failed", "encrypted", message, how_to_encrypt(here, resource))


def how_to_encrypt(here: ThisNode, resource: Resource) -> str:
    # A provider that has our usual name and another endpoint is ours, with a wrong endpoint.
    providers = here.rules.all_providers if here.rules else []
    misdirected = not any(each.ours for each in providers) and any(
        each.name == KMS_V2 + DEFAULT_NAME for each in providers
    )
    if here.has_apiserver and not misdirected:
        command = shlex.join(["kmsplugin", "enable", *(() if resource == SECRETS else ("--resource", str(resource)))])
        return f"run `{command}` on every control-plane node"
    words = ["kmsplugin", "encryption-config", "--from", here.file, "--resource", str(resource)]
    words += ["--name", DEFAULT_NAME] if misdirected else []
    return f"unless a rollout is under way, roll out the file that `{shlex.join(words)}` prints; see docs/encryption.md"


def described(provider: Provider) -> str:
    return "in plaintext" if provider == values.IDENTITY else f"with {provider.name}, not kmsplugin"
