"""Wraps with a transit key."""

import base64
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from hvac.api.secrets_engines import Transit

from kmsplugin.backends.vault.connection import Connection, Reply
from kmsplugin.backends.vault.login import Login
from kmsplugin.config.schema import VaultConfig
from kmsplugin.core import aead, keyid
from kmsplugin.core.backend import Kek, Listing
from kmsplugin.core.envelope import WrappedDek
from kmsplugin.core.errors import BadCiphertext, NoWritingKey, Unavailable, UnknownKey

_AEAD_TYPES = ("aes256-gcm96", "aes128-gcm96", "chacha20-poly1305")
_DERIVE_INPUT = b"kmsplugin/v1/vault/derive"
# Vault answers 400 to all of these, and only the text tells them apart.
_NO_KEY = ("key not found", "too old", "too new", "disallowed by policy", "invalid key version")
_BAD_DATA = ("authentication failed", "invalid ciphertext", "decryption error", "decode", "ciphertext length")


class VaultBackend:
    shared = True

    def __init__(self, config: VaultConfig) -> None:
        self.name = keyid.backend_name("vault", config.key)
        self.timeout = float(config.timeout)
        self._config = config
        self._key = config.key
        self._mount = config.mount.strip("/")
        self._connection = Connection(config)
        self._login = Login(self._connection, config.auth)
        self._checks_aad = False

    def list_keys(self) -> Listing:
        data = self._read_key()
        keys = self._keks(data) if data else ()
        writer: Kek | NoWritingKey
        if data is None:
            writer = NoWritingKey(
                f"no such key: {self._path('keys')}; restore it, or on a new cluster run `kmsplugin key init`"
            )
        elif data["type"] not in _AEAD_TYPES or data.get("derived"):
            kind = "derived or convergent" if data.get("derived") else f"of type {data['type']}"
            writer = NoWritingKey(f"{self._path('keys')} is {kind}; use a plain aes256-gcm96 key")
        else:
            writer = next(kek for kek in keys if kek.version == data["latest_version"])
        return Listing(keys, writer, self._login.expires, self._login.due_in)

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> bytes:
        # Encrypting to a missing key makes one if the token may, and a pinned version does not notice new
        # material under its number. So look first.
        listing = self.list_keys()
        listing.require_active()
        if kek.id not in {listed.id for listed in listing.keys}:
            raise UnknownKey(f"Vault no longer has {kek.id}")
        reply = self._transit(
            "encrypt_data", plaintext=_encode(plaintext), associated_data=_encode(aad), key_version=kek.version
        )
        wrapped = _versioned(self._data(reply, "encrypt")["ciphertext"], kek)
        if not self._checks_aad:
            self._require_aad_check(kek, wrapped, aad)
        return wrapped

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> bytes:
        if len(wrapped) <= aead.NONCE_SIZE + aead.TAG_SIZE:
            raise BadCiphertext(aead.NOT_AUTHENTIC)
        # The version comes from the key id, which is authenticated, and not from Vault's loose prefix.
        return self._decrypt(f"vault:v{kek.version}:{_encode(wrapped)}", _encode(aad))

    def derive(self, kek: Kek) -> bytes:
        reply = self._transit(
            "generate_hmac", hash_input=_encode(_DERIVE_INPUT), key_version=kek.version, algorithm="sha2-256"
        )
        return _versioned(self._data(reply, "hmac")["hmac"], kek)

    def adopt(self, wrapped: WrappedDek, keys: Collection[Kek]) -> Kek | None:
        version = wrapped.plain_transit_version()
        if version is not None and not self._config.read_plain_transit:
            raise UnknownKey("it looks like vault-kubernetes-kms wrote it; set read_plain_transit = true")
        return next((kek for kek in keys if kek.version == version), None)

    def open_adopted(self, kek: Kek, wrapped: WrappedDek) -> bytes:
        return self._decrypt(wrapped.ciphertext.decode("ascii"), None)

    def close(self) -> None:
        self._connection.close()

    def _decrypt(self, ciphertext: str, aad: str | None) -> bytes:
        reply = self._transit("decrypt_data", ciphertext=ciphertext, associated_data=aad)
        if reply.status == 400 and any(text in reply.errors for text in _NO_KEY):
            raise UnknownKey(f"Vault no longer has this version of {self._key} ({reply.errors})")
        if reply.status == 400 and any(text in reply.errors for text in _BAD_DATA):
            raise BadCiphertext(aead.NOT_AUTHENTIC)
        return base64.b64decode(self._data(reply, "decrypt")["plaintext"])

    def _require_aad_check(self, kek: Kek, wrapped: bytes, aad: bytes) -> None:
        try:
            self.unwrap(kek, wrapped, aad + b"wrong")
        except BadCiphertext:
            self._checks_aad = True
        else:
            raise Unavailable("this Vault ignores associated data; kmsplugin needs Vault 1.13 or later")

    def _read_key(self) -> dict[str, Any] | None:
        reply = self._transit("read_key")
        if reply.status == 404 and not reply.errors:
            return None
        return self._data(reply, "keys", "read")

    def _keks(self, data: dict[str, Any]) -> tuple[Kek, ...]:
        keks = []
        for number, made in data["keys"].items():
            # Symmetric keys list a creation time; the others, a table that holds one.
            seconds = made if isinstance(made, int) else int(datetime.fromisoformat(made["creation_time"]).timestamp())
            version = int(number)
            fingerprint = keyid.fingerprint("vault", f"{self._key}\0{version}\0{seconds}".encode())
            keks.append(
                Kek(
                    keyid.kek_id(self.name, version, fingerprint),
                    version,
                    datetime.fromtimestamp(seconds, UTC),
                    derivable=version >= data.get("min_encryption_version", 0),
                )
            )
        return tuple(sorted(keks, key=lambda kek: kek.version))

    def _transit(self, method: str, *, repeatable: bool = True, **arguments: Any) -> Reply:
        return self._login.send(
            lambda adapter: getattr(Transit(adapter), method)(self._key, mount_point=self._mount, **arguments),
            repeatable=repeatable,
        )

    def _data(self, reply: Reply, endpoint: str, verb: str = "update", suffix: str = "") -> dict[str, Any]:
        if not reply.ok:
            raise reply.failure(f"{verb} {self._path(endpoint)}{suffix}")
        return reply.body.get("data") or {}

    def _path(self, endpoint: str) -> str:
        return f"{self._mount}/{endpoint}/{self._key}"


def _versioned(text: str, kek: Kek) -> bytes:
    prefix = f"vault:v{kek.version}:"
    if not text.startswith(prefix):
        raise Unavailable(f"Vault was asked for version {kek.version} and answered with another")
    return base64.b64decode(text.removeprefix(prefix))


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
