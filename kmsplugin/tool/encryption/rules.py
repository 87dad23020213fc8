"""What an EncryptionConfiguration means: for each resource, the provider that encrypts and those that decrypt."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.encryption import document
from kmsplugin.tool.encryption.document import ProviderEntry
from kmsplugin.tool.encryption.validation import ApiserverOptions, refusals, secret_of
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.resources import EVERYTHING, Resource
from kmsplugin.tool.etcd.values import IDENTITY, Provider


@dataclass(frozen=True)
class Rules:
    """It holds no key, so it can be compared between nodes and shown. With no entries, all is plaintext."""

    by_name: Mapping[str, tuple[Provider, ...]]

    @property
    def resources(self) -> list[Resource]:
        return [Resource.named(name) for name in self.by_name]

    @property
    def all_providers(self) -> list[Provider]:
        return list(dict.fromkeys(provider for providers in self.by_name.values() for provider in providers))

    def readers(self, resource: Resource) -> tuple[Provider, ...]:
        """The closest name wins."""
        exact = [name for name in self.resources if layout.may_be(name, layout.stored_as(resource))]
        for name in (*exact, Resource("*", resource.group), EVERYTHING):
            if found := self.by_name.get(str(name)):
                return found
        return (IDENTITY,)

    def writer(self, resource: Resource) -> Provider:
        return self.readers(resource)[0]

    def encrypts(self, resource: Resource) -> bool:
        """Whether the file has any provider but identity for it, even one that only reads."""
        return any(provider != IDENTITY for provider in self.readers(resource))


NO_ENCRYPTION = Rules({})
_REFUSALS_SHOWN = 20


@dataclass(frozen=True)
class EncryptionFile:
    path: Path
    digest: str  # As the apiserver's metrics show it.
    rules: Rules
    keys: Mapping[str, bytes] = field(repr=False)  # Of aescbc, aesgcm and secretbox, by fingerprint.

    @classmethod
    def parse(
        cls, data: bytes, path: Path, apiserver_options: ApiserverOptions, is_ours: Callable[[str], bool]
    ) -> "EncryptionFile":
        """`is_ours` tells whether an endpoint is this node's daemon. Raises ConfigError if the apiserver would."""
        rules = document.parse(data, path)
        if refused := list(itertools.islice(refusals(rules, apiserver_options), _REFUSALS_SHOWN)):
            raise ConfigError(f"the apiserver would refuse {path}: {'; '.join(refused)}")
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
