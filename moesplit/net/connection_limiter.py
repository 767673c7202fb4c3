"""Bounds the connections or calls that a listener serves, and the memory that they take.

At a limit, the peer that has done least is evicted, rather than the newcomer turned away. So idle
or slow peers cannot keep others out, and go before one that is doing work.
"""

import resource
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

_SMALL_BYTES = 1 << 16  # what a peer may hold without being evicted for it
SLOW_S = 0.25
MAX_CONNECTIONS = 4096


def connection_limit() -> int:
    """For a main port. It leaves half of the descriptors to the other ports and to files."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, descriptors // 2) if descriptors > 0 else MAX_CONNECTIONS


class Priority(IntEnum):
    CONNECTED = 0
    AUTHENTICATED = 1  # it has started a call, with the token if there is one
    ACTIVE = 2  # it has sent a whole message


@dataclass(eq=False, slots=True)
class Permit:
    """One peer's place within a limit. Leaving its `with` block releases it."""

    _limiter: "ConnectionLimiter"
    cancel: Callable[[], object]  # makes its thread stop, without waiting for that
    timeout_s: float | None = None  # `sweep` evicts it when it has been idle for so long
    priority: Priority = Priority.CONNECTED
    used_at: float = field(default_factory=time.monotonic)
    nbytes: int = 0
    idle_s: Callable[[], float] | None = None  # for a peer that native code serves

    @property
    def last_active_at(self) -> float:
        idle_s = self.idle_s
        return max(self.used_at, time.monotonic() - idle_s()) if idle_s else self.used_at

    def touch(self, priority: Priority = Priority.ACTIVE) -> None:
        self.priority = max(self.priority, priority)
        self.used_at = time.monotonic()

    def charge(self, nbytes: int) -> None:
        """For memory that it is about to take. Raises ConnectionAbortedError if it is evicted."""
        self._limiter.charge(self, nbytes)

    def release(self) -> None:
        self._limiter.release(self)

    def __enter__(self) -> "Permit":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class ConnectionLimiter:
    def __init__(self, max_peers: int, max_bytes: int = 0, max_slow: int | None = None) -> None:
        """`sweep` leaves at most `max_slow` peers that have been idle for over SLOW_S."""
        self.evictions = 0
        self._max_peers = max_peers
        self._max_bytes = max_bytes
        self._max_slow = max_peers if max_slow is None else max_slow
        self._lock = threading.Lock()
        self._permits: set[Permit] = set()

    def __len__(self) -> int:
        return len(self._permits)

    def acquire(self, cancel: Callable[[], object], timeout_s: float | None = None) -> Permit:
        permit = Permit(self, cancel, timeout_s)
        with self._lock:
            if len(self._permits) >= self._max_peers:
                self._evict_least(list(self._permits))
            self._permits.add(permit)
        return permit

    def release(self, permit: Permit) -> None:
        with self._lock:
            self._permits.discard(permit)

    def charge(self, permit: Permit, nbytes: int) -> None:
        with self._lock:
            permit.nbytes += nbytes
            while permit in self._permits and self._held_bytes() > self._max_bytes:
                large = [each for each in self._permits if each.nbytes > _SMALL_BYTES]
                # One that has done no work yet cannot push out one that has.
                rivals = [each for each in large if each.priority <= permit.priority]
                if not rivals:
                    break
                others = [each for each in rivals if each is not permit]
                self._evict_least(others or [permit])
            if permit not in self._permits:
                raise ConnectionAbortedError("there is no memory left for this connection")

    def sweep(self) -> None:
        """Evicts the slow peers that are past their timeout, or too many."""
        with self._lock:
            now = time.monotonic()
            idle_s = {permit: now - permit.last_active_at for permit in self._permits}
            slow = [permit for permit in self._permits if idle_s[permit] > SLOW_S]
            for rank, permit in enumerate(sorted(slow, key=idle_s.__getitem__)):
                is_late = permit.timeout_s is not None and idle_s[permit] > permit.timeout_s
                if is_late or rank >= self._max_slow:
                    self._evict(permit)

    def _held_bytes(self) -> int:
        return sum(permit.nbytes for permit in self._permits)

    def _evict_least(self, permits: list[Permit]) -> None:
        self._evict(min(permits, key=lambda each: (each.priority, each.last_active_at)))

    def _evict(self, permit: Permit) -> None:
        self._permits.remove(permit)
        self.evictions += 1
        permit.cancel()
