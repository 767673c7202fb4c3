"""Turns tokens' bytes into text that is safe to send: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence

from moesplit.text.stops import StopFinder


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = StopFinder(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def stopped(self) -> str:
        return self._stops.stopped

    def look_for(self, stops: Sequence[str]) -> None:
        """From now on, in a stream that had none."""
        self._stops = StopFinder(stops)

    def feed(self, spelling: bytes, flush: bool = False) -> str:
        """Returns the text that is now certain. With `flush`, nothing is held back."""
        return self._stops.feed(self._decoder.decode(spelling, final=flush), flush)
