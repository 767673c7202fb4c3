"""The state of one HTTP/2 stream, and the bytes that have arrived on it."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Stream:
    id: int
    send_window: int
    receive_window: int
    allocate: Callable[[int, int], memoryview]  # a buffer of this size, in place of one of that
    headers: dict[str, str] = field(default_factory=dict)  # the peer's, with its trailers
    ended: bool = False  # the peer will send no more
    reset: bool = False  # and neither may we
    buffer: memoryview = field(default_factory=lambda: memoryview(b""))
    start: int = 0  # buffer[start:end] has arrived and is unread
    end: int = 0
    owed: int = 0  # read, and not yet given back to the peer's window

    def room(self, size: int) -> memoryview:
        """Where the next bytes go. The caller then advances `end`."""
        if self.start == self.end:
            self.start = self.end = 0
        if self.end + size > len(self.buffer):
            unread = self.end - self.start
            buffer = self.buffer
            if unread + size > len(buffer) // 2:
                buffer = self.allocate(2 * (unread + size), len(buffer))
            buffer[:unread] = self.buffer[self.start : self.end]
            self.buffer, self.start, self.end = buffer, 0, unread
        return self.buffer[self.end : self.end + size]
