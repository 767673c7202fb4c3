"""grpcio servers and channels, set up the same way everywhere."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moesplit.address import Address
from moesplit.errors import MoesplitError, Unavailable, from_status

MAX_MESSAGE_BYTES = 256 << 20

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Services start in any order, so look for a missing one often.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    # A frozen peer fails its calls, which would otherwise wait for ever.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)

_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}


def is_serving(channel: grpc.Channel, timeout_s: float) -> bool:
    stub = health_pb2_grpc.HealthStub(channel)
    try:
        reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout_s)
    except grpc.RpcError:
        return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


class Server:
    """A service with health and reflection. It takes its address at once, and starts unhealthy."""

    def __init__(
        self, address: Address, service: str, max_calls: int, max_message_bytes: int
    ) -> None:
        self.address = address.claim()  # grpcio would give no cause, and take over a unix socket
        self._service = service
        self.grpc = grpc.server(
            ThreadPoolExecutor(max_calls, thread_name_prefix="grpc"),
            options=[
                ("grpc.so_reuseport", 0),
                ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
                ("grpc.max_receive_message_length", max_message_bytes),
            ],
            maximum_concurrent_rpcs=max_calls,
        )
        self._health = health.HealthServicer()
        self.set_healthy(False)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        try:
            self.grpc.add_insecure_port(str(self.address))
        except RuntimeError:
            raise MoesplitError(f"cannot listen on {self.address}") from None

    def set_healthy(self, healthy: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            self._health.set(name, states.SERVING if healthy else states.NOT_SERVING)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.grpc.start()
        try:
            yield
        finally:
            self.grpc.stop(grace=0).wait()


@contextmanager
def reporting(context: grpc.ServicerContext) -> Iterator[None]:
    """Ends a handler's call with the status of a MoesplitError raised inside."""
    try:
        yield
    except MoesplitError as error:
        context.abort(_STATUS_CODES[error.code], str(error))


def translate(error: Any, address: Address) -> MoesplitError:
    """The exception to raise for a `grpc.RpcError`."""
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"{address} did not answer in time")
    if details.startswith(("failed to connect", "errors resolving", "DNS resolution")):
        return Unavailable(f"cannot connect to {address}")
    return from_status(error.code().value[0], details)


@contextmanager
def translating(address: Address) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise translate(error, address) from None
