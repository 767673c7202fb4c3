"""Bounds how many peers a listener serves, and the memory that they take.

When there is no room, the peer with the least standing is thrown out rather than the newcomer
turned away. So idle or slow peers cannot keep others out, and go before one that is doing work.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

_SMALL_BYTES = 1 << 16  # what a peer may hold without being thrown out for it


class Standing(IntEnum):
    STRANGER = 0
    ADMITTED = 1  # it has started a call, with the token if there is one
    SERVED = 2  # it has sent a whole message


@dataclass(eq=False, slots=True)
class Seat:
    _seats: "Seats"
    eject: Callable[[], object]  # makes its thread stop, without waiting for that
    standing: Standing = Standing.STRANGER
    used_at: float = field(default_factory=time.monotonic)
    nbytes: int = 0
    idle_s: Callable[[], float] | None = None  # for a peer that native code serves

    @property
    def last_active_at(self) -> float:
        idle_s = self.idle_s
        return max(self.used_at, time.monotonic() - idle_s()) if idle_s else self.used_at

    def touch(self, standing: Standing = Standing.SERVED) -> None:
        self.standing, self.used_at = max(self.standing, standing), time.monotonic()

    def charge(self, nbytes: int) -> None:
        """For memory that it is about to take."""
        self._seats.charge(self, nbytes)

    def __enter__(self) -> "Seat":
        return self

    def __exit__(self, *exception: object) -> None:
        self._seats.leave(self)


class Seats:
    def __init__(self, count: int, nbytes: int = 0) -> None:
        self.ejected = 0
        self._count, self._nbytes = count, nbytes
        self._lock = threading.Lock()
        self._taken: set[Seat] = set()

    def __len__(self) -> int:
        return len(self._taken)

    def take(self, eject: Callable[[], object]) -> Seat:
        with self._lock:
            if len(self._taken) >= self._count:
                self._eject_one(list(self._taken))
            self._taken.add(seat := Seat(self, eject))
        return seat

    def charge(self, seat: Seat, nbytes: int) -> None:
        with self._lock:
            seat.nbytes += nbytes
            while sum(each.nbytes for each in self._taken) > self._nbytes:
                # One that has done no work yet cannot push out one that has.
                others = [
                    each
                    for each in self._taken
                    if each is not seat
                    and each.nbytes > _SMALL_BYTES
                    and each.standing <= seat.standing
                ]
                if seat not in self._taken or not (others or seat.nbytes > _SMALL_BYTES):
                    break
                self._eject_one(others or [seat])
            if seat not in self._taken:
                raise ConnectionAbortedError("there is no memory left for this connection")

    def leave(self, seat: Seat) -> None:
        with self._lock:
            self._taken.discard(seat)

    def _eject_one(self, seats: list[Seat]) -> None:
        seat = min(seats, key=lambda each: (each.standing, each.last_active_at))
        self._taken.remove(seat)
        self.ejected += 1
        seat.eject()
