"""The node's two listeners: grpcio for every RPC, and the thin end for Exchange."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import grpc

from expert_service.store import ExpertStore, Responder
from moesplit import exchange, thin
from moesplit.cpu import Cpu
from moesplit.v1 import experts_pb2 as pb

log = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["Experts"].full_name
MAX_CONNECTIONS = 256  # on each listener


def add_service(server: grpc.Server, store: ExpertStore, description: pb.DescribeResponse) -> None:
    def describe(request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.DescribeResponse:
        return description

    def exchange_bytes(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        respond = Responder(store)
        for request in requests:
            yield b"".join(respond(memoryview(request)))

    # By hand, because the generated servicer would turn Exchange's bytes into protobuf objects.
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Describe": grpc.unary_unary_rpc_method_handler(
            describe, pb.DescribeRequest.FromString, pb.DescribeResponse.SerializeToString
        ),
        "Exchange": grpc.stream_stream_rpc_method_handler(exchange_bytes),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])


def serve_thin(listener: socket.socket, store: ExpertStore, cpu: Cpu, instance: str) -> NoReturn:
    """Gives each connection a thread, which reads, computes and writes."""
    places = threading.Semaphore(MAX_CONNECTIONS)

    def serve(connection: socket.socket) -> None:
        try:
            cpu.adopt_thread()
            thin.serve_connection(
                connection, thin.Service(exchange.METHOD, Responder(store), instance)
            )
        finally:
            places.release()

    while True:
        try:
            connection, _ = listener.accept()
        except OSError as error:  # out of descriptors, or the peer has already left
            log.warning("cannot accept a stream connection: %s", error)
            time.sleep(0.1)
            continue
        if places.acquire(blocking=False):
            threading.Thread(target=serve, args=[connection], name="thin", daemon=True).start()
        else:
            log.warning("refused a stream connection: %d are open", MAX_CONNECTIONS)
            connection.close()
