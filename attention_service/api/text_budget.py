"""Bounds the memory of the texts that are being tokenised, or are waiting for that."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from moesplit.errors import Overloaded

MAX_BYTES = 512 << 20
SMALL_BYTES = 32 << 10  # such a message is never refused, and takes milliseconds
_GROWTH = 8  # a message, its text in Python, and its ids


class TextBudget:
    """For any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held_bytes = 0

    @contextmanager
    def holding(self, message_bytes: int) -> Iterator[None]:
        """Raises Overloaded."""
        nbytes = min(_GROWTH * message_bytes, MAX_BYTES // 2) if message_bytes > SMALL_BYTES else 0
        with self._lock:
            if self._held_bytes + nbytes > MAX_BYTES:
                raise Overloaded("too much text is waiting to be tokenised; try again soon")
            self._held_bytes += nbytes
        try:
            yield
        finally:
            with self._lock:
                self._held_bytes -= nbytes
