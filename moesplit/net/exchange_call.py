"""Opens an Exchange call to an expert node, on its thin listener if that can be reached."""

import logging
import threading
from dataclasses import replace
from queue import SimpleQueue
from typing import Protocol

import grpc

from moesplit.errors import MoesplitError
from moesplit.net import channels
from moesplit.net.address import LOOPBACK, Address
from moesplit.net.http2.calls import ThinCall
from moesplit.net.security import Security
from moesplit.v1.experts_pb2 import DescribeResponse
from moesplit.wire import exchange

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 2.0


class ExchangeCall(Protocol):
    """`send` and `receive` raise OSError when the call is over."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def has_hung_up(self) -> bool:
        """Any thread may ask."""

    def interrupt(self) -> None:
        """Makes `send` or `receive` fail on another thread."""

    def close(self) -> None: ...


class GrpcioCall:
    """An ExchangeCall through grpcio."""

    def __init__(self, channel: grpc.Channel, address: Address, security: Security) -> None:
        self._address = address
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            exchange.METHOD
        )
        self._responses = method(iter(self._requests.get, None), metadata=security.metadata)
        self._ended = threading.Event()
        if not self._responses.add_callback(self._ended.set):
            self._ended.set()

    def send(self, message: bytes) -> None:
        self._requests.put(message)

    def receive(self) -> bytes:
        try:
            return next(self._responses)
        except grpc.RpcError as error:
            raise ConnectionError(str(channels.translate(error, self._address))) from None
        except StopIteration:
            raise ConnectionError("the server ended the call") from None

    def has_hung_up(self) -> bool:
        return self._ended.is_set()

    def interrupt(self) -> None:
        self._responses.cancel()

    def close(self) -> None:
        self._requests.put(None)
        self._responses.cancel()


def open_exchange(
    channel: grpc.Channel, address: Address, node: DescribeResponse, security: Security
) -> ExchangeCall:
    """`node` is what `address` said of itself."""
    try:
        thin = Address.parse(node.stream_address, default_host=address.host or LOOPBACK)
        thin = replace(thin, resolved_from=address.resolved_from or address.host)
        return ThinCall(thin, exchange.METHOD, _CONNECT_TIMEOUT_S, node.instance_id, security)
    except (OSError, MoesplitError) as error:
        log.warning(
            "cannot reach the stream port %r of %s (%s), so every layer takes a slower round "
            "trip; give the node a --stream-listen address that is open from here",
            node.stream_address,
            address,
            error,
        )
        return GrpcioCall(channel, address, security)
