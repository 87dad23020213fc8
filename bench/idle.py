"""A plugin that does no work: it gives the same DEK for every ciphertext. Run as `idle.py SOCKET DEK_IN_HEX`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from kmsplugin.daemon.rpc import kms_pb2, kms_pb2_grpc


class Idle(kms_pb2_grpc.KeyManagementServiceServicer):
    def Status(self, *_: object) -> kms_pb2.StatusResponse:
        return kms_pb2.StatusResponse(version="v2", healthz="ok", key_id="idle")

    def Encrypt(self, *_: object) -> kms_pb2.EncryptResponse:
        return kms_pb2.EncryptResponse(ciphertext=b"idle", key_id="idle")

    def Decrypt(self, *_: object) -> kms_pb2.DecryptResponse:
        return kms_pb2.DecryptResponse(plaintext=bytes.fromhex(sys.argv[2]))


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(4))
    kms_pb2_grpc.add_KeyManagementServiceServicer_to_server(Idle(), server)
    server.add_insecure_port(f"unix:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
