"""Bounds the calls on a grpcio port that wait for a message.

grpcio gathers a whole message before it shows any of it, so each such call may hold as much as the
largest message, and one that has sent nothing looks the same as one that lacks a single byte.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from moesplit.net.connection_limiter import Seat, Seats

MOST = 32  # each holds a thread; with fewer, a burst of good calls would displace its own
SLOW_S, DEADLINE_S = 0.25, 10.0


def _trim_heap() -> None:
    """glibc keeps what a cancelled call frees, in an arena that the next call may not use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class Arrivals:
    def __init__(self, most_slow: int = MOST, seated: Mapping[str, Seats] | None = None) -> None:
        """`seated` has the methods whose handlers take a seat before the first message."""
        self.seated = seated or {}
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
        ejected, swept = 0, False
        while not stopped.wait(SLOW_S / 2):
            before, ejected = ejected, sum(s.ejected for s in (self._seats, *self.seated.values()))
            if swept or ejected != before:
                _trim_heap()
            swept = self._sweep() or ejected != before  # their memory is free by the next round

    def _sweep(self) -> bool:
        """Says whether it has cancelled a call."""
        with self._lock:
            now, count = time.monotonic(), len(self._waiting)
            slow = [seat for seat in self._waiting if now - seat.used_at > SLOW_S]
            for newer, seat in enumerate(reversed(slow)):
                is_late = self._waiting[seat] and now - seat.used_at > DEADLINE_S
                if is_late or newer >= self._most_slow:
                    del self._waiting[seat]
                    seat.eject()
            return len(self._waiting) < count
