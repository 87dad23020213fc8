"""Every setting, with its type and default. docs/configuration.md explains them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.core.policy import Policy
from kmsplugin.daemon.formats.recovery import PublicKey

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"


class Duration(float):
    """Seconds, written as `500ms`, `10s`, `1h30m` or `7d`."""

    @classmethod
    def parse(cls, text: str) -> "Duration":
        if not re.fullmatch(f"(?:{_PART})+", text):
            raise ValueError('expected a duration with a unit (ms, s, m, h or d), such as "10s" or "1h30m"')
        return cls(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text)))


@dataclass(frozen=True)
class ListenAddress:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "ListenAddress":
        found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([A-Za-z0-9.-]+)):([0-9]{1,5})", text)
        if found is None or not 0 < int(found[3]) < 65536:
            raise ValueError('expected a host and a port, such as "127.0.0.1:9464" or "[::1]:9464"')
        return cls(found[1] or found[2], int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


Name = Annotated[str, Meta(min_length=1, max_length=255)]
UNSET_PATH = Path()


class Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class VaultAuth(Table, frozen=True, kw_only=True):
    namespace: str | None = None  # Where to log in, if that is not where the transit key is.


class TokenAuth(VaultAuth, frozen=True, tag_field="method", tag="token"):
    token_file: Path


class AppRoleAuth(VaultAuth, frozen=True, tag_field="method", tag="approle"):
    secret_id_file: Path | None = None  # A role with bind_secret_id=false takes none.
    role_id: Name | None = None
    role_id_file: Path | None = None
    mount: Name = "approle"


class CertAuth(VaultAuth, frozen=True, tag_field="method", tag="cert"):
    cert_file: Path
    key_file: Path
    role: Name | None = None
    mount: Name = "cert"


class JwtAuth(VaultAuth, frozen=True, tag_field="method", tag="jwt"):
    role: Name
    jwt_file: Path
    mount: Name = "jwt"


class UserpassAuth(VaultAuth, frozen=True, tag_field="method", tag="userpass"):
    username: Name
    password_file: Path
    mount: Name = "userpass"


class AgentAuth(Table, frozen=True, tag_field="method", tag="agent"):
    """No token is sent: Vault Agent or Proxy adds its own."""


LoginAuth = AppRoleAuth | CertAuth | JwtAuth | UserpassAuth
Auth = AgentAuth | TokenAuth | LoginAuth


class LocalConfig(Table, frozen=True, tag_field="type", tag="local"):
    keyring: Path = Path("/var/lib/kmsplugin/keyring.json")
    tpm: Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{1,255}\Z")] | None = None


class VaultConfig(Table, frozen=True, tag_field="type", tag="vault"):
    key: Annotated[str, Meta(pattern=r"^\w([\w.-]{0,198}\w)?\Z")]
    auth: Auth
    operator_auth: Auth | None = None  # For commands that change the key. The daemon never uses it.
    address: str | Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    mount: Name = "transit"
    namespace: str | None = None
    ca_file: Path | None = None
    client_cert_file: Path | None = None
    client_key_file: Path | None = None
    tls_server_name: Annotated[str, Meta(pattern=r"^[\w:-]{1,63}(\.[\w-]{1,63})*\Z")] | None = None
    header_files: dict[str, Path] = field(default_factory=dict)
    proxy: str | None = None
    max_calls: Annotated[int, Meta(ge=1, le=256)] = 32
    read_plain_transit: bool = False
    timeout: Duration = Duration(3)

    @property
    def client_pair(self) -> dict[str, Path]:
        """The TLS client certificate and its key, by the names of their settings. Empty if there is none."""
        if isinstance(self.auth, CertAuth):
            return {"cert_file": self.auth.cert_file, "key_file": self.auth.key_file}
        if self.client_cert_file and self.client_key_file:
            return {"client_cert_file": self.client_cert_file, "client_key_file": self.client_key_file}
        return {}


class Pkcs11Config(Table, frozen=True, tag_field="type", tag="pkcs11"):
    """After `load`, `module`, `key` and `pin_file` are set, from `uri` if need be."""

    module: Path = UNSET_PATH
    token: Annotated[str, Meta(max_length=255)] = ""
    key: Annotated[str, Meta(max_length=64)] = ""
    pin_file: Path = UNSET_PATH
    uri: str | None = None
    init_args: str | None = None
    active_version: Annotated[int, Meta(ge=1)] | None = None
    key_type: Literal["aes", "rsa-2048", "rsa-3072", "rsa-4096"] | None = None
    gcm_iv: Literal["caller", "overwritten", "appended"] = "caller"
    fingerprint: Literal["ecb", "id"] = "ecb"
    environment: dict[str, str] = field(default_factory=dict)
    timeout: Duration = Duration(10)


class RecoveryConfig(Table, frozen=True, tag_field="type", tag="recovery"):
    key_file: Path


BackendConfig = LocalConfig | VaultConfig | Pkcs11Config | RecoveryConfig


class CacheConfig(Table, frozen=True):
    size: Annotated[int, Meta(ge=0)] = 10000
    ttl: Duration | None = None


class Config(Table, frozen=True):
    """After `load`, the three settings that are typed as text here are known to parse."""

    socket: str = "/run/kmsplugin/kms.sock"
    socket_group: Name | Annotated[int, Meta(ge=0, lt=2**32 - 1)] | None = None
    refresh_interval: Duration = Duration(10)
    outage_grace: Duration = Duration(3600)
    restart_check_interval: Duration = Duration(12 * 3600)
    key_hierarchy: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    metrics_address: str | None = None
    recovery_public_key: str | None = None
    migrating_to: Path | None = None  # Only the files that `kmsplugin migrate` writes between its stages have this.
    cache: CacheConfig = CacheConfig()
    backend: Annotated[tuple[BackendConfig, ...], Meta(min_length=1)] = (LocalConfig(),)

    @property
    def address(self) -> SocketAddress:
        return SocketAddress.parse(self.socket, Path("/"))

    @property
    def metrics(self) -> ListenAddress | None:
        return None if self.metrics_address is None else ListenAddress.parse(self.metrics_address)

    @property
    def recovery(self) -> PublicKey | None:
        return None if self.recovery_public_key is None else PublicKey.parse(self.recovery_public_key)

    @property
    def policy(self) -> Policy:
        return Policy(
            refresh_interval=self.refresh_interval,
            outage_grace=self.outage_grace,
            hierarchy=self.key_hierarchy,
            recovery=self.recovery,
            cache_size=self.cache.size,
            cache_ttl=self.cache.ttl,
        )
