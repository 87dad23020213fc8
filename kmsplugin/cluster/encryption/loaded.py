"""An EncryptionConfiguration as an apiserver on this node would load it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kmsplugin.cluster.encryption import document
from kmsplugin.cluster.encryption.document import ProviderEntry
from kmsplugin.cluster.encryption.rules import Rules
from kmsplugin.cluster.encryption.validation import Dialect, refusals, secret_of
from kmsplugin.core.errors import ConfigError
from kmsplugin.core.formats import keyid
from kmsplugin.store.values import IDENTITY, Provider


@dataclass(frozen=True)
class EncryptionFile:
    path: Path
    digest: str  # As the apiserver's metrics show it.
    rules: Rules
    keys: Mapping[str, bytes] = field(repr=False)  # Of aescbc, aesgcm and secretbox, by fingerprint.

    @classmethod
    def parse(cls, data: bytes, path: Path, dialect: Dialect, is_ours: Callable[[str], bool]) -> "EncryptionFile":
        """`is_ours` tells whether an endpoint is this node's daemon. Raises ConfigError if the apiserver would."""
        rules = document.parse(data, path)
        for refusal in refusals(rules, dialect):
            raise ConfigError(f"the apiserver would refuse {path}: {refusal}")
        keys: dict[str, bytes] = {}
        by_name: dict[str, tuple[Provider, ...]] = {}
        for rule in rules:
            providers = tuple(provider for entry in rule.providers for provider in _providers(entry, is_ours, keys))
            for name in map(str, rule.resources):
                by_name[name] = by_name.get(name, ()) + providers
        return cls(path, "sha256:" + hashlib.sha256(data).hexdigest(), Rules(by_name), keys)


def _providers(entry: ProviderEntry, is_ours: Callable[[str], bool], keys: dict[str, bytes]) -> Iterator[Provider]:
    ((kind, settings),) = entry.items()
    if kind == "identity":
        yield IDENTITY
    elif kind == "kms":
        version, endpoint = settings.get("apiVersion") or "v1", settings["endpoint"]
        ours = version == "v2" and is_ours(endpoint)
        yield Provider(f"kms:{version}:{settings.get('name')}", endpoint="" if ours else endpoint)
    else:
        for key in settings["keys"]:
            secret = secret_of(key)
            fingerprint = keyid.fingerprint("provider", secret)
            keys[fingerprint] = secret
            yield Provider(f"{kind}:v1:{key['name']}", fingerprint)
