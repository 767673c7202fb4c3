"""Finds stop strings in text as it streams."""

from collections.abc import Sequence


class StopFinder:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = ""  # by this stop string
        self._stops = stops
        self._held = ""  # might be the start of one

    def feed(self, text: str, flush: bool = False) -> str:
        """Returns the text that is now certain. With `flush`, nothing is held back."""
        text = self._held + text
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
