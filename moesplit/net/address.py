"""Where a service listens: `host:port` or `unix:PATH`."""

import errno
import ipaddress
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from moesplit.errors import MoesplitError

LOOPBACK = "127.0.0.1"
_BACKLOG = 1024
_MAX_PATH_BYTES = 103  # the least that any system allows


@dataclass(frozen=True, slots=True)
class Address:
    host: str = ""
    port: int = 0  # when listening, 0 takes a free one
    path: str = ""  # set instead for a unix socket
    resolved_from: str = field(default="", compare=False)  # the name that TLS expects

    @classmethod
    def parse(cls, text: str, default_host: str = LOOPBACK) -> "Address":
        text = text.strip()
        path = text.removeprefix("unix:").removeprefix("//")
        if text.startswith("unix:") and path:
            return cls(path=str(Path(path).absolute()))
        host, colon, port = text.rpartition(":")
        if not (colon and port.isdecimal() and int(port) < 65536) or {"/", ","} & set(host):
            raise MoesplitError(f"{text!r} is not an address; write HOST:PORT or unix:PATH")
        return cls(host.strip("[]") or default_host, int(port))

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.is_ip and ipaddress.ip_address(self.host).is_unspecified

    @property
    def is_ip(self) -> bool:
        try:
            return bool(ipaddress.ip_address(self.host))
        except ValueError:
            return False

    @property
    def is_loopback(self) -> bool:
        """A unix socket counts too."""
        if self.is_ip:
            return ipaddress.ip_address(self.host).is_loopback
        return bool(self.path) or self.host == "localhost"

    def is_on_this_host(self) -> bool:
        if self.is_loopback:
            return True
        try:  # connecting a datagram socket only asks for the route, and sends nothing
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((self.host, self.port))
                return bool(probe.getsockname()[0] == probe.getpeername()[0])
        except OSError:
            return False

    def bound_to(self, listener: socket.socket) -> "Address":
        """This address with the port that the listener was given."""
        return self if self.path else Address(self.host, listener.getsockname()[1])

    def connect(self, timeout_s: float) -> socket.socket:
        if not self.path:
            return socket.create_connection((self.host, self.port), timeout_s)
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout_s)
            connection.connect(self.path)
        except OSError:
            connection.close()
            raise
        return connection

    def listen(self, flag: str = "") -> socket.socket:
        try:
            if self.path:
                self._remove_stale_socket()
                return socket.create_server(self.path, family=socket.AF_UNIX, backlog=_BACKLOG)
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            return socket.create_server((self.host, self.port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                cause = "it is already in use; stop what is using it, or choose another"
                cause += f" with {flag}" if flag else ""
            else:
                cause = (error.strerror or str(error)).partition(" (while")[0]
            raise MoesplitError(f"cannot listen on {self}: {cause}") from None
        except (TypeError, UnicodeError):
            raise MoesplitError(f"cannot listen on {self}: that is not a host name") from None

    def claim(self) -> "Address":
        """Checks that nobody listens here, and picks the port if it is 0."""
        with self.listen("--listen") as listener:
            return self.bound_to(listener)

    def _remove_stale_socket(self) -> None:
        if len(os.fsencode(self.path)) > _MAX_PATH_BYTES:
            raise OSError(f"a socket's path can have at most {_MAX_PATH_BYTES} bytes")
        if Path(self.path).is_socket():
            try:
                self.connect(timeout_s=1).close()
            except ConnectionRefusedError:
                Path(self.path).unlink()
