"""gRPC over a Connection: the client's call and the server's loop."""

import re
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote, unquote

from moesplit.net.address import Address
from moesplit.net.channels import MAX_MESSAGE_BYTES
from moesplit.net.connection_limiter import Permit, Priority
from moesplit.net.http2 import frames
from moesplit.net.http2.connection import Connection, Stream
from moesplit.net.http2.errors import CallError, ProtocolError
from moesplit.net.http2.transport import TlsTransport, Transport
from moesplit.net.security import WRONG_TOKEN, Security
from moesplit.net.sockets import keep_alive

OK = 0
DEADLINE_EXCEEDED = 4
RESOURCE_EXHAUSTED = 8
FAILED_PRECONDITION = 9
UNIMPLEMENTED = 12
INTERNAL = 13
UNAVAILABLE = 14
UNAUTHENTICATED = 16

GREETING_TIMEOUT_S = 5.0  # for a peer to start its first call
# A client notices a broken path this soon. The node's kernel answers however long it computes.
_CLIENT_PATIENCE_S = 2
# A reply lies unread for as long as its client waits for another node, which can be ten minutes.
_SERVER_PATIENCE_S = 900

_INSTANCE = "moesplit-instance"
_ENDED = "the server ended the call"
_CONTENT_TYPE = "application/grpc"
_RESPONSE = {":status": "200", "content-type": _CONTENT_TYPE}
_TIMEOUT_UNITS_S = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


def _code_of(error: OSError) -> int:
    return error.code if isinstance(error, ProtocolError) else frames.NO_ERROR


class ThinCall:
    """The client's end. Methods raise OSError when the call is over."""

    def __init__(
        self, address: Address, method: str, timeout_s: float, instance: str, security: Security
    ) -> None:
        """With `instance`, waits for the server to confirm that it is the one meant."""
        sock = address.connect(timeout_s)
        tls = security.client_context(address)
        keep_alive(sock, _CLIENT_PATIENCE_S)
        transport = (
            TlsTransport(sock, tls, security.server_name(address), timeout_s)
            if tls
            else Transport(sock)
        )
        self.connection = connection = Connection(transport, True, MAX_MESSAGE_BYTES)
        try:
            transport.set_deadline(timeout_s)
            while not (connection.settled and connection.peer_takes_streams):
                connection.poll()
            self.stream = connection.open_stream(1)
            headers = {
                ":method": "POST",
                ":scheme": "https" if tls else "http",
                ":path": method,
                ":authority": "localhost" if address.path else str(address),
                "te": "trailers",
                "content-type": _CONTENT_TYPE,
                **dict(security.metadata),
            }
            connection.send_headers(
                self.stream, headers | ({_INSTANCE: instance} if instance else {})
            )
            while instance and not (self.stream.headers or self.stream.ended):
                connection.poll()
            if self.stream.ended or (self.stream.headers and not self._is_answered_in_grpc()):
                raise self._failure()
            transport.set_deadline(None)
        except OSError as error:
            connection.close(_code_of(error))
            raise

    def send(self, message: bytes) -> None:
        self.connection.send_message(self.stream, message)

    def receive(self) -> bytes:
        try:
            message = self.connection.receive_message(self.stream)
        except CallError:  # a proxy's page of HTML is no message
            if self._is_answered_in_grpc():
                raise
            message = None
        if message is None:
            raise self._failure()
        return message

    def _is_answered_in_grpc(self) -> bool:
        return self.stream.headers.get(":status") == "200"

    def _failure(self) -> CallError:
        headers = self.stream.headers
        status = headers.get("grpc-status", "")
        if re.fullmatch("[0-9]{1,2}", status):
            return CallError(int(status), unquote(headers.get("grpc-message", _ENDED)))
        if headers and not self._is_answered_in_grpc():
            return CallError(UNAVAILABLE, f"the answer has the HTTP status {headers[':status']}")
        return CallError(INTERNAL, _ENDED)

    def has_hung_up(self) -> bool:
        return self.connection.transport.has_hung_up()

    def interrupt(self) -> None:
        """Makes `send` or `receive` fail on another thread."""
        self.connection.transport.interrupt()

    def close(self) -> None:
        self.connection.close()


@dataclass(frozen=True, slots=True)
class Service:
    method: str
    answer: Callable[[Connection, Stream], None]  # each message, until the client is done
    security: Security
    tls: ssl.SSLContext | None = None
    instance: str = ""
    max_message_bytes: int = MAX_MESSAGE_BYTES


def serve_connection(sock: socket.socket, service: Service, permit: Permit) -> None:
    """Answers each message of each call, until the client leaves. Raises OSError if TLS fails."""
    keep_alive(sock, _SERVER_PATIENCE_S)
    transport = (
        TlsTransport(sock, service.tls, None, GREETING_TIMEOUT_S)
        if service.tls
        else Transport(sock)
    )
    transport.set_deadline(GREETING_TIMEOUT_S)
    connection = Connection(transport, False, service.max_message_bytes, permit.charge)
    permit.idle_s = connection.idle_s
    try:
        while True:
            while connection.stream is None:
                connection.poll()
            refusal = _refusal(connection.stream.headers, service)
            if refusal:
                connection.finish(connection.stream, refusal)
            else:
                permit.touch(Priority.AUTHENTICATED)
                _serve_call(connection, connection.stream, service, permit)
    except OSError as error:
        connection.close(_code_of(error))
    finally:
        permit.idle_s = None  # or the cycle keeps the buffers
        transport.close()


def _refusal(headers: dict[str, str], service: Service) -> dict[str, str] | None:
    if not headers.get("content-type", "").startswith(_CONTENT_TYPE):
        return {":status": "415"}
    if headers[":method"] != "POST":
        return {":status": "405", "allow": "POST"}
    if not service.security.accepts(headers.get("authorization", "")):
        return _RESPONSE | _trailers(UNAUTHENTICATED, WRONG_TOKEN)
    if headers.get(":path") != service.method:
        return _RESPONSE | _trailers(UNIMPLEMENTED, f"this port serves only {service.method}")
    if headers.get(_INSTANCE, service.instance) != service.instance:
        return _RESPONSE | _trailers(FAILED_PRECONDITION, "that port belongs to another node")
    return None


def _serve_call(connection: Connection, stream: Stream, service: Service, permit: Permit) -> None:
    transport = connection.transport
    transport.set_deadline(None)
    if not stream.reset:
        connection.send_headers(stream, _RESPONSE)
    timeout = re.fullmatch(r"([0-9]{1,8})([HMSmun])", stream.headers.get("grpc-timeout", ""))
    if timeout:
        transport.set_deadline(int(timeout[1]) * _TIMEOUT_UNITS_S[timeout[2]])
    trailers = _trailers(OK, "")
    try:
        if not stream.reset and connection.await_message(stream):
            permit.touch(Priority.ACTIVE)
            service.answer(connection, stream)
    except CallError as error:
        trailers = _trailers(error.status, str(error))
    except TimeoutError:
        trailers = _trailers(DEADLINE_EXCEEDED, "the deadline has passed")
    transport.set_deadline(None)
    connection.finish(stream, trailers)


def _trailers(status: int, message: str) -> dict[str, str]:
    return {"grpc-status": str(status), "grpc-message": quote(message, safe=" /,;")}
