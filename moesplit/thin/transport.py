"""A connected socket, plain or with TLS, that never blocks in a write."""

import select
import socket
import ssl
import time
from collections.abc import Sequence

from moesplit.arrays import Bytes
from moesplit.listening import hang_up

_RECORD_BYTES = 16 << 10  # the most that TLS puts in one


class Transport:
    """Methods raise OSError when the connection is lost, and TimeoutError after `deadline`."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = sock
        self.deadline: float | None = None  # by time.monotonic

    def send(self, parts: Sequence[Bytes]) -> int:
        """How many bytes went. After 0, the next call must start with the same ones."""
        try:
            return self.sock.sendmsg(parts, (), socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0

    def receive(self, into: memoryview, whole: bool = False) -> int:
        """Waits for some bytes, or with `whole` for as many as fit, if that is cheap."""
        if self.deadline is not None:
            self._wait(select.POLLIN)
        flags = socket.MSG_WAITALL if whole and self.deadline is None else 0
        if received := self.sock.recv_into(into, 0, flags):
            return received
        raise ConnectionError("the connection was closed")

    def await_room(self) -> bool:
        """Waits until a write can go on, or until `receive` would not wait, and then says so."""
        return self._wait(select.POLLIN | select.POLLOUT) != select.POLLOUT

    def has_hung_up(self) -> bool:
        """It reads nothing, so any thread may ask."""
        poller = select.poll()
        poller.register(self.sock, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        return bool(poller.poll(0))

    def interrupt(self) -> None:
        hang_up(self.sock)

    def _wait(self, events: int) -> int:
        poller = select.poll()
        poller.register(self.sock, events)
        while self.deadline is None or (left_s := self.deadline - time.monotonic()) > 0:
            if ready := poller.poll(None if self.deadline is None else min(left_s, 3600) * 1000):
                return ready[0][1]
        raise TimeoutError("the deadline has passed")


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
        super().__init__(
            context.wrap_socket(sock, server_name is None, server_hostname=server_name)
        )
        self.sock.setblocking(False)
        self._ahead = b""

    def send(self, parts: Sequence[Bytes]) -> int:
        record = bytearray()  # small parts share one
        for part in parts:
            record += memoryview(part)[: _RECORD_BYTES - len(record)]
        try:
            return self.sock.send(record)
        except (ssl.SSLWantWriteError, ssl.SSLWantReadError):
            return 0

    def receive(self, into: memoryview, whole: bool = False) -> int:
        while not self._decrypt():
            self._wait(select.POLLIN)
        count = min(len(into), len(self._ahead))
        into[:count], self._ahead = memoryview(self._ahead)[:count], self._ahead[count:]
        return count

    def await_room(self) -> bool:
        return bool(self._ahead) or (super().await_room() and self._decrypt())

    def _decrypt(self) -> bool:
        try:
            self._ahead = self._ahead or self.sock.recv(_RECORD_BYTES)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return False
        if not self._ahead:
            raise ConnectionError("the connection was closed")
        return True
