"""Accepts connections, each on a thread of its own, and ends those whose peer is gone."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from moesplit.host import process
from moesplit.net.connection_limiter import ConnectionLimiter, Permit

log = logging.getLogger(__name__)

_PROBE_S = 10  # often enough that a firewall remembers an idle connection


def hang_up(sock: socket.socket) -> None:
    """Makes a call that is waiting on another thread fail. TLS is left alone, as it is not ours."""
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


def keep_alive(connection: socket.socket, patience_s: int) -> None:
    """Ends a TCP connection whose other end acknowledges nothing for so long, even an idle one.

    That includes one that is alive, but leaves what we send unread.
    """
    if connection.family == socket.AF_UNIX:
        return
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    interval_s = min(max(1, patience_s // 3), _PROBE_S)
    options = {"TCP_KEEPIDLE": interval_s, "TCP_KEEPINTVL": interval_s}
    for name, value in (options | {"TCP_USER_TIMEOUT": patience_s * 1000}).items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@contextmanager
def accepting(
    listener: socket.socket,
    limiter: ConnectionLimiter,
    serve: Callable[[socket.socket, Permit], None],
) -> Iterator[None]:
    closed = threading.Event()

    def run(connection: socket.socket, twin: socket.socket, permit: Permit) -> None:
        with connection, twin, permit, suppress(OSError):
            serve(connection, permit)

    def accept() -> None:
        while not closed.is_set():
            try:
                with ExitStack() as held:
                    connection = held.enter_context(listener.accept()[0])
                    # Starting TLS takes the descriptor from the original.
                    twin = held.enter_context(connection.dup())
                    permit = held.enter_context(limiter.acquire(partial(hang_up, twin)))
                    threading.Thread(
                        target=run, args=(connection, twin, permit), daemon=True
                    ).start()
                    held.pop_all()
            except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
                if not closed.is_set():
                    log.warning("cannot accept a connection: %s", error)
                    time.sleep(0.1)

    process.vital_thread("accept", accept).start()
    try:
        yield
    finally:
        closed.set()
        hang_up(listener)
