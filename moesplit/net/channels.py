"""grpcio channels, set up the same way everywhere."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moesplit.errors import MoesplitError, Unavailable
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.wire.error_details import from_trailers

AnyChannel = TypeVar("AnyChannel", grpc.Channel, grpc.aio.Channel)

MAX_MESSAGE_BYTES = 256 << 20

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Services start in any order, so look for a missing one often.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    # A container that is made anew has another address under the same name.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A frozen peer fails its calls, which would otherwise wait for ever.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


def _channel_options(address: Address, security: Security) -> list[tuple[str, Any]]:
    if address.path or not security.tls_ca:
        return list(CHANNEL_OPTIONS)
    return [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", security.server_name(address))]


def channel(address: Address, security: Security) -> grpc.Channel:
    """Each call on it needs `security.metadata`."""
    options = _channel_options(address, security)
    if credentials := security.channel_credentials(address):
        return grpc.secure_channel(str(address), credentials, options)
    return grpc.insecure_channel(str(address), options)


def async_channel(address: Address, security: Security) -> grpc.aio.Channel:
    options = _channel_options(address, security)
    if credentials := security.channel_credentials(address):
        return grpc.aio.secure_channel(str(address), credentials, options)
    return grpc.aio.insecure_channel(str(address), options)


class Renewing(Generic[AnyChannel]):
    """A channel keeps the certificates that it was made with, so new ones need a new channel."""

    def __init__(
        self, make: Callable[[Address, Security], AnyChannel], address: Address, security: Security
    ) -> None:
        self._make: Callable[[], AnyChannel] = partial(make, address, security)
        self._security = security
        self._pems = security.pems
        self.all: list[AnyChannel] = [self._make()]  # calls may still run on the earlier ones

    @property
    def current(self) -> AnyChannel:
        if self._pems != self._security.pems:
            self._pems = self._security.pems
            self.all.append(self._make())
        return self.all[-1]


def is_serving(channel: grpc.Channel, timeout_s: float, security: Security) -> bool:
    stub = health_pb2_grpc.HealthStub(channel)
    try:
        reply = stub.Check(
            health_pb2.HealthCheckRequest(), timeout=timeout_s, metadata=security.metadata
        )
    except grpc.RpcError:
        return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


def _reworded(details: str, address: Address) -> str:
    """grpcio's account of a failed connection, in plainer words. A server's own is left alone."""
    if not details.startswith(("failed to connect", "errors resolving", "DNS resolution")):
        return details
    hint = ""
    if re.search("handshake|ssl|tls|certificate|peer name|hostname verif", details, re.IGNORECASE):
        hint = f": TLS failed ({details.rpartition('last error: ')[2][-200:]})"
    elif re.search("socket closed|reset by peer|end of tcp stream", details, re.IGNORECASE):
        hint = ": it hung up, and may want TLS (--tls-ca) or a client certificate (--tls-cert)"
    return f"cannot connect to {address}{hint}"


def translate(error: Any, address: Address) -> MoesplitError:
    """The exception to raise for a `grpc.RpcError`."""
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"{address} did not answer in time")
    if error.code() in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.NOT_FOUND):
        return MoesplitError(f"{address} is another kind of service; check the port")
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return Unavailable(_reworded(details, address))
    return from_trailers(error.code().value[0], details, error.trailing_metadata() or ())


@contextmanager
def translating(address: Address) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise translate(error, address) from None
