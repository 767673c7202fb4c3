"""The thin end: one bidirectional gRPC call, carried by the thread that computes.

grpcio hands every message from thread to thread, which costs several hundred microseconds for a
round trip. This has no threads of its own, and speaks to grpcio at the other end just as well.
"""

import re
import socket
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote, unquote

from moesplit import http2
from moesplit.address import Address
from moesplit.arrays import Bytes
from moesplit.rpc import MAX_MESSAGE_BYTES

OK, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 0, 4, 8, 9
UNIMPLEMENTED, INTERNAL = 12, 13

_PREFIX = struct.Struct(">BI")  # compressed, length
_INSTANCE = "moesplit-instance"
_CONTENT_TYPE = "application/grpc"
_TIMEOUT_UNITS_S = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


class CallError(ConnectionError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _send(connection: http2.Connection, stream: http2.Stream, parts: Sequence[Bytes]) -> None:
    size = sum(map(len, parts))
    connection.send_data(stream, (_PREFIX.pack(0, size), *parts), size + 5)


def _receive(connection: http2.Connection, stream: http2.Stream) -> memoryview | None:
    """The next message, valid until the connection is next used. None once the peer is done."""
    while True:
        unread = stream.end - stream.start
        if unread >= 5:
            compressed, size = _PREFIX.unpack_from(stream.buffer, stream.start)
            if compressed:
                raise CallError(UNIMPLEMENTED, "compressed messages are not supported here")
            if size > MAX_MESSAGE_BYTES:
                raise CallError(
                    RESOURCE_EXHAUSTED,
                    f"a message has {size} bytes; the limit is {MAX_MESSAGE_BYTES}",
                )
            if unread >= size + 5:
                return connection.consume(stream, size + 5)[5:]
        if stream.ended:
            if unread and not stream.reset:
                raise CallError(INTERNAL, "the stream ended inside a message")
            return None
        if data := connection.receive(None if unread else stream):
            if len(data) >= 5 and _PREFIX.unpack_from(data) == (0, len(data) - 5):
                return data[5:]
            connection.put_back(stream, data)


class ThinCall:
    """The client's end. Methods raise OSError when the call is over."""

    def __init__(self, address: Address, method: str, timeout_s: float, instance: str = "") -> None:
        """With `instance`, waits for the server to confirm that it is the one meant."""
        sock = address.connect(timeout_s)
        self._connection = connection = http2.Connection(sock, True, MAX_MESSAGE_BYTES)
        try:
            connection.deadline = time.monotonic() + timeout_s
            while not connection.settled:
                connection.receive()
            self._stream = connection.open_stream()
            headers = {
                ":method": "POST",
                ":scheme": "http",
                ":path": method,
                ":authority": "localhost" if address.path else str(address),
                "te": "trailers",
                "content-type": _CONTENT_TYPE,
            }
            connection.send_headers(
                self._stream, headers | ({_INSTANCE: instance} if instance else {})
            )
            while instance and not (self._stream.headers or self._stream.ended):
                connection.receive()
            if self._stream.ended:
                self.receive()  # raises its status
            connection.deadline = None
        except OSError:
            connection.close()
            raise

    def send(self, parts: Sequence[Bytes]) -> None:
        _send(self._connection, self._stream, parts)

    def receive(self) -> memoryview:
        """The next message, which is valid until the next call."""
        message = _receive(self._connection, self._stream)
        if message is None:
            status = self._stream.headers.get("grpc-status", "")
            reason = unquote(self._stream.headers.get("grpc-message", "the server ended the call"))
            raise CallError(int(status) if status.isdecimal() else INTERNAL, reason)
        return message

    def await_hangup(self, timeout_s: float) -> bool:
        return self._connection.await_hangup(timeout_s)

    def interrupt(self) -> None:
        """Makes `send` or `receive` fail on another thread."""
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()


@dataclass(frozen=True, slots=True)
class Service:
    method: str
    handle: Callable[[memoryview], Sequence[Bytes]]
    instance: str = ""


def serve_connection(sock: socket.socket, service: Service) -> None:
    """Answers each message of each call, until the client leaves."""
    connection = http2.Connection(sock, False, MAX_MESSAGE_BYTES)
    try:
        while True:
            while connection.stream is None:
                connection.receive()
            _serve_call(connection, connection.stream, service)
    except OSError as error:
        broke_rules = isinstance(error, http2.ProtocolError)
        connection.close(http2.PROTOCOL_ERROR if broke_rules else http2.NO_ERROR)
    finally:
        sock.close()


def _serve_call(connection: http2.Connection, stream: http2.Stream, service: Service) -> None:
    headers = {":status": "200", "content-type": _CONTENT_TYPE}
    if not stream.headers.get("content-type", "").startswith(_CONTENT_TYPE):
        connection.finish(stream, {":status": "415"})
        return
    if stream.headers.get(":path") != service.method:
        refusal = _trailers(UNIMPLEMENTED, f"this port serves only {service.method}")
        connection.finish(stream, headers | refusal)
        return
    if stream.headers.get(_INSTANCE, service.instance) != service.instance:
        refusal = _trailers(FAILED_PRECONDITION, "that port belongs to another node")
        connection.finish(stream, headers | refusal)
        return
    if not stream.reset:
        connection.send_headers(stream, headers)
    if timeout := re.fullmatch(r"([0-9]{1,8})([HMSmun])", stream.headers.get("grpc-timeout", "")):
        connection.deadline = time.monotonic() + int(timeout[1]) * _TIMEOUT_UNITS_S[timeout[2]]
    trailers = _trailers(OK, "")
    try:
        while not stream.reset and (message := _receive(connection, stream)) is not None:
            _send(connection, stream, service.handle(message))
    except CallError as error:
        trailers = _trailers(error.status, str(error))
    except TimeoutError:
        trailers = _trailers(DEADLINE_EXCEEDED, "the deadline has passed")
    connection.deadline = None
    connection.finish(stream, trailers)


def _trailers(status: int, message: str) -> dict[str, str]:
    return {"grpc-status": str(status), "grpc-message": quote(message, safe=" /,;")}
