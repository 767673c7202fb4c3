"""Accepts connections, each on a thread of its own, for as many as there are seats."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from moesplit.net.connection_limiter import Seat, Seats

log = logging.getLogger(__name__)


def hang_up(sock: socket.socket) -> None:
    """Makes a call that is waiting on another thread fail. TLS is left alone, as it is not ours."""
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)


@contextmanager
def accepting(
    listener: socket.socket, seats: Seats, serve: Callable[[socket.socket, Seat], None]
) -> Iterator[None]:
    closed = threading.Event()

    def run(connection: socket.socket, twin: socket.socket, seat: Seat) -> None:
        with connection, twin, seat, suppress(OSError):
            serve(connection, seat)

    def accept() -> None:
        while not closed.is_set():
            try:
                with ExitStack() as held:
                    connection = held.enter_context(listener.accept()[0])
                    # Starting TLS takes the descriptor from the original.
                    twin = held.enter_context(connection.dup())
                    seat = held.enter_context(seats.take(partial(hang_up, twin)))
                    threading.Thread(target=run, args=(connection, twin, seat), daemon=True).start()
                    held.pop_all()
            except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
                if not closed.is_set():
                    log.warning("cannot accept a connection: %s", error)
                    time.sleep(0.1)

    threading.Thread(target=accept, name="accept", daemon=True).start()
    try:
        yield
    finally:
        closed.set()
        hang_up(listener)
