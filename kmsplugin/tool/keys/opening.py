"""Opens one of a config's backends for a command that lists or changes its keys."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kmsplugin.daemon.backends import backend_name
from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.config.schema import (
    BackendConfig,
    Config,
    LocalConfig,
    LoginAuth,
    Pkcs11Config,
    RecoveryConfig,
    TokenAuth,
    VaultConfig,
)
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.daemon.formats.recovery import PublicKey
from kmsplugin.tool.client import DaemonClient, ask_to_refresh
from kmsplugin.tool.keys.admin import KeyAdmin
from kmsplugin.tool.keys.local import LocalAdmin
from kmsplugin.tool.keys.recovery import read_keys
from kmsplugin.tool.wording import counted

if TYPE_CHECKING:
    from kmsplugin.tool.keys.vault import VaultThroughDaemon


def with_token(config: BackendConfig, token_file: Path | None) -> BackendConfig:
    """The same backend with an operator's Vault token as its login. Other backends come back unchanged."""
    return replace(config, auth=TokenAuth(token_file)) if token_file and isinstance(config, VaultConfig) else config


def rejected_pins(config: Config) -> RejectedPins:
    """The PINs that the running daemon has seen rejected, which a command must not try again."""
    report = ask_to_refresh(config.address) if any(isinstance(each, Pkcs11Config) for each in config.backend) else None
    return RejectedPins(report.rejected_pin_files if isinstance(report, Report) else ())


def through_daemon(config: Config, backend: BackendConfig) -> "VaultThroughDaemon | None":
    """For a backend that would have to log in with the credential of the daemon that runs."""
    if not (isinstance(backend, VaultConfig) and isinstance(backend.auth, LoginAuth)):
        return None
    from kmsplugin.tool.keys.vault import VaultThroughDaemon

    daemon = DaemonClient(config.address)
    report = daemon.running(backend)
    return VaultThroughDaemon(backend, daemon, report) if report else None


def open_admin(
    config: LocalConfig | VaultConfig | Pkcs11Config, pins: RejectedPins, recovery: PublicKey | None = None
) -> KeyAdmin:
    match config:
        case LocalConfig():
            return LocalAdmin(config, recovery)
        case VaultConfig():
            from kmsplugin.tool.keys.vault import VaultAdmin

            return VaultAdmin(config)
        case Pkcs11Config():
            from kmsplugin.tool.keys.pkcs11 import Pkcs11Admin

            return Pkcs11Admin(config, pins)


def opened_admin(config: Config, token_file: Path | None, number: int = 1) -> contextlib.closing[KeyAdmin]:
    """Opens one backend with the login that may change its keys: `token_file`, or else its `operator_auth`."""
    backend = backend_at(config, number)
    if isinstance(backend, RecoveryConfig):
        raise ConfigError(
            "a recovery backend has no versions. `kmsplugin recovery-key` creates its key, "
            "and `kmsplugin check --next-config` says when it can be removed"
        )
    if isinstance(backend, VaultConfig):
        if not (token_file or backend.operator_auth) and (served := through_daemon(config, backend)):
            return contextlib.closing(served)
        backend = replace(backend, auth=TokenAuth(token_file) if token_file else backend.operator_auth or backend.auth)
    elif token_file is not None:
        raise ConfigError(f"--token-file is for a Vault backend, and this one is {backend_name(backend)}")
    return contextlib.closing(open_admin(backend, rejected_pins(config), config.recovery))


def first_keyring(config: Config) -> int:
    """Its number among the backends. It is not the first during a migration, and may need repair just then."""
    return next((number for number, each in enumerate(config.backend, 1) if isinstance(each, LocalConfig)), 1)


def keyring_admin(config: Config, number: int, recovery_key_files: Sequence[Path] = ()) -> LocalAdmin:
    """Opens one backend for a command that only a local keyring supports."""
    backend = backend_at(config, number)
    if not isinstance(backend, LocalConfig):
        raise ConfigError(f"this command is for a local keyring, and the backend is {backend_name(backend)}")
    return LocalAdmin(backend, config.recovery, read_keys(recovery_key_files))


def backend_at(config: Config, number: int) -> BackendConfig:
    if number > len(config.backend):
        raise ConfigError(f"--backend {number}: the config has only {counted(len(config.backend), 'backend')}")
    return config.backend[number - 1]
