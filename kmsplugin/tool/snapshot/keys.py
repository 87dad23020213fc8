"""The keys that a snapshot is opened with."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kmsplugin.daemon.errors import BadCiphertext, KmsError, Unavailable, UnknownKey
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.tool.checks.facts import ThisNode
from kmsplugin.tool.encryption import document
from kmsplugin.tool.encryption.rules import EncryptionFile
from kmsplugin.tool.encryption.validation import ApiserverOptions
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.etcd.values import Provider

Unwrap = Callable[[WrappedDek], bytes]


class BackupKeys:
    """Tries each source of KEKs in turn, and an EncryptionConfiguration's own keys."""

    def __init__(self, sources: Sequence[Unwrap], encryption_config: Path | None) -> None:
        self._sources = sources
        self._file = None
        if encryption_config is not None:
            # The file may be an old one, of an apiserver that had other flags.
            data, lenient = document.read_bytes(encryption_config), ApiserverOptions(kms_v1=True)
            self._file = EncryptionFile.parse(data, encryption_config, lenient, lambda endpoint: True)
        self.opener = Opener(self._unwrap, self._file.keys if self._file else None)

    @property
    def node(self) -> ThisNode:
        """A node whose apiserver has the EncryptionConfiguration, if one was given."""
        return ThisNode(str(self._file.path), self._file.rules) if self._file else ThisNode()

    def readers_of(self, resource: Resource) -> Sequence[Provider]:
        return self._file.rules.readers(resource) if self._file else ()

    def providers_of(self, resource: Resource) -> list[Provider]:
        """All of the file's, whatever rule they are in: a resource may have changed rules since the backup."""
        return self._file.rules.all_providers if self._file else []

    def _unwrap(self, provider: Provider | None, wrapped: WrappedDek) -> bytes:
        errors: list[KmsError] = []
        for source in self._sources:
            try:
                return source(wrapped)
            except (UnknownKey, Unavailable, BadCiphertext) as error:
                errors.append(error)
        kind = next(
            (kind for kind in (BadCiphertext, Unavailable) if any(isinstance(e, kind) for e in errors)), UnknownKey
        )
        raise kind("; ".join(dict.fromkeys(map(str, errors))))
