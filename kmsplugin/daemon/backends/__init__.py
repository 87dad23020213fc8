"""The holders of KEKs. Each is imported only when a config names it."""

import threading
import time
from collections.abc import Sequence

from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.config.schema import (
    BackendConfig,
    LocalConfig,
    Pkcs11Config,
    RecoveryConfig,
    VaultConfig,
)
from kmsplugin.daemon.core.backend import Backend
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.daemon.formats.recovery import PrivateKey


def open_backend(config: BackendConfig, pins: RejectedPins, recovery_keys: Sequence[PrivateKey] = ()) -> Backend:
    """`recovery_keys` open a sealed keyring in place of its TPM."""
    match config:
        case LocalConfig():
            from kmsplugin.daemon.backends.local.backend import LocalBackend

            return LocalBackend(config.keyring, config.tpm, recovery_keys)
        case VaultConfig():
            from kmsplugin.daemon.backends.vault.backend import VaultBackend

            return VaultBackend(config)
        case Pkcs11Config():
            from kmsplugin.daemon.backends.pkcs11.backend import Pkcs11Backend

            return Pkcs11Backend(config, pins)
        case RecoveryConfig():
            from kmsplugin.daemon.backends.recovery import RecoveryBackend

            return RecoveryBackend(config.key_file)


class BackendPool:
    """The daemon's backends. One whose settings a reload leaves alone keeps its login."""

    def __init__(self) -> None:
        self.pins = RejectedPins()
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

    def close(self, timeout: float) -> None:
        """A backend that hangs is not waited for past `timeout` seconds."""
        deadline, uses, self._uses = time.monotonic() + timeout, self._uses, []
        for thread in [_start_closing(backend) for _, backend in uses]:
            thread.join(deadline - time.monotonic())

    def running(self, config: BackendConfig) -> Backend | None:
        return next((backend for known, backend in self._uses if known == config), None)

    def keyring_of(self, backend: Backend) -> str:
        return next(
            (str(config.keyring) for config, each in self._uses if each is backend and isinstance(config, LocalConfig)),
            "",
        )

    def _one(self, config: BackendConfig) -> Backend:
        # A reload is how the operator has a new PIN tried while the session of the old one is still open.
        new_pin = isinstance(config, Pkcs11Config) and self.pins.changed(config.pin_file)
        if not new_pin and (backend := self.running(config)):
            return backend
        if isinstance(config, LocalConfig):
            require_keyring(config)
        return open_backend(config, self.pins)


def _start_closing(backend: Backend) -> threading.Thread:
    thread = threading.Thread(target=backend.close, daemon=True)
    thread.start()
    return thread


def require_keyring(config: LocalConfig) -> None:
    try:
        config.keyring.stat()
    except FileNotFoundError:
        raise KmsError(
            f"there is no keyring at {config.keyring}; if this cluster had one, restore it. "
            "On a new cluster, create one with `kmsplugin key init`"
        ) from None
    except OSError:
        pass  # An unreadable keyring is a failing backend, which the daemon waits for.


def backend_name(config: BackendConfig) -> str:
    """What the backend will call itself, known even if its settings are too wrong to open it."""
    kind = str(config.__struct_config__.tag)
    return keyid.backend_name(kind, config.key) if isinstance(config, VaultConfig | Pkcs11Config) else kind
