"""Adds kmsplugin to a set of rules, so that whatever was readable stays readable.

The apiserver takes each KMS v2 provider in one rule only. So every resource that kmsplugin serves shares
one rule, which also reads with each provider that any of them had.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.encryption.document import (
    IDENTITY,
    ProviderEntry,
    Rule,
    kms_name,
    listens_at,
    providers_of,
)
from kmsplugin.tool.encryption.validation import ApiserverOptions, refusals, secret_of
from kmsplugin.tool.etcd.resources import Resource

T = TypeVar("T")
# "write": kmsplugin writes. "read": whatever writes today goes on writing. "off": plaintext is written.
Mode = Literal["write", "read", "off"]
DEFAULT_NAME = "kmsplugin"


@dataclass(frozen=True)
class Edit:
    rules: list[Rule]
    notes: list[str]


def add_plugin(
    rules: Sequence[Rule],
    chosen: Sequence[Resource],
    address: SocketAddress,
    apiserver_options: ApiserverOptions,
    *,
    name: str | None = None,
    mode: Mode = "write",
    identity: bool = True,
    old_providers: bool = True,
) -> Edit:
    """Without `identity` or `old_providers`, our rule stops reading with those. Other rules keep theirs."""
    if refusal := next(refusals(rules, apiserver_options), None):
        raise ConfigError(f"the apiserver would refuse the existing file: {refusal}")
    ours = _our_provider(rules, address, name)
    for resource in chosen:
        if refusal := next(refusals([Rule((resource,), (ours,))], apiserver_options), None):
            raise ConfigError(f"the apiserver would refuse that: {refusal}")
    rules = [
        Rule(rule.resources, tuple(ours if kms_name(p) == kms_name(ours) else p for p in rule.providers))
        for rule in rules
    ]
    taken = _taken(rules, [*chosen, *(r for rule in rules if ours in rule.providers for r in rule.resources)])
    listed = tuple(r for r in taken if not any(other != r and other.covers(r) for other in taken))
    readers = [p for p in distinct(p for r in taken for p in providers_of(rules, r)) if p != ours]
    _refuse_clashing_keys(readers)
    readers.sort(key=lambda provider: provider == IDENTITY)
    writer, pins = (IDENTITY if mode == "off" else ours), list[Rule]()
    if mode == "read":
        writer, pins = _keep_writers(rules, taken, listed)
    providers = distinct([writer, ours, *(p for p in readers if (identity if p == IDENTITY else old_providers))])
    kept = [
        Rule(left, rule.providers) for rule in rules if (left := tuple(r for r in rule.resources if r not in taken))
    ]
    notes = [
        f"{resource} is included too: it shares a KMS provider with a chosen resource, "
        "and the apiserver allows a KMS provider in only one rule"
        for resource in taken
        if not any(c.covers(resource) for c in chosen) and ours not in providers_of(rules, resource)
    ]
    notes += [f"{resource} keeps its own rule, without kmsplugin" for rule in kept for resource in rule.resources]
    for at in range(len(kept) + 1):
        result = [*kept[:at], *pins, Rule(listed, tuple(providers)), *kept[at:]]
        if not any(refusals(result, apiserver_options)):
            return Edit(result, notes)
    raise ConfigError(
        "there is no order of the rules in which a wildcard does not hide a later rule; "
        "name more resources with --resource"
    )


def _our_provider(rules: Sequence[Rule], address: SocketAddress, name: str | None) -> ProviderEntry:
    """The name is part of every stored value, so a provider that has our socket keeps its name."""
    existing = [provider for rule in rules for provider in rule.providers if "kms" in provider]
    at_our_socket = next((kms_name(provider) for provider in existing if listens_at(provider, address)), None)
    chosen = name or at_our_socket or DEFAULT_NAME
    if ":" in chosen or not chosen.strip() or (name and not name.isprintable()):
        raise ConfigError("--name must not be empty, or hold a colon or a control character")
    settings = {"apiVersion": "v2", "name": chosen, "endpoint": address.endpoint, "timeout": "3s"}
    for provider in existing:
        if kms_name(provider) != chosen:
            continue
        if provider["kms"].get("apiVersion") != "v2":
            raise ConfigError(f"{chosen} is a KMS v1 provider; give kmsplugin its own socket and --name")
        if name is None and not listens_at(provider, address):
            raise ConfigError(
                f"the provider {chosen} has another endpoint than {address.endpoint}; pass its --socket, "
                f"a new --name to add kmsplugin beside it, or --name {chosen} to point it here"
            )
        settings["timeout"] = provider["kms"].get("timeout", "3s")
    return {"kms": settings}


def _taken(rules: Sequence[Rule], chosen: list[Resource]) -> list[Resource]:
    """The names that move into our rule: those chosen, those that they cover, and what must come along."""
    named = [resource for rule in rules for resource in rule.resources]
    taken = distinct(chosen)
    while True:
        more = [r for r in named if any(t.covers(r) for t in taken) and not _exempt(rules, r)]
        shared = [p for resource in taken for p in providers_of(rules, resource) if "kms" in p]
        more += [r for rule in rules if any(p in shared for p in rule.providers) for r in rule.resources]
        if set(more) <= set(taken):
            return taken
        taken = distinct([*taken, *more])


def _exempt(rules: Sequence[Rule], resource: Resource) -> bool:
    """Whether a rule is there to keep this resource out of a wildcard's encryption."""
    wider = (other for rule in rules for other in rule.resources if other != resource and other.covers(resource))
    return providers_of(rules, resource) == [IDENTITY] and any(
        providers_of(rules, other) != [IDENTITY] for other in wider
    )


def _keep_writers(
    rules: Sequence[Rule], taken: list[Resource], listed: tuple[Resource, ...]
) -> tuple[ProviderEntry, list[Rule]]:
    """Our rule has one writer. A resource with another keeps it through a rule of its own, placed before."""
    writers = {resource: providers_of(rules, resource)[0] for resource in taken}
    fixed = distinct(w for r, w in writers.items() if r.wild or r not in listed or "kms" in w)
    if len(fixed) > 1:
        raise ConfigError(
            "--read-only cannot keep different first providers inside one wildcard rule; name the resources one by "
            "one, or give the wildcard a provider of its own, as docs/encryption.md shows"
        )
    writer = fixed[0] if fixed else writers[listed[0]]
    others = distinct(w for w in writers.values() if w != writer)
    return writer, [Rule(tuple(r for r in listed if writers[r] == other), (other,)) for other in others]


def _refuse_clashing_keys(providers: list[ProviderEntry]) -> None:
    """AES-CBC under the wrong key can give garbage rather than an error, so one name must mean one key."""
    secrets: dict[str, object] = {}
    for key in (key for provider in providers for key in provider.get("aescbc", {}).get("keys", ())):
        if secrets.setdefault(key["name"], secret_of(key)) != secret_of(key):
            raise ConfigError(
                f"two different aescbc keys are named {key['name']}, so they cannot share a rule; "
                "move one resource at a time, dropping its old provider before the next"
            )


def distinct(items: Iterable[T]) -> list[T]:
    found: list[T] = []
    for item in items:
        if item not in found:
            found.append(item)
    return found
