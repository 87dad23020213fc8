"""Wraps with a transit key."""

import base64
import shlex
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from kmsplugin.daemon.backends.logins import Logins
from kmsplugin.daemon.backends.vault.connection import Call, Connection
from kmsplugin.daemon.backends.vault.login import Login
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import AgentAuth, VaultConfig
from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.errors import BadCiphertext, Busy, Denied, NoWritingKey, Unavailable, UnknownKey, printable
from kmsplugin.daemon.formats import aead, keyid
from kmsplugin.daemon.formats.envelope import WrappedDek

T = TypeVar("T")

_AEAD_TYPES = ("aes256-gcm96", "aes128-gcm96", "chacha20-poly1305")
_DERIVE_INPUT = b"kmsplugin/v1/vault/derive"
# Vault answers 400 to all of these, and only the text tells them apart.
_NO_KEY = ("key not found", "too old", "too new", "disallowed by policy", "invalid key version", "soft-deleted")
_NO_KEY_TO_ENCRYPT = (*_NO_KEY, "requested version for encryption", "unknown key type")
_BAD_DATA = ("authentication failed", "invalid ciphertext", "decryption error", "decode", "ciphertext length")
_STANDBY_LAG = 10.0
_RIGHTS_TRUSTED = 300.0


class _PairVersion(Struct):
    creation_time: datetime


class TransitKey(Struct):
    type: str
    latest_version: int
    # Symmetric keys list a creation time; key pairs, a table that holds one; and hmac keys, nothing.
    keys: dict[
        Annotated[str, Meta(pattern="^[1-9][0-9]{0,8}$")], Annotated[int, Meta(ge=0, lt=2**36)] | _PairVersion
    ] = {}
    derived: bool = False
    soft_deleted: bool = False  # OpenBao's.
    min_decryption_version: int = 1
    min_encryption_version: int = 0
    min_available_version: int = 0
    auto_rotate_period: int = 0  # Seconds.
    exportable: bool = False
    allow_plaintext_backup: bool = False
    deletion_allowed: bool = False
    imported_key: bool = False
    imported_key_allow_rotation: bool = False


class Description(Struct):
    """What the daemon tells a command that would otherwise have to log in."""

    key: TransitKey | None
    rights: dict[str, set[str]] | None  # The token's, by path. None if it may not list them.
    secret_id_is_hidden: bool


class _Encrypted(Struct):
    ciphertext: str


class _Decrypted(Struct):
    plaintext: bytes


class _Batch(Struct):
    class Result(Struct):
        plaintext: bytes = b""

    batch_results: list[Result] = []


class _Digest(Struct):
    hmac: str


class VaultBackend:
    """One key of Vault's transit engine, whose versions are the KEKs."""

    shared = True
    revocable = True

    def __init__(self, config: VaultConfig, logins: Logins | None = None, borrowed: Login | None = None) -> None:
        """With a `borrowed` login, it uses the token of a backend that runs, and does not log in."""
        self.name = keyid.backend_name("vault", config.key)
        self.timeout = float(config.timeout)
        self.max_calls = config.max_calls
        self.foreign_reader = self
        self._config = config
        self._key = config.key
        self._mount = config.mount.strip("/")
        self._connection = Connection(config)
        self._owns_login = borrowed is None
        self.login = borrowed
        if borrowed is None and not isinstance(config.auth, AgentAuth):
            self.login = Login(self._connection, config.auth, logins or Logins())
        self._which = {"name": self._key, "mount_point": self._mount}
        self._checks_aad = False
        self._retired = range(0)
        self._listed: frozenset[str] = frozenset()
        # Whether the token may make a key, and when and of which token that was learnt. None until a wrap needs it.
        self._rights: tuple[bool, float, object] | None = None

    def list_keys(self) -> Listing:
        key = self._read_key()
        keks = self._keks(key) if key else ()
        writer: Kek | NoWritingKey | Unavailable
        if key is None:
            fix = "restore it, or on a new cluster run `kmsplugin key init`"
            writer = NoWritingKey(f"no such key: {self._path('keys')}; {fix}", code=Code.NO_SUCH_KEY)
        elif key.type not in _AEAD_TYPES or key.derived:
            kind = "derived or convergent" if key.derived else f"of type {printable(key.type[:40])}"
            writer = NoWritingKey(f"{self._path('keys')} is {kind}; use a plain aes256-gcm96 key")
        else:
            unlisted = Unavailable(f"Vault does not list the latest version of {self._path('keys')}")
            writer = next((kek for kek in keks if kek.version == key.latest_version), unlisted)
        self._listed = frozenset(kek.id for kek in keks if isinstance(writer, Kek))
        self._retired = range(max(1, key.min_available_version), key.min_decryption_version) if key else range(0)
        if self._rights is not None:
            self._may_make_keys()  # Kept fresh here, so that no Encrypt pays for it.
        listing = Listing(keks, writer, may_lag=_STANDBY_LAG, retired=self._retired)
        if (login := self.login) is None:
            return listing
        return replace(
            listing,
            credential_warning=login.secret_id.warning() if login.secret_id else "",
            credential_expires=login.expires,
            refresh_within=login.due_in,
        )

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> bytes:
        # Encrypting to a missing key makes one if the token may. So look first, unless Vault says that it may not.
        if self._may_make_keys() or kek.id not in self._listed:
            listing = self.list_keys()
            # A version past the newest may be one that a standby has yet to see. The leader will say.
            if kek.id not in self._listed and kek.version <= listing.require_active().version:
                raise UnknownKey(f"Vault no longer has {kek.id}")
        # `type` is read only to make a key, which this value makes fail, even if the policy has just been widened.
        fields = {
            "plaintext": _encode(plaintext),
            "associated_data": _encode(aad),
            "key_version": kek.version,
            "type": "none",
        }
        reply = self._send(lambda client: client.secrets.transit.encrypt_data(**fields, **self._which))
        if reply.status == 403:
            self.list_keys().require_active()  # With no right to make one, a missing key is a denial too.
        if reply.status == 400 and any(text in reply.errors for text in _NO_KEY_TO_ENCRYPT):
            raise UnknownKey(f"Vault no longer has {kek.id}")
        wrapped = _versioned(self._data(reply, "encrypt", _Encrypted).ciphertext, kek)
        if not self._checks_aad:
            self._require_aad_check(kek, wrapped, aad)
        return wrapped

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> bytes:
        if len(wrapped) <= aead.NONCE_SIZE + aead.TAG_SIZE:
            raise BadCiphertext(aead.NOT_AUTHENTIC)
        return self._decrypt(**_to_decrypt(kek, wrapped, aad))

    def unwrap_many(self, items: Sequence[tuple[Kek, bytes, bytes]]) -> list[bytes] | None:
        # A policy may forbid batches, so a 403 is no reason to log in again.
        batch = [_to_decrypt(*item) for item in items]
        reply = self._send(
            lambda client: client.secrets.transit.decrypt_data(batch_input=batch, **self._which), optional=True
        )
        if reply.transient:
            raise reply.failure(f"update {self._path('decrypt')}")
        results = [each.plaintext for each in reply.part("data", _Batch).batch_results] if reply.ok else []
        return results if len(results) == len(items) and all(results) else None

    def derive(self, kek: Kek) -> bytes:
        fields = {"hash_input": _encode(_DERIVE_INPUT), "key_version": kek.version, "algorithm": "sha2-256"}
        reply = self._send(lambda client: client.secrets.transit.generate_hmac(**fields, **self._which))
        return _versioned(self._data(reply, "hmac", _Digest).hmac, kek)

    def claim(self, wrapped: WrappedDek, keys: Collection[Kek]) -> Kek | None:
        version, parsed = wrapped.plain_transit_version(), keyid.parse(wrapped.key_id)
        if (named := parsed.version if parsed and parsed.backend == self.name else version or 0) in self._retired:
            fix = f"run `{self.how_to_bring_back(named)}`"
            raise UnknownKey(f"version {named} is retired", fix, code=Code.KEY_RETIRED)
        if version is not None and not self._config.read_plain_transit:
            raise UnknownKey("it looks like vault-kubernetes-kms wrote it; set read_plain_transit = true")
        return next((kek for kek in keys if kek.version == version), None)

    def how_to_bring_back(self, version: int) -> str:
        namespace = [f"-namespace={self._config.namespace}"] if self._config.namespace else []
        return shlex.join(
            ["vault", "write", *namespace, f"{self._path('keys')}/config", f"min_decryption_version={version}"]
        )

    def open_foreign(self, kek: Kek, wrapped: WrappedDek) -> bytes:
        return self._decrypt(wrapped.ciphertext.decode("ascii"))

    def describe(self) -> bytes:
        return msgspec.json.encode(self._description())

    def close(self) -> None:
        if self.login and self._owns_login:
            self.login.close()

    def _description(self) -> Description:
        key_path = self._path("keys")
        paths = [key_path, f"{key_path}/config", f"{key_path}/trim", self._path("encrypt"), self._path("hmac")]
        secret_id = self.login.secret_id if self.login else None
        return Description(self._read_key(), self._rights_to(paths), bool(secret_id and secret_id.is_hidden()))

    def _send(self, call: Call, *, optional: bool = False, repeatable: bool = True) -> Reply:
        """A 403 is an ordinary answer if the right to the call is `optional`."""
        if self.login:
            return self.login.send(self._connection, call, optional=optional, repeatable=repeatable)
        reply = self._connection.send(call, "", repeatable=repeatable)
        if reply.token_is_dead:
            raise Busy("the token of Vault Agent or Proxy is expired or revoked; if it gets no new one, restart it")
        if reply.status == 403 and not optional:
            raise Denied(
                f"denied: no right to use the key {self._key}; check that Vault Agent or Proxy has logged in, "
                "has use_auto_auth_token set, and has our policy"
            )
        return reply

    def _decrypt(self, ciphertext: str, **fields: str) -> bytes:
        reply = self._send(
            lambda client: client.secrets.transit.decrypt_data(ciphertext=ciphertext, **fields, **self._which)
        )
        if reply.status == 400 and any(text in reply.errors for text in _NO_KEY):
            raise UnknownKey(f"Vault no longer has this version of {self._key} ({reply.errors})")
        if reply.status == 400 and any(text in reply.errors for text in _BAD_DATA):
            raise BadCiphertext(aead.NOT_AUTHENTIC)
        return self._data(reply, "decrypt", _Decrypted).plaintext

    def _require_aad_check(self, kek: Kek, wrapped: bytes, aad: bytes) -> None:
        try:
            self.unwrap(kek, wrapped, aad + b"wrong")
        except BadCiphertext:
            self._checks_aad = True
        else:
            raise Unavailable("this Vault ignores associated data; kmsplugin needs Vault 1.13 or later")

    def _may_make_keys(self) -> bool:
        """True when in doubt."""
        known, now, path = self._rights, time.monotonic(), self._path("encrypt")
        token = self.login.token if self.login else None
        if known is None or now - known[1] > _RIGHTS_TRUSTED or known[2] is not token:
            rights = self._rights_to([path])
            known = self._rights = not rights or bool(rights[path] & {"create", "root"}), now, token
        return known[0]

    def _rights_to(self, paths: list[str]) -> dict[str, set[str]] | None:
        reply = self._send(lambda client: client.sys.get_capabilities(paths), optional=True)
        rights = reply.part("data", dict[str, set[str]]) if reply.ok else {}
        return rights if rights.keys() >= set(paths) else None

    def _read_key(self) -> TransitKey | None:
        reply = self._send(lambda client: client.secrets.transit.read_key(**self._which))
        if reply.status == 404 and not reply.errors:
            return None
        key = self._data(reply, "keys", TransitKey, "read")
        return None if key.soft_deleted else key

    def _keks(self, key: TransitKey) -> tuple[Kek, ...]:
        keks = []
        for number, made in key.keys.items():
            version, seconds = int(number), made if isinstance(made, int) else int(made.creation_time.timestamp())
            fingerprint = keyid.fingerprint("vault", f"{self._key}\0{version}\0{seconds}".encode())
            kek_id, created = keyid.kek_id(self.name, version, fingerprint), datetime.fromtimestamp(seconds, UTC)
            derivable = version >= key.min_encryption_version
            keks.append(Kek(kek_id, version, created, derivable=derivable, algorithm=key.type))
        return tuple(sorted(keks, key=lambda kek: kek.version))

    def _data(self, reply: Reply, endpoint: str, shape: type[T], verb: str = "update") -> T:
        if not reply.ok:
            raise reply.failure(f"{verb} {self._path(endpoint)}")
        return reply.part("data", shape)

    def _path(self, endpoint: str) -> str:
        return f"{self._mount}/{endpoint}/{self._key}"


def _to_decrypt(kek: Kek, wrapped: bytes, aad: bytes) -> dict[str, str]:
    # The version comes from the key id, which is authenticated, and not from Vault's loose prefix.
    return {"ciphertext": f"vault:v{kek.version}:{_encode(wrapped)}", "associated_data": _encode(aad)}


def _versioned(text: str, kek: Kek) -> bytes:
    prefix = f"vault:v{kek.version}:"
    if not text.startswith(prefix):
        raise Unavailable(f"Vault was asked for version {kek.version} and answered with another")
    try:
        return base64.b64decode(text.removeprefix(prefix), validate=True)
    except ValueError:
        raise Unavailable("Vault's answer is not base64") from None


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
