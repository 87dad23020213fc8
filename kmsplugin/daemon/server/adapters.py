"""The gRPC services. They copy fields, keep the caller's deadline, and map the core's errors to codes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

import grpc

from kmsplugin.daemon import errors
from kmsplugin.daemon.backends.lent import lent_backends
from kmsplugin.daemon.core.backend import Backend
from kmsplugin.daemon.core.calls import Deadline
from kmsplugin.daemon.core.report import Report, RestartReport
from kmsplugin.daemon.core.service import KeyService
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.daemon.rpc import admin_pb2, admin_pb2_grpc, kms_pb2, kms_pb2_grpc
from kmsplugin.daemon.server.logs import LogOutput

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]
# Is told the method, the code and the seconds of each call.
OnCall = Callable[[str, str, float], None]

_CODES = (
    (errors.Unavailable, grpc.StatusCode.UNAVAILABLE),
    (errors.UnknownKey, grpc.StatusCode.NOT_FOUND),
    (errors.NoWritingKey, grpc.StatusCode.FAILED_PRECONDITION),
    (errors.BadCiphertext | errors.BadPlaintext, grpc.StatusCode.INVALID_ARGUMENT),
)
_LONGEST_CALL = 30.0
_TIME_TO_ANSWER = 0.5


def _status(error: Exception) -> tuple[grpc.StatusCode, str]:
    for kind, code in _CODES:
        if isinstance(error, kind):
            return code, str(error)
    return grpc.StatusCode.INTERNAL, errors.unexpected(error)


async def _abort(context: Context, error: Exception) -> NoReturn:
    """For the admin service, whose caller chooses a fix by the failure's code."""
    trailers: tuple[tuple[str, str | bytes], ...] = ()
    if isinstance(error, errors.KmsError):
        trailers = (errors.CODE_TRAILER, error.code.value), (errors.FIX_TRAILER, error.fix.encode(errors="replace"))
    await context.abort(*_status(error), trailers)


def _time_allowed(context: Context) -> float:
    """A little less than the caller's, so that it hears the cause rather than its own timeout."""
    left = min(context.time_remaining() or _LONGEST_CALL, _LONGEST_CALL)
    return left - min(_TIME_TO_ANSWER, left / 8)


async def _before_deadline(context: Context, work: Callable[[Deadline], Awaitable[T]]) -> T:
    left = _time_allowed(context)
    try:
        async with asyncio.timeout(left):
            return await work(Deadline.after(left))
    except TimeoutError:
        raise errors.Unavailable("the backend did not answer before the call's deadline") from None


class Process(Protocol):
    """What the admin service asks of the process around the key service."""

    def report(self) -> Report: ...

    async def refresh(self, seconds: float) -> Report:
        """Reads every backend again, for at most that long."""

    async def reload(self, lent: Sequence[Backend], seconds: float, *, forget: bool) -> Report: ...

    async def try_restart(self, *, next_config: bool, may_log_in: bool) -> RestartReport: ...

    async def describe(self, digest: str, deadline: Deadline) -> bytes: ...


class Kms(kms_pb2_grpc.KeyManagementServiceServicer):
    """What the apiserver calls."""

    def __init__(self, service: KeyService, on_call: OnCall, log_output: LogOutput) -> None:
        self._log_output = log_output
        self._service = service
        self._on_call = on_call

    async def Status(self, request: kms_pb2.StatusRequest, context: Context) -> kms_pb2.StatusResponse:
        started = time.perf_counter()
        healthz, key_id = self._service.status()
        self._on_call("Status", "OK", time.perf_counter() - started)
        return kms_pb2.StatusResponse(version="v2", healthz=healthz, key_id=key_id)

    async def Encrypt(self, request: kms_pb2.EncryptRequest, context: Context) -> kms_pb2.EncryptResponse:
        started = time.perf_counter()
        try:
            wrapped = await _before_deadline(context, partial(self._service.encrypt, request.plaintext))
        except (Exception, asyncio.CancelledError) as error:
            await self._fail("Encrypt", request.uid, self._service.status().key_id, started, error, context)
            raise
        self._record("Encrypt", request.uid, wrapped.key_id, started)
        return kms_pb2.EncryptResponse(
            ciphertext=wrapped.ciphertext, key_id=wrapped.key_id, annotations=wrapped.annotations
        )

    async def Decrypt(self, request: kms_pb2.DecryptRequest, context: Context) -> kms_pb2.DecryptResponse:
        started = time.perf_counter()
        key_id, ciphertext = request.key_id, request.ciphertext
        dek = self._service.cached(key_id, ciphertext, request.annotations)
        if dek is None:
            wrapped = WrappedDek(key_id, ciphertext, dict(request.annotations))
            try:
                dek = await _before_deadline(context, partial(self._service.decrypt, wrapped))
            except (Exception, asyncio.CancelledError) as error:
                await self._fail("Decrypt", request.uid, key_id, started, error, context)
                raise
        self._record("Decrypt", request.uid, key_id, started)
        return kms_pb2.DecryptResponse(plaintext=dek)

    async def _fail(
        self, method: str, uid: str, key_id: str, started: float, error: BaseException, context: Context
    ) -> None:
        if not isinstance(error, Exception):
            self._record(method, uid, key_id, started, "CANCELLED", "the caller went away")
            return
        code, cause = _status(error)
        self._record(method, uid, key_id, started, code.name, cause)
        await context.abort(code, cause)

    def _record(self, method: str, uid: str, key_id: str, started: float, code: str = "OK", cause: str = "") -> None:
        seconds = time.perf_counter() - started
        self._on_call(method, code, seconds)
        _log(self._log_output, method, uid, key_id, seconds, code, cause)


class Admin(admin_pb2_grpc.AdminServicer):
    """What the command line calls."""

    def __init__(self, service: KeyService, process: Process, log_output: LogOutput) -> None:
        self._log_output = log_output
        self._service = service
        self._process = process

    async def GetReport(self, request: admin_pb2.GetReportRequest, context: Context) -> admin_pb2.Report:
        return admin_pb2.Report(**asdict(self._process.report()))

    async def Refresh(self, request: admin_pb2.RefreshRequest, context: Context) -> admin_pb2.Report:
        return admin_pb2.Report(**asdict(await self._process.refresh(_time_allowed(context))))

    async def TryRestart(self, request: admin_pb2.TryRestartRequest, context: Context) -> admin_pb2.RestartReport:
        # The trial outlives a caller that gives up, so that it still remembers a rejected login.
        trial = self._process.try_restart(next_config=request.next_config, may_log_in=request.may_log_in)
        return admin_pb2.RestartReport(**asdict(await asyncio.shield(trial)))

    async def Describe(self, request: admin_pb2.DescribeRequest, context: Context) -> admin_pb2.DescribeResponse:
        try:
            described = await _before_deadline(context, partial(self._process.describe, request.settings_digest))
        except Exception as error:
            await _abort(context, error)
        return admin_pb2.DescribeResponse(json=described)

    async def Reload(self, request: admin_pb2.ReloadRequest, context: Context) -> admin_pb2.Report:
        try:
            lent = lent_backends(
                request.keyrings, [PrivateKey(key.secret, key.post_quantum) for key in request.recovery_keys]
            )
        except errors.KmsError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return admin_pb2.Report(
            **asdict(await self._process.reload(lent, _time_allowed(context), forget=request.forget))
        )

    async def Prove(self, request: admin_pb2.ProveRequest, context: Context) -> admin_pb2.ProveResponse:
        started = time.perf_counter()
        wrapped = WrappedDek(request.key_id, request.ciphertext, dict(request.annotations))
        try:
            dek = await _before_deadline(context, partial(self._service.prove, wrapped, proof_id=request.proof_id))
        except Exception as error:
            await _abort(context, error)
        # Every DEK that leaves the daemon is in the log.
        _log(self._log_output, "Prove", request.proof_id, wrapped.key_id, time.perf_counter() - started)
        return admin_pb2.ProveResponse(plaintext=dek)


def _log(
    output: LogOutput, method: str, uid: str, key_id: str, seconds: float, code: str = "OK", cause: str = ""
) -> None:
    fields = {
        "method": method,
        "uid": uid[:128],
        "key_id": key_id[:1024],
        "outcome": code,
        "duration_ms": round(seconds * 1000, 3),
    }
    output.write_call("warning" if cause else "info", cause or method, fields)
