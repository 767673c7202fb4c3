"""Turns tokens' bytes into text that is safe to send: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = ""  # by this stop string
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # might be the start of a stop string

    def feed(self, spelling: bytes, flush: bool = False) -> str:
        """Returns the text that is now certain. With `flush`, nothing is held back."""
        text = self._held + self._decoder.decode(spelling, final=flush)
        self._held = ""
        found = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if found:
            at, self.stopped = min(found)
            return text[:at]
        if self._stops and not flush:
            for at in range(len(text)):
                if any(stop.startswith(text[at:]) for stop in self._stops):
                    text, self._held = text[:at], text[at:]
                    break
        return text
