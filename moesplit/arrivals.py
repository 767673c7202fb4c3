"""Bounds the calls on a grpcio port that wait for a message.

grpcio gathers a whole message before it shows any of it, so each such call may hold as much as the
largest message, and one that has sent nothing looks the same as one that lacks a single byte.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moesplit.seats import Seat, Seats

MOST = 32  # at one time; each holds a thread
SLOW_S, DEADLINE_S = 0.25, 10.0


class Arrivals:
    def __init__(self, most_slow: int) -> None:
        self._most_slow, self._seats = most_slow, Seats(MOST)
        self._lock = threading.Lock()
        self._waiting: dict[Seat, bool] = {}  # oldest first, and whether the deadline holds for it

    @contextmanager
    def awaiting(self, cancel: Callable[[], object], is_due: bool) -> Iterator[None]:
        """`is_due` unless the client may take its time, as on a stream of requests."""
        with self._seats.take(cancel) as seat:
            with self._lock:
                self._waiting[seat] = is_due
            try:
                yield
            finally:
                with self._lock:
                    self._waiting.pop(seat, None)

    def sweep_until(self, stopped: threading.Event) -> None:
        while not stopped.wait(SLOW_S / 2):
            now = time.monotonic()
            with self._lock:
                slow = [seat for seat in self._waiting if now - seat.used_at > SLOW_S]
                for newer, seat in enumerate(reversed(slow)):
                    is_late = self._waiting[seat] and now - seat.used_at > DEADLINE_S
                    if is_late or newer >= self._most_slow:
                        del self._waiting[seat]
                        seat.eject()
