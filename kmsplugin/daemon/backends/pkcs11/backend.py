"""Wraps with the keys on a token that share a label."""

from datetime import UTC, datetime

import msgspec

from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.backends.pkcs11.supervisor import Supervisor
from kmsplugin.daemon.backends.pkcs11.wire import TokenKey, TokenSettings, label_of
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.pkcs11uri import Pkcs11Uri
from kmsplugin.daemon.config.schema import Pkcs11Config
from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.errors import NoWritingKey, Unavailable
from kmsplugin.daemon.formats import keyid


class Pkcs11Backend:
    """The keys on one token that are labelled KEY, KEY-v2 and so on."""

    foreign_reader = None
    max_calls = 8
    shared = False  # Each node may have its own replica of the token.
    revocable = True

    def __init__(self, config: Pkcs11Config, pins: RejectedPins) -> None:
        self.name = keyid.backend_name("pkcs11", config.key)
        self.timeout = config.timeout + 2
        self._config = config
        uri = Pkcs11Uri.parse(config.uri) if config.uri else None
        token, first_id = (uri.token, uri.object_id) if uri else ({"token": config.token}, None)
        settings = TokenSettings(
            str(config.module), config.init_args, token, config.key, first_id, config.gcm_iv, config.fingerprint
        )
        self._token_name = settings.token_name
        self._worker = Supervisor(config, settings, pins)
        self._seen: set[tuple[int, str]] | None = None

    def list_keys(self) -> Listing:
        found = self._token_keys()
        keks = {kek.id: kek for kek in (self._kek(key) for key in found if not key.unusable)}
        warnings = [f"{key.label} {key.unusable}" for key in found if key.unusable]
        return Listing(tuple(keks.values()), self._writer(found), warnings=tuple(warnings))

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> bytes:
        return bytes(self._worker.call("wrap", *_handle(kek), plaintext, aad))

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> bytes:
        return bytes(self._worker.call("unwrap", *_handle(kek), wrapped, aad))

    def derive(self, kek: Kek) -> bytes:
        return bytes(self._worker.call("derive", *_handle(kek)))

    def close(self) -> None:
        self._worker.close()

    def _token_keys(self) -> list[TokenKey]:
        found = msgspec.convert(self._worker.call("list_keys"), list[TokenKey])
        if self._seen is not None and (not found or not self._seen <= _identities(found)):
            # A lost login or a missing token looks just like a deleted key.
            found = msgspec.convert(self._worker.call("list_keys", fresh=True), list[TokenKey])
        self._seen = _identities(found)
        return sorted(found, key=lambda key: (key.version, key.fingerprint))

    def _writer(self, found: list[TokenKey]) -> Kek | NoWritingKey | Unavailable:
        version = self._config.active_version or max((key.version for key in found), default=1)
        label = label_of(self._config.key, version)
        candidates = {key.fingerprint: key for key in found if key.version == version}
        if not candidates:
            fix = "check active_version" if found else "restore it, or on a new cluster run `kmsplugin key init`"
            return NoWritingKey(f"no such key: {label} on token {self._token_name}; {fix}", code=Code.NO_SUCH_KEY)
        if len(candidates) > 1:
            # All of them read. Picking one to write could pick the one that the operator is about to delete.
            return Unavailable(f"{len(candidates)} keys are labelled {label}; run `kmsplugin key rotate`")
        (key,) = candidates.values()
        return Unavailable(f"{label} {key.unusable}") if key.unusable else self._kek(key)

    def _kek(self, key: TokenKey) -> Kek:
        created = None if key.created is None else datetime.fromtimestamp(key.created, UTC)
        kek_id = keyid.kek_id(self.name, key.version, key.fingerprint)
        aes = key.key_type == "aes"
        shows_material = not aes or self._config.fingerprint == "ecb"
        algorithm = "AES-GCM" if aes else "RSA-OAEP"
        return Kek(kek_id, key.version, created, derivable=aes, id_shows_material=shows_material, algorithm=algorithm)


def _handle(kek: Kek) -> tuple[int, str]:
    return kek.version, kek.id.rpartition(":")[2]


def _identities(keys: list[TokenKey]) -> set[tuple[int, str]]:
    return {(key.version, key.fingerprint) for key in keys}
