"""A connected socket, plain or with TLS. Native code moves a plain one's bytes itself."""

import select
import socket
import ssl
from collections.abc import Sequence

from moesplit import _kernels
from moesplit.net.sockets import hang_up

_RECORD_BYTES = 16 << 10  # the most that TLS puts in one


class Transport(_kernels.Transport):
    def __init__(self, sock: socket.socket, in_python: bool = False) -> None:
        """With `in_python`, a subclass has the methods of kernels/net/transport.h."""
        super().__init__(sock.fileno(), in_python)
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = sock

    def has_hung_up(self) -> bool:
        """It reads nothing, so any thread may ask."""
        poller = select.poll()
        poller.register(self.sock, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        return bool(poller.poll(0))

    def interrupt(self) -> None:
        hang_up(self.sock)

    def close(self) -> None:
        self.detach()
        self.sock.close()


class TlsTransport(Transport):
    """Decrypts a little ahead, since bytes on the socket need not be a whole record."""

    def __init__(
        self,
        sock: socket.socket,
        context: ssl.SSLContext,
        server_name: str | None,
        timeout_s: float,
    ) -> None:
        """Without a server's name, this end is the server."""
        sock.settimeout(timeout_s)
        wrapped = context.wrap_socket(sock, server_name is None, server_hostname=server_name)
        if server_name and wrapped.selected_alpn_protocol() != "h2":
            wrapped.close()
            raise ConnectionError("the server has TLS, but does not offer HTTP/2")
        super().__init__(wrapped, in_python=True)
        self.sock.setblocking(False)
        self._ahead = b""

    def send(self, parts: Sequence[memoryview]) -> int:
        record = bytearray()  # small parts share one
        for part in parts:
            record += part[: _RECORD_BYTES - len(record)]
        try:
            return self.sock.send(record)
        except (ssl.SSLWantWriteError, ssl.SSLWantReadError):
            return 0

    def receive(self, into: memoryview) -> int:
        while not self._decrypt():
            self.wait(select.POLLIN)
        count = min(len(into), len(self._ahead))
        into[:count] = memoryview(self._ahead)[:count]
        self._ahead = self._ahead[count:]
        return count

    def await_room(self) -> bool:
        if self._ahead:
            return True
        return self.wait(select.POLLIN | select.POLLOUT) != select.POLLOUT and self._decrypt()

    def _decrypt(self) -> bool:
        try:
            self._ahead = self._ahead or self.sock.recv(_RECORD_BYTES)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return False
        if not self._ahead:
            raise ConnectionError("the connection was closed")
        return True
