"""The node's two listeners: grpcio for every RPC, and the thin end for Exchange."""

import copy
import socket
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
from moesplit.net.address import Address
from moesplit.net.connection_limiter import ConnectionLimiter, Permit
from moesplit.net.grpc_server import Server, reporting
from moesplit.net.http2 import calls
from moesplit.net.security import Security
from moesplit.v1 import experts_pb2 as pb
from moesplit.wire import exchange

SERVICE = pb.DESCRIPTOR.services_by_name["Experts"].full_name
THIN_CONNECTIONS = 256
# Each call may have a whole message inside grpcio, where we cannot count it. So there are as many
# Exchange calls as fit these bytes, but at least a few, and few slow calls of other methods.
_GRPCIO_BYTES = 128 << 20
_LEAST_GRPCIO_EXCHANGES = 4
GRPCIO_SLOW_CALLS = 2


class ExpertService:
    def __init__(
        self, store: ExpertStore, loader: ExpertLoader, cpu: Cpu, description: pb.DescribeResponse
    ) -> None:
        self._store = store
        self._loader = loader
        self._cpu = cpu
        self._description = description
        largest = memory_budget.largest_request(store.hidden_size)
        self._max_thin_bytes = min(channels.MAX_MESSAGE_BYTES, max(2 * largest, 8 << 20))
        self._max_grpcio_bytes = min(channels.MAX_MESSAGE_BYTES, max(largest, 8 << 20))
        self._grpcio_calls = max(_LEAST_GRPCIO_EXCHANGES, _GRPCIO_BYTES // self._max_grpcio_bytes)
        # Enough for two clients' largest requests and replies, in buffers that grow by doubling.
        buffer_bytes = 4 * self._max_thin_bytes
        self.thin_limiter = ConnectionLimiter(THIN_CONNECTIONS, buffer_bytes)
        self.grpcio_limiter = ConnectionLimiter(self._grpcio_calls, buffer_bytes)

    def grpcio_server(self, address: Address, security: Security) -> Server:
        server = Server(
            [address],
            SERVICE,
            security,
            self._grpcio_calls,
            self._max_grpcio_bytes,
            max_slow_calls=GRPCIO_SLOW_CALLS,
            self_limited={exchange.METHOD: self.grpcio_limiter},
        )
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
        service = grpc.method_handlers_generic_handler(SERVICE, handlers)
        server.grpc.add_generic_rpc_handlers([service])
        return server

    def serve_thin(
        self, security: Security, address: Address, sock: socket.socket, permit: Permit
    ) -> None:
        """The connection's own thread reads, computes and writes."""
        self._cpu.adopt_thread()
        tls = security.server_context(address)
        responder = self._responder(permit)
        instance = self._description.instance_id
        service = calls.Service(
            exchange.METHOD, responder.serve, security, tls, instance, self._max_thin_bytes
        )
        calls.serve_connection(sock, service, permit)

    def _responder(self, permit: Permit) -> Responder:
        return Responder(self._store, permit.charge, self._loader.keep_all_unless_asked)

    def _describe(
        self, request: pb.DescribeRequest, context: grpc.ServicerContext
    ) -> pb.DescribeResponse:
        with reporting(context):
            self._require_health()
            self._description.capacity.weight = self._loader.weight
            description = copy.deepcopy(self._description)
            count = self._store.listed(request.with_prediction)
            del description.layers[count:]
            del description.capacity.expert_bytes[count:]
            if description.HasField("sharing"):
                del description.sharing.region_offsets[count:]
            return description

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
        layers = self._store.layers[: self._store.listed(request.with_prediction)]
        counts = [self._store.native.token_counts(layer) for layer in layers]
        return pb.GetLoadResponse(tokens=np.array(counts, "<u8").tobytes())

    def _require_health(self) -> None:
        """Clients take this for a node that is down, and show the cause."""
        if problem := self._loader.problem:
            raise Unavailable(problem)

    def _exchange(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        with self.grpcio_limiter.acquire(context.cancel) as permit:
            responder = self._responder(permit)
            for request in requests:
                permit.touch()
                try:
                    yield responder.respond(request)
                except ConnectionAbortedError:  # it has been evicted, and is cancelled
                    return
