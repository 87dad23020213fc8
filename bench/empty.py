"""The floor: a grpcio server whose handlers do nothing. Run as `empty.py SOCKET empty|threaded`."""

import sys

import grpc

from kmsplugin.daemon.rpc import kms_pb2, kms_pb2_grpc


def status(*_: object) -> kms_pb2.StatusResponse:
    return kms_pb2.StatusResponse(healthz="ok")


def decrypt(*_: object) -> kms_pb2.DecryptResponse:
    return kms_pb2.DecryptResponse()


def with_threads(target: str) -> None:
    from concurrent.futures import ThreadPoolExecutor

    server = grpc.server(ThreadPoolExecutor(4))
    servicer = type("Empty", (), {"Status": status, "Encrypt": decrypt, "Decrypt": decrypt})()
    kms_pb2_grpc.add_KeyManagementServiceServicer_to_server(servicer, server)
    server.add_insecure_port(target)
    server.start()
    server.wait_for_termination()


async def with_asyncio(target: str) -> None:
    class Empty:
        async def Status(self, *_: object) -> kms_pb2.StatusResponse:
            return status()

        async def Decrypt(self, *_: object) -> kms_pb2.DecryptResponse:
            return decrypt()

        Encrypt = Decrypt

    server = grpc.aio.server()
    kms_pb2_grpc.add_KeyManagementServiceServicer_to_server(Empty(), server)  # type: ignore[arg-type]
    server.add_insecure_port(target)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    if sys.argv[2] == "threaded":
        with_threads(f"unix:{sys.argv[1]}")
    else:
        import asyncio

        asyncio.run(with_asyncio(f"unix:{sys.argv[1]}"))
