"""Finds the config file, reads it, and turns each mistake into a message that names the setting."""

import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config import shapes
from kmsplugin.daemon.config.pkcs11uri import Pkcs11Uri
from kmsplugin.daemon.config.schema import (
    UNSET_PATH,
    AppRoleAuth,
    BackendConfig,
    Config,
    Duration,
    LocalConfig,
    Pkcs11Config,
    RecoveryConfig,
    VaultConfig,
)
from kmsplugin.daemon.errors import ConfigError, quoted
from kmsplugin.daemon.files import read_text

DEFAULT_PATH = Path("/etc/kmsplugin/config.toml")
_SHORTEST_INTERVAL = 0.05
_MAX_BYTES = 128 << 10
_MAX_DOTS = 200


@dataclass(frozen=True)
class ConfigSource:
    """Where the settings come from: `--config`, `--socket` and `--keyring`. Each reload asks it again."""

    file: Path | None = None
    socket: str | None = None
    keyring: Path | None = None

    @property
    def path(self) -> Path | None:
        if self.file is not None:
            return self.file
        if named := os.environ.get("KMSPLUGIN_CONFIG"):
            return Path(named)
        try:
            DEFAULT_PATH.lstat()
        except FileNotFoundError:
            return None
        except OSError:
            pass  # It may be there, so reading it must fail rather than the defaults apply.
        return DEFAULT_PATH

    @property
    def next_path(self) -> Path:
        """Where `kmsplugin migrate` puts a config for the daemon to try."""
        return Path(f"{self.path or DEFAULT_PATH}.next")

    def load(self) -> Config:
        path = self.path
        config = Config()
        if path is not None:
            text = read_text(path, "config", ConfigError, _MAX_BYTES)
            if not text.strip() and self.keyring is None and path.is_file():
                # A write that failed must not send a Vault cluster back to an old local keyring.
                raise ConfigError(f"config {path} is empty; restore it, or remove it to use the defaults")
            config = parse(text, path)
        if self.keyring is not None:
            tpm = next((each.tpm for each in config.backend if isinstance(each, LocalConfig)), None)
            config = replace(config, backend=(LocalConfig(self.keyring.absolute(), tpm),))
        return config if self.socket is None else replace(config, socket=_spelling(self.address()))

    def address(self) -> SocketAddress:
        """With --socket no file is read, so the daemon can be asked while its config is broken."""
        if self.socket is None:
            return self.load().address
        if self.file is not None and not os.path.lexists(self.file):
            raise ConfigError(f"cannot read config {self.file}: there is no such file")
        try:
            return SocketAddress.parse(self.socket, Path())
        except ValueError as error:
            raise ConfigError(f"--socket: {error}") from None


def parse(text: str, path: Path) -> Config:
    folder = path.absolute().parent

    def decode(kind: type, value: Any) -> Any:
        if kind is Duration:
            return Duration.parse(value if isinstance(value, str) else "")
        if not isinstance(value, str) or not value or "\0" in value:
            raise ValueError("expected a file's path")
        return folder / value

    for number, line in enumerate(text.split("\n"), 1):
        # tomllib's work grows with the square of a dotted key's length.
        if line.count(".") > _MAX_DOTS:
            raise ConfigError(f"{path}: line {number} has more than {_MAX_DOTS} dots; split it")
    try:
        config = shapes.convert(tomllib.loads(text), Config, noun="setting", decode=decode)
    except tomllib.TOMLDecodeError as error:
        hint = "; use straight quotes" if re.search("[\u2018\u2019\u201c\u201d]", text) else ""
        hint += "; replace its no-break spaces" if "\u00a0" in text else ""
        raise ConfigError(f"{path} is not valid TOML: {error}{hint}") from None
    except shapes.WrongShape as error:
        raise ConfigError(f"{path}: {_hint(error)}") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"{path} is nested far too deeply, or has a number of thousands of digits") from None
    try:
        config = replace(config, backend=tuple(_completed(*each, folder) for each in enumerate(config.backend)))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    if problems := list(_problems(config, folder)):
        setting, problem = problems[0]
        raise ConfigError(f"{path}: {setting}: {problem}")
    return replace(config, socket=_spelling(SocketAddress.parse(config.socket, folder)))


def _completed(at: int, backend: BackendConfig, folder: Path) -> BackendConfig:
    """Fills in what a PKCS#11 backend's `uri` stands for."""
    if not isinstance(backend, Pkcs11Config):
        return backend
    if backend.uri is not None:
        try:
            uri = Pkcs11Uri.parse(backend.uri)
        except ValueError as error:
            raise ValueError(f"backend[{at}].uri: {error}") from None
        paths = {"module": uri.module_path, "pin_file": uri.pin_source}
        given: dict[str, Any] = {"key": uri.label} | {name: folder / path for name, path in paths.items() if path}
        for name in ("token", *given):
            if getattr(backend, name) not in ("", UNSET_PATH):
                raise ValueError(f"backend[{at}].{name}: `uri` says this already; remove one of the two")
        backend = replace(backend, **given)
    for name in ("module", "key", "pin_file", *(() if backend.uri else ("token",))):
        if getattr(backend, name) in ("", UNSET_PATH):
            raise ValueError(f"backend[{at}].{name} is required")
    return backend


def _spelling(address: SocketAddress) -> str:
    return f"unix:///@{address.name}" if address.abstract else address.name


def _problems(config: Config, folder: Path) -> Iterator[tuple[str, str]]:
    for setting, read in (
        ("socket", lambda: SocketAddress.parse(config.socket, folder)),
        ("metrics_address", lambda: config.metrics),
        ("recovery_public_key", lambda: config.recovery),
    ):
        try:
            read()
        except ValueError as error:
            yield setting, str(error)
    if config.socket_group is not None and config.socket.startswith("unix:///@"):
        yield "socket_group", "an abstract socket has no permissions; use a path"
    if config.refresh_interval < _SHORTEST_INTERVAL:
        yield "refresh_interval", "must be 50ms or more"
    if config.cache.ttl is not None and config.cache.ttl <= 0:
        yield "cache.ttl", "must be above zero; leave it out for no expiry, or set size = 0 for no cache"
    for at, backend in enumerate(config.backend):
        if isinstance(backend, VaultConfig | Pkcs11Config) and backend.timeout < _SHORTEST_INTERVAL:
            yield f"backend[{at}].timeout", "must be 50ms or more"
        if isinstance(backend, VaultConfig):
            yield from ((f"backend[{at}].{setting}", problem) for setting, problem in _vault_problems(backend))
        if backend in config.backend[:at]:
            yield f"backend[{at}]", "repeats an earlier backend; configure each key once"
    writer = config.backend[0]
    if isinstance(writer, RecoveryConfig):
        yield "backend[0]", "a recovery backend only reads old data; put a backend that can encrypt first"
    if config.key_hierarchy and isinstance(writer, Pkcs11Config) and writer.key_type not in (None, "aes"):
        yield ("key_hierarchy", "an RSA key cannot derive an intermediate key; use an AES key, or turn this off")


def _vault_problems(config: VaultConfig) -> Iterator[tuple[str, str]]:
    for setting, auth in (("auth", config.auth), ("operator_auth", config.operator_auth)):
        if isinstance(auth, AppRoleAuth) and (auth.role_id is None) == (auth.role_id_file is None):
            yield setting, "give either role_id or role_id_file"
    if (config.client_cert_file is None) != (config.client_key_file is None):
        yield "client_cert_file", "give both client_cert_file and client_key_file; they may name one file"
    for name in config.header_files:
        if not re.fullmatch("[A-Za-z0-9_-]+", name):
            yield "header_files", f"{quoted(name)} is not a header's name"
        elif re.fullmatch("x-vault-.*|content-.*|transfer-encoding|connection", name.lower()):
            yield "header_files", f"kmsplugin sets {name} itself"


def _hint(error: shapes.WrongShape) -> str:
    """Mistakes that TOML's tables invite."""
    if error.place and error.unknown in Config.__struct_fields__:
        return f"{str(error).partition(';')[0]}; move it above the first [table]"
    if error.place == "backend" and "got a table" in str(error):
        return "backend: write [[backend]], with double brackets"
    return str(error)
