"""The nodes that have announced themselves."""

import threading
import time
from collections.abc import Container

from moesplit.errors import Overloaded
from moesplit.net.address import Address

LEASE_S = 10.0
# After a restart they all call within this time. The first must not be given every expert.
_GATHERING_S = 1.5


class Joiners:
    """For any thread."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._heard_at: dict[Address, float] = {}
        self._first_heard_at: float | None = None
        self._lock = threading.Lock()

    def add(self, address: Address) -> None:
        with self._lock:
            if address not in self._heard_at and len(self._heard_at) >= self._most:
                raise Overloaded(f"{self._most} nodes have joined already")
            self._heard_at[address] = time.monotonic()
            self._first_heard_at = self._first_heard_at or time.monotonic()

    def addresses(self, in_touch: Container[Address]) -> list[Address]:
        """One that answers stays, even if its calls no longer arrive."""
        now = time.monotonic()
        with self._lock:
            self._heard_at = {
                address: now if address in in_touch else heard_at
                for address, heard_at in self._heard_at.items()
                if address in in_touch or heard_at > now - LEASE_S
            }
            has_gathered = now >= (self._first_heard_at or now) + _GATHERING_S
            return list(self._heard_at) if has_gathered else []
