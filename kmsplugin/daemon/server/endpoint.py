"""The gRPC server, with its health and reflection services."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kmsplugin.daemon.core.service import KeyService
from kmsplugin.daemon.rpc import admin_pb2, admin_pb2_grpc, kms_pb2_grpc
from kmsplugin.daemon.server.adapters import Admin, Kms, OnCall, Process
from kmsplugin.daemon.server.listener import Listener
from kmsplugin.daemon.server.logs import LogOutput

MAX_MESSAGE = 64 * 1024
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE),
    # gRPC cancels calls without a word once 1,000 wait for a handler. Those that we refuse are counted and logged.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
)
_DRAIN = 5.0
_MOST_SERVERS = 8
_KMS = "v2.KeyManagementService"
_SERVICES = (_KMS, "kmsplugin.admin.v1.Admin", health.SERVICE_NAME, reflection.SERVICE_NAME)


class Endpoint:
    """Serves on the listener's socket. gRPC cannot add a socket to a server that runs, so each bind makes a server."""

    def __init__(
        self,
        listener: Listener,
        service: KeyService,
        process: Process,
        on_call: OnCall,
        log_output: LogOutput,
    ) -> None:
        self._listener = listener
        self._kms, self._admin = Kms(service, on_call, log_output), Admin(service, process, log_output)
        self._health = health.aio.HealthServicer()
        self._servers: list[grpc.aio.Server] = []

    async def bind(self) -> None:
        """Earlier servers go on: an apiserver whose mount has gone stale has only the connection that it holds."""
        server = grpc.aio.server(options=_OPTIONS)
        kms_pb2_grpc.add_KeyManagementServiceServicer_to_server(self._kms, server)
        admin_pb2_grpc.add_AdminServicer_to_server(self._admin, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(_SERVICES, server)
        self._listener.bind(server.add_insecure_port)
        await server.start()
        self._servers.append(server)
        if len(self._servers) > _MOST_SERVERS:
            await self._servers.pop(1).stop(_DRAIN)

    async def stop(self) -> None:
        """Lets the calls in flight finish."""
        await self._health.enter_graceful_shutdown()
        await asyncio.gather(*(server.stop(_DRAIN) for server in self._servers))

    async def set_health(self, serving: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for service in ("", _KMS):
            await self._health.set(service, answers.SERVING if serving else answers.NOT_SERVING)

    async def answers(self, seconds: float) -> bool:
        """Whether a new connection to the socket gets an answer, healthy or not."""
        options = [("grpc.use_local_subchannel_pool", 1)]
        try:
            async with grpc.aio.insecure_channel(self._listener.address.target, options) as channel:
                await admin_pb2_grpc.AdminStub(channel).GetReport(admin_pb2.GetReportRequest(), timeout=seconds)
        except grpc.RpcError:
            return False
        return True
