"""How a command talks to the running daemon."""

import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import grpc
import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from kmsplugin import __version__
from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.backends import open_backend, settings_digest
from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import BackendConfig
from kmsplugin.daemon.core.report import BackendReport, Report, RestartReport
from kmsplugin.daemon.errors import CODE_TRAILER, FIX_TRAILER, BadCiphertext, KmsError, Unavailable, UnknownKey, quoted
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.daemon.rpc import admin_pb2, admin_pb2_grpc, kms_pb2, kms_pb2_grpc

T = TypeVar("T")
_TOO_OLD = ("0.1.0",)  # The releases whose daemon these commands cannot work with.
_TIMEOUT = 8.0
_BACKEND_TIMEOUT = 30.0  # For calls that wait for every backend's answer. A TPM has 15 s for its own.
_ANSWERS = {
    grpc.StatusCode.NOT_FOUND: UnknownKey,
    grpc.StatusCode.INVALID_ARGUMENT: BadCiphertext,
    grpc.StatusCode.RESOURCE_EXHAUSTED: BadCiphertext,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
}


class NoDaemon(KmsError):
    """Nothing on the socket answers as kmsplugin does."""


class NotConnected(NoDaemon):
    """The socket is absent, dead or closed to this user, as opposed to open and silent."""


class DaemonTooOld(KmsError):
    """This is no NoDaemon, since no command may go on as if nothing ran there."""


class KeySource(Protocol):
    """The running daemon, or a config's backends opened in its place."""

    def refresh(self) -> Report:
        """Reads every backend again, and says what came of it."""

    def unwrap(self, wrapped: WrappedDek) -> bytes:
        """Opens a DEK as a daemon that has just started would, with no help from memory. Any thread may call it."""


class KmsPlugin:
    """Any KMS v2 plugin, called as the apiserver calls it."""

    def __init__(self, address: SocketAddress) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address.target)
        self._kms = kms_pb2_grpc.KeyManagementServiceStub(self._channel)

    def key_id(self) -> str:
        status = self._ask(lambda: self._kms.Status(kms_pb2.StatusRequest(), timeout=_TIMEOUT))
        if status.healthz != "ok":
            raise Unavailable(f"it says {quoted(status.healthz)}")
        return status.key_id

    def decrypt(self, wrapped: WrappedDek) -> bytes:
        request = kms_pb2.DecryptRequest(
            ciphertext=wrapped.ciphertext,
            uid="kmsplugin-command",
            key_id=wrapped.key_id,
            annotations=wrapped.annotations,
        )
        return self._ask(lambda: self._kms.Decrypt(request, timeout=_TIMEOUT)).plaintext

    def _ask(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except grpc.RpcError as error:
            status, details = error.code(), error.details() or ""
            trailers: dict[str, Any] = dict(cast(Any, error.trailing_metadata()) or ())
        self._require_listener()
        if status in _ANSWERS:
            fix = trailers.get(FIX_TRAILER, b"").decode(errors="replace")
            cause = details.removesuffix(f"; {fix}")
            raise _ANSWERS[status](cause, fix, code=Code(trailers.get(CODE_TRAILER, "")))
        if status == grpc.StatusCode.UNIMPLEMENTED:
            raise NoDaemon(f"the server on {self.address} is not kmsplugin")
        raise NoDaemon(f"the daemon on {self.address} does not answer ({status.name})", "see its log")

    def _require_listener(self) -> None:
        """gRPC says UNAVAILABLE for every failure to connect, so ask the kernel for the cause."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(self.address.raw)
            except PermissionError:
                raise NotConnected(
                    f"no permission for {self.address}",
                    "run as root or as the daemon's user",
                    code=Code.SOCKET_FORBIDDEN,
                ) from None
            except OSError as error:
                raise NotConnected(
                    f"no daemon on {self.address} ({error.strerror or 'timed out'})",
                    "start it, or name its socket with --config or --socket",
                    code=Code.NO_DAEMON,
                ) from None


class DaemonClient(KmsPlugin):
    """This node's kmsplugin, which also has the admin service."""

    def __init__(self, address: SocketAddress) -> None:
        super().__init__(address)
        self._admin = admin_pb2_grpc.AdminStub(self._channel)
        self._proof_id = new_proof_id()

    def report(self) -> Report:
        return _report(self._ask(lambda: self._admin.GetReport(admin_pb2.GetReportRequest(), timeout=_TIMEOUT)))

    def refresh(self) -> Report:
        request, self._proof_id = admin_pb2.RefreshRequest(), new_proof_id()
        return _report(self._ask(lambda: self._admin.Refresh(request, timeout=_BACKEND_TIMEOUT)))

    def reload(
        self, keyrings: Sequence[str] = (), recovery_keys: Sequence[PrivateKey] = (), *, forget: bool = False
    ) -> Report:
        """The daemon also decrypts with these keys, until a later call has it `forget` them."""
        lent = [admin_pb2.RecoveryKey(secret=key.secret, post_quantum=key.post_quantum) for key in recovery_keys]
        request = admin_pb2.ReloadRequest(keyrings=keyrings, recovery_keys=lent, forget=forget)
        return _report(self._ask(lambda: self._admin.Reload(request, timeout=_BACKEND_TIMEOUT)))

    def describe(self, settings_digest: str) -> bytes:
        request = admin_pb2.DescribeRequest(settings_digest=settings_digest)
        return self._ask(lambda: self._admin.Describe(request, timeout=_BACKEND_TIMEOUT)).json

    def running(self, backend: BackendConfig) -> BackendReport | None:
        """The daemon's report on a backend that has just these settings. None if it has none, or does not answer."""
        try:
            return next(
                (each for each in self.report().backends if each.settings_digest == settings_digest(backend)), None
            )
        except (NoDaemon, Unavailable):
            return None

    def try_restart(self, *, next_config: bool = False, may_log_in: bool = False) -> RestartReport:
        """With `may_log_in`, the trial spends a use of a secret id that the daemon may not look up."""
        request = admin_pb2.TryRestartRequest(next_config=next_config, may_log_in=may_log_in)
        return msgspec.convert(
            _fields(self._ask(lambda: self._admin.TryRestart(request, timeout=_BACKEND_TIMEOUT))),
            RestartReport,
            strict=False,
        )

    def unwrap(self, wrapped: WrappedDek) -> bytes:
        request = admin_pb2.ProveRequest(
            key_id=wrapped.key_id,
            ciphertext=wrapped.ciphertext,
            annotations=wrapped.annotations,
            proof_id=self._proof_id,
        )
        return self._ask(lambda: self._admin.Prove(request, timeout=_BACKEND_TIMEOUT)).plaintext


def new_proof_id() -> str:
    """A refresh begins a new proof, which takes nothing on trust from the one before."""
    return f"kmsplugin-command-{secrets.token_hex(8)}"


def daemon_of(source: ConfigSource) -> DaemonClient:
    """The running daemon. With --keyring, it must be one that has the keys of that file."""
    daemon = DaemonClient(source.address())
    if source.keyring is not None:
        held = {key.id for backend in daemon.refresh().backends for key in backend.keys}
        for kek in open_backend(source.load().backend[0], RejectedPins()).list_keys().keys:
            if kek.id not in held:
                raise KmsError(f"the daemon on {daemon.address} does not use {source.keyring}: it lacks {kek.id}")
    return daemon


def ask_to_refresh(address: SocketAddress) -> Report | KmsError:
    """The daemon's report after a refresh, or why there is none."""
    try:
        return DaemonClient(address).refresh()
    except (NoDaemon, Unavailable) as error:
        return error


def version_mismatch(report: Report) -> str | None:
    if report.version == __version__:
        return None
    return f"this command is version {__version__}, and the running daemon is {report.version}"


def _report(message: admin_pb2.Report) -> Report:
    if message.version in _TOO_OLD:
        raise DaemonTooOld(
            f"the running daemon is version {message.version}, and this command needs 0.2.0 or later",
            "while its backend is working, restart it with `systemctl restart kmsplugin`",
            code=Code.DAEMON_TOO_OLD,
        )
    return msgspec.convert(_fields(message), Report, strict=False)


def _fields(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
