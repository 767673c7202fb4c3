"""Follows prose as it is written, to tell a marker that it mentions from one that counts."""

import re

_FENCE = re.compile(r"(`{3,})[^`]*$|(~{3,})")
_KEPT = 200  # characters of a line. One that is longer is judged by its end


class Markdown:
    def __init__(self) -> None:
        self.last = ""  # character
        self._line = ""  # without its indentation
        self._backticks = 0  # in this line
        self._fence = ""  # that is open

    def add(self, text: str) -> None:
        *ended, begun = text.split("\n")
        for line in ended:
            self._extend(line)
            self._end_line()
        self._extend(begun)
        self.last = text[-1:] or self.last

    @property
    def is_at_line_start(self) -> bool:
        return self.last in ("", "\n")

    @property
    def is_line_blank(self) -> bool:
        return not self._line

    @property
    def is_fenced(self) -> bool:
        return bool(self._fence) and not self._closes_fence

    @property
    def is_in_code(self) -> bool:
        return self.is_fenced or (self._backticks % 2 == 1 and not self._fence)

    @property
    def is_after_word(self) -> bool:
        """And a space, in the same line."""
        return self.last == " " and not self.is_line_blank

    @property
    def opening_quote(self) -> str:
        """The last character, if that opens a quotation."""
        quote = self.last
        if quote == "'":
            return quote if self._line[-2:-1] in ("", " ", "(") else ""
        is_odd = quote in ("`", '"') and self._line.count(quote) % 2 == 1
        return quote if is_odd and not self._line.endswith("```") else ""

    @property
    def _closes_fence(self) -> bool:
        return self._line.rstrip().endswith(self._fence)

    def _extend(self, text: str) -> None:
        self._line = (self._line + text).lstrip()[-_KEPT:]
        self._backticks += text.count("`")

    def _end_line(self) -> None:
        if self._fence:
            self._fence = "" if self._closes_fence else self._fence
        elif opening := _FENCE.match(self._line):
            self._fence = opening[1] or opening[2]
        self._line = ""
        self._backticks = 0
