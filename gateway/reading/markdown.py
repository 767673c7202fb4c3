"""Follows prose as it is written, to tell a marker that it mentions from one that counts."""

_FENCE = "```"


class Markdown:
    def __init__(self) -> None:
        self.last = ""  # character
        self._line_start = ""  # the first few characters that are not blank
        self._backticks = 0  # in this line
        self._is_fenced = False

    def add(self, text: str) -> None:
        *ended, begun = text.split("\n")
        for line in ended:
            self._extend(line)
            self._is_fenced ^= self._line_start == _FENCE and self._backticks < 2 * len(_FENCE)
            self._line_start = ""
            self._backticks = 0
        self._extend(begun)
        self.last = text[-1:] or self.last

    @property
    def is_at_line_start(self) -> bool:
        return self.last in ("", "\n")

    @property
    def is_in_code(self) -> bool:
        if self._line_start == _FENCE and self._is_fenced:  # the closing one
            return False
        return self._is_fenced or self._backticks % 2 == 1

    @property
    def is_after_word(self) -> bool:
        """And a space, in the same line."""
        return self.last == " " and bool(self._line_start)

    def _extend(self, text: str) -> None:
        self._line_start = (self._line_start + text).lstrip()[: len(_FENCE)]
        self._backticks += text.count("`")
