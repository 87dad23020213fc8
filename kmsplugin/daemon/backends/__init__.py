"""The holders of KEKs. Each is imported only when a config names it."""

import hashlib
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kmsplugin.daemon.backends.logins import Logins
from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import (
    BackendConfig,
    LocalConfig,
    Pkcs11Config,
    RecoveryConfig,
    VaultConfig,
)
from kmsplugin.daemon.core.backend import Backend
from kmsplugin.daemon.errors import KmsError, Untried
from kmsplugin.daemon.formats import keyid
from kmsplugin.daemon.formats.recovery import PrivateKey


def open_backend(
    config: BackendConfig, pins: RejectedPins, recovery_keys: Sequence[PrivateKey] = (), logins: Logins | None = None
) -> Backend:
    """`recovery_keys` open a sealed keyring in place of its TPM."""
    match config:
        case LocalConfig():
            from kmsplugin.daemon.backends.local.backend import LocalBackend

            return LocalBackend(config.keyring, config.tpm, recovery_keys)
        case VaultConfig():
            from kmsplugin.daemon.backends.vault.backend import VaultBackend

            return VaultBackend(config, logins)
        case Pkcs11Config():
            from kmsplugin.daemon.backends.pkcs11.backend import Pkcs11Backend

            return Pkcs11Backend(config, pins)
        case RecoveryConfig():
            from kmsplugin.daemon.backends.recovery import RecoveryBackend

            return RecoveryBackend(config.key_file)


class BackendPool:
    """The daemon's backends. One whose settings a reload leaves alone keeps its login."""

    def __init__(self) -> None:
        self.pins, self._logins = RejectedPins(), Logins()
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

    def config_of(self, backend: Backend) -> BackendConfig | None:
        return next((config for config, each in self._uses if each is backend), None)

    def open_for_trial(self, config: BackendConfig, *, may_log_in: bool) -> Backend:
        """A backend as a restart would open it, except that it spends a use of a secret id only if it `may_log_in`."""
        if not isinstance(config, VaultConfig):
            return open_backend(config, self.pins)
        from kmsplugin.daemon.backends.vault.backend import VaultBackend
        from kmsplugin.daemon.backends.vault.credentials import spends_a_use

        for known, backend in list(self._uses):
            if isinstance(known, VaultConfig) and isinstance(backend, VaultBackend) and _same_login(known, config):
                vouched = backend.login and backend.login.vouches_for_next_login(may_log_in=may_log_in)
                return VaultBackend(config, self._logins, backend.login if vouched else None)
        if spends_a_use(config.auth) and not may_log_in:
            raise Untried("no login has been made with these settings; `kmsplugin check` tries them")
        return VaultBackend(config, self._logins)

    def _one(self, config: BackendConfig) -> Backend:
        # A reload is how the operator has a new PIN tried while the session of the old one is still open.
        new_pin = isinstance(config, Pkcs11Config) and self.pins.changed(config.pin_file)
        if not new_pin and (backend := self.running(config)):
            return backend
        if isinstance(config, LocalConfig):
            require_keyring(config)
        return open_backend(config, self.pins, logins=self._logins)


def _same_login(one: VaultConfig, other: VaultConfig) -> bool:
    return (one.address, one.namespace, one.auth) == (other.address, other.namespace, other.auth)


def settings_digest(config: BackendConfig) -> str:
    """The same for two configs whose backend the daemon would use alike, however they spell its paths."""

    def plain(value: object) -> str:
        return os.path.realpath(value) if isinstance(value, Path) else repr(value)

    used = msgspec.structs.replace(config, operator_auth=None) if isinstance(config, VaultConfig) else config
    return hashlib.sha256(msgspec.json.encode(used, enc_hook=plain)).hexdigest()[:16]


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
            "On a new cluster, create one with `kmsplugin key init`",
            code=Code.KEYRING_MISSING,
        ) from None
    except OSError:
        pass  # An unreadable keyring is a failing backend, which the daemon waits for.


def backend_name(config: BackendConfig) -> str:
    """What the backend will call itself, known even if its settings are too wrong to open it."""
    kind = str(config.__struct_config__.tag)
    return keyid.backend_name(kind, config.key) if isinstance(config, VaultConfig | Pkcs11Config) else kind
