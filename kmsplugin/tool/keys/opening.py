"""Opens a config's backends inside a command, to change their keys or to learn what the config can decrypt."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Collection, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from kmsplugin.daemon.backends import backend_name, open_backend, settings_digest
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
from kmsplugin.daemon.core.active_backends import ActiveBackends
from kmsplugin.daemon.core.calls import Deadline
from kmsplugin.daemon.core.policy import Hooks
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.core.service import KeyService
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import PrivateKey, PublicKey
from kmsplugin.tool.client import DaemonClient, ask_to_refresh, new_proof_id
from kmsplugin.tool.keys.admin import KeyAdmin
from kmsplugin.tool.keys.local import LocalAdmin
from kmsplugin.tool.keys.recovery import read_keys
from kmsplugin.tool.wording import counted

if TYPE_CHECKING:
    from kmsplugin.tool.keys.vault import VaultThroughDaemon

T = TypeVar("T")
_TIMEOUT = 10.0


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


def daemon_with_same_backends(config: Config) -> DaemonClient | None:
    """The running daemon, if it can open stored values in place of a command that would have to ask Vault."""
    if not any(isinstance(backend, VaultConfig) for backend in config.backend):
        return None
    report = ask_to_refresh(config.address)
    running = [each.settings_digest for each in report.backends if not each.lent] if isinstance(report, Report) else []
    return DaemonClient(config.address) if running == list(map(settings_digest, config.backend)) else None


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
    backend = _backend_at(config, number)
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


def keyring_admin(config: Config, number: int, recovery_key_files: Sequence[Path] = ()) -> LocalAdmin:
    """Opens one backend for a command that only a local keyring supports."""
    backend = _backend_at(config, number)
    if not isinstance(backend, LocalConfig):
        raise ConfigError(f"this command is for a local keyring, and the backend is {backend_name(backend)}")
    return LocalAdmin(backend, config.recovery, read_keys(recovery_key_files))


class InProcessKeys:
    """The daemon's key service, run inside this command and as its user. It answers as a new daemon would."""

    def __init__(self, loop: asyncio.AbstractEventLoop, active: ActiveBackends) -> None:
        self._loop, self._active, self._service = loop, active, KeyService(active)
        self._proof_id = new_proof_id()
        self._run(active.start())

    def refresh(self) -> Report:
        async def refreshed() -> Report:
            await self._active.serving.refresh()
            return self._service.report()

        self._proof_id = new_proof_id()
        return self._run(refreshed())

    def unwrap(self, wrapped: WrappedDek) -> bytes:
        return self._run(self._service.prove(wrapped, Deadline.after(_TIMEOUT), self._proof_id))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


@contextlib.contextmanager
def opened_keys(config: Config, recovery_keys: Sequence[PrivateKey] = ()) -> Iterator[InProcessKeys]:
    logging.getLogger("kmsplugin").addHandler(logging.NullHandler())  # The report says all that the log would.
    pins = rejected_pins(config)
    with contextlib.ExitStack() as stack:
        backends = [
            stack.enter_context(contextlib.closing(open_backend(each, pins, recovery_keys))) for each in config.backend
        ]
        # The loop has a thread of its own, so that it serves many callers at once and keeps a login alive.
        loop = stack.enter_context(asyncio.Runner()).get_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield InProcessKeys(loop, ActiveBackends(backends, config.policy, Hooks()))


def _backend_at(config: Config, number: int) -> BackendConfig:
    if number > len(config.backend):
        raise ConfigError(f"--backend {number}: the config has only {counted(len(config.backend), 'backend')}")
    return config.backend[number - 1]


def refuse_to_displace(config: Config, number: int, incoming: Collection[str] = ()) -> None:
    """Raises if new keys in this backend would take the place of those that only the running daemon still has."""
    backend, report = _backend_at(config, number), ask_to_refresh(config.address)
    if not isinstance(backend, LocalConfig) or not isinstance(report, Report) or os.path.lexists(backend.keyring):
        return
    for each in report.backends:
        here = each.keyring and os.path.realpath(each.keyring) == os.path.realpath(backend.keyring)
        if here and each.state != "ok" and (lost := [key.id for key in each.keys if key.id not in incoming]):
            raise KmsError(
                f"{backend.keyring} is gone, and the running daemon still serves DEKs of {', '.join(lost)} from "
                "memory. A keyring without that key would hide that it is lost",
                rescue_advice(backend.keyring),
            )


def rescue_advice(keyring: Path) -> str:
    return (
        "do not restart the daemon or the apiserver. Restore the keyring with `kmsplugin key import`, "
        "from a backup or from another node's `kmsplugin key export`. "
        "If there is no copy, `kmsplugin migrate` can move the data as docs/migration.md#a-deleted-keyring shows"
    )
