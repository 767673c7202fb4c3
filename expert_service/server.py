"""The node's two listeners: grpcio for every RPC, and the thin end for Exchange."""

import socket
import ssl
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np

from expert_service.loader import ExpertLoader
from expert_service.store import ExpertStore, Responder
from moesplit.errors import Unavailable
from moesplit.host import memory_budget
from moesplit.host.cpu import Cpu
from moesplit.net import channels
from moesplit.net.connection_limiter import Seat, Seats
from moesplit.net.grpc_server import reporting
from moesplit.net.http2 import calls
from moesplit.net.pending_reads import Arrivals
from moesplit.net.security import Security
from moesplit.v1 import experts_pb2 as pb
from moesplit.wire import exchange

SERVICE = pb.DESCRIPTOR.services_by_name["Experts"].full_name
THIN_CONNECTIONS = 256
# Each call may have a whole message inside grpcio, where we cannot count it. So there are as many
# Exchange calls as fit these bytes, but at least a few, and few slow calls of other methods.
_GRPCIO_BYTES, _LEAST_GRPCIO_EXCHANGES = 128 << 20, 4
GRPCIO_SLOW_CALLS = 2


class ExpertService:
    def __init__(
        self, store: ExpertStore, loader: ExpertLoader, cpu: Cpu, description: pb.DescribeResponse
    ) -> None:
        self._store, self._loader, self._cpu, self._description = store, loader, cpu, description
        largest = memory_budget.largest_request(store.hidden_size)
        self.max_message_bytes = min(channels.MAX_MESSAGE_BYTES, max(2 * largest, 8 << 20))
        # Enough for two clients' largest requests and replies, in buffers that grow by doubling.
        buffer_bytes = 4 * self.max_message_bytes
        self.thin_seats = Seats(THIN_CONNECTIONS, buffer_bytes)
        self.max_grpcio_bytes = min(channels.MAX_MESSAGE_BYTES, max(largest, 8 << 20))
        self.grpcio_calls = max(_LEAST_GRPCIO_EXCHANGES, _GRPCIO_BYTES // self.max_grpcio_bytes)
        self.grpcio_seats = Seats(self.grpcio_calls, buffer_bytes)
        self.arrivals = Arrivals(GRPCIO_SLOW_CALLS, {exchange.METHOD: self.grpcio_seats})

    def add_to(self, server: grpc.Server) -> None:
        # By hand, because the generated servicer would turn Exchange's bytes into protobuf objects.
        unary = grpc.unary_unary_rpc_method_handler
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": unary(
                self._describe, pb.DescribeRequest.FromString, pb.DescribeResponse.SerializeToString
            ),
            "Prepare": unary(
                self._prepare, pb.PrepareRequest.FromString, pb.PrepareResponse.SerializeToString
            ),
            "GetLoad": unary(
                self._get_load, pb.GetLoadRequest.FromString, pb.GetLoadResponse.SerializeToString
            ),
            "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    def serve_thin(
        self, security: Security, tls: ssl.SSLContext | None, sock: socket.socket, seat: Seat
    ) -> None:
        """The connection's own thread reads, computes and writes."""
        self._cpu.adopt_thread()
        responder, instance = self._responder(seat), self._description.instance_id
        service = calls.Service(
            exchange.METHOD, responder.serve, security, tls, instance, self.max_message_bytes
        )
        calls.serve_connection(sock, service, seat)

    def _responder(self, seat: Seat) -> Responder:
        return Responder(self._store, seat.charge, self._loader.keep_all_unless_asked)

    def _describe(
        self, request: pb.DescribeRequest, context: grpc.ServicerContext
    ) -> pb.DescribeResponse:
        with reporting(context):
            self._require_health()
            return self._description

    def _prepare(
        self, request: pb.PrepareRequest, context: grpc.ServicerContext
    ) -> pb.PrepareResponse:
        with reporting(context):
            state = self._loader.prepare(request)
            self._require_health()
            return state

    def _get_load(
        self, request: pb.GetLoadRequest, context: grpc.ServicerContext
    ) -> pb.GetLoadResponse:
        counts = [self._store.native.token_counts(layer) for layer in self._store.layers]
        return pb.GetLoadResponse(tokens=np.array(counts, "<u8").tobytes())

    def _require_health(self) -> None:
        """Clients of every release take this for a node that is down, and show the cause."""
        if problem := self._loader.problem:
            raise Unavailable(problem)

    def _exchange(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        with self.grpcio_seats.take(context.cancel) as seat:
            responder = self._responder(seat)
            for request in requests:
                seat.touch()
                try:
                    yield responder.respond(request)
                except ConnectionAbortedError:  # it has lost its seat, and is cancelled
                    return
