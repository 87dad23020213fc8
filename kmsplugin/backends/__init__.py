"""The holders of KEKs. Each is imported only when a config names it."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kmsplugin.backends.pins import RejectedPins
from kmsplugin.config.schema import BackendConfig, LocalConfig, Pkcs11Config, RecoveryConfig, TokenAuth, VaultConfig
from kmsplugin.core.backend import Backend
from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.core.formats import keyid
from kmsplugin.core.formats.recovery import PrivateKey, PublicKey
from kmsplugin.core.keyadmin import KeyAdmin

if TYPE_CHECKING:
    from kmsplugin.backends.local.admin import LocalAdmin


def name_of(config: BackendConfig) -> str:
    """What the backend will call itself, known even if its settings are too wrong to open it."""
    kind = str(config.__struct_config__.tag)
    return keyid.backend_name(kind, config.key) if isinstance(config, VaultConfig | Pkcs11Config) else kind


def with_operator_token(config: BackendConfig, token_file: Path | None) -> BackendConfig:
    """The same backend under an operator's own login. One that has no such thing comes back as it is."""
    return replace(config, auth=TokenAuth(token_file)) if token_file and isinstance(config, VaultConfig) else config


def for_changes(config: BackendConfig, token_file: Path | None) -> BackendConfig:
    """The same backend under the login that may change its keys: `token_file`, or else its `operator_auth`."""
    if token_file is None and isinstance(config, VaultConfig) and config.operator_auth:
        return replace(config, auth=config.operator_auth)
    return with_operator_token(config, token_file)


def open_backend(config: BackendConfig, pins: RejectedPins, recovery_keys: Sequence[PrivateKey] = ()) -> Backend:
    """`recovery_keys` open a sealed keyring in place of its TPM."""
    match config:
        case LocalConfig():
            from kmsplugin.backends.local.backend import LocalBackend

            return LocalBackend(config.keyring, config.tpm, recovery_keys)
        case VaultConfig():
            from kmsplugin.backends.vault.backend import VaultBackend

            return VaultBackend(config)
        case Pkcs11Config():
            from kmsplugin.backends.pkcs11.backend import Pkcs11Backend

            return Pkcs11Backend(config, pins)
        case RecoveryConfig():
            from kmsplugin.backends.recovery.backend import RecoveryBackend

            return RecoveryBackend(config.key_file)


def open_admin(
    config: LocalConfig | VaultConfig | Pkcs11Config, pins: RejectedPins, recovery: PublicKey | None = None
) -> KeyAdmin:
    match config:
        case LocalConfig():
            return open_keyring(config, recovery)
        case VaultConfig():
            from kmsplugin.backends.vault.admin import VaultAdmin

            return VaultAdmin(config)
        case Pkcs11Config():
            from kmsplugin.backends.pkcs11.admin import Pkcs11Admin

            return Pkcs11Admin(config, pins)


def open_keyring(
    config: BackendConfig, recovery: PublicKey | None, recovery_keys: Sequence[PrivateKey] = ()
) -> "LocalAdmin":
    """For what only a keyring can do."""
    from kmsplugin.backends.local.admin import LocalAdmin

    if not isinstance(config, LocalConfig):
        raise ConfigError(f"this is for a local keyring, and the backend is {name_of(config)}")
    return LocalAdmin(config, recovery, recovery_keys)


class BackendPool:
    """The daemon's backends. One whose settings a reload leaves alone keeps its login."""

    def __init__(self) -> None:
        self._pins = RejectedPins()
        # An entry for each config that uses the backend.
        self._uses: list[tuple[BackendConfig, Backend]] = []

    def open(self, configs: Sequence[BackendConfig]) -> list[Backend]:
        """Each must be released again."""
        backends = [self._one(config) for config in configs]
        self._uses += zip(configs, backends, strict=True)
        return backends

    def release(self, backends: Sequence[Backend]) -> None:
        for backend in backends:
            uses = [use for use in self._uses if use[1] is backend]
            if uses:
                self._uses.remove(uses[0])
            if len(uses) == 1:
                _start_closing(backend)

    def close(self, patience: float) -> None:
        """A backend that hangs is not waited for past `patience` seconds."""
        deadline, uses, self._uses = time.monotonic() + patience, self._uses, []
        for thread in [_start_closing(backend) for _, backend in uses]:
            thread.join(deadline - time.monotonic())

    def rejected_pin_files(self) -> tuple[str, ...]:
        return self._pins.files()

    def _one(self, config: BackendConfig) -> Backend:
        for known, backend in self._uses:
            if known == config:
                return backend
        if isinstance(config, LocalConfig):
            _require_keyring(config)
        return open_backend(config, self._pins)


def _start_closing(backend: Backend) -> threading.Thread:
    thread = threading.Thread(target=backend.close, daemon=True)
    thread.start()
    return thread


def _require_keyring(config: LocalConfig) -> None:
    try:
        config.keyring.stat()
    except FileNotFoundError:
        raise KmsError(
            f"there is no keyring at {config.keyring}; restore it if this cluster had one, "
            "else make one with `kmsplugin key init`"
        ) from None
    except OSError:
        pass  # An unreadable keyring is a failing backend, which the daemon waits for.
