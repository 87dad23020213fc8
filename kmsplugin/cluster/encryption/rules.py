"""What an EncryptionConfiguration means: for each resource, the provider that writes and those that read."""

from collections.abc import Mapping
from dataclasses import dataclass

from kmsplugin.store import layout
from kmsplugin.store.resources import EVERYTHING, Resource
from kmsplugin.store.values import IDENTITY, Provider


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
