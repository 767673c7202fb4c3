"""Text that is still arriving, for parsers that are written as if it were all there.

A parser is a generator. It yields when the next character decides, and is resumed with more text.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

_BLANKS = re.compile(r"\s*")


@lru_cache(256)
def _first_characters(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join({re.escape(word[0]) for word in words}) or "(?!)")


class Scanner:
    """Where a method returns text, the empty string means that there was none."""

    def __init__(self) -> None:
        self.has_ended = False
        self.is_cut = False  # by a limit, so the model may have meant to go on
        self._earlier: list[str] = []
        self._earlier_length = 0
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        if self._at:
            self._earlier.append(self._text[: self._at])
            self._earlier_length += self._at
        self._text = self._text[self._at :] + text
        self._at = 0

    @property
    def position(self) -> int:
        return self._earlier_length + self._at

    def seek(self, position: int) -> None:
        """To any position in the text that has arrived."""
        pieces = [self._text]
        while position < self._earlier_length:
            pieces.append(self._earlier.pop())
            self._earlier_length -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._at = position - self._earlier_length

    def since(self, position: int) -> str:
        length = self.position - position
        self.seek(position)
        self._at += length
        return self._text[self._at - length : self._at]

    def peek(self, count: int = 1) -> Parsing[str]:
        while len(self._text) - self._at < count and not self.has_ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, *words: str) -> Parsing[str]:
        """The longest of them that comes next."""
        while not self.has_ended and any(map(self._may_become, words)):
            yield
        found = (word for word in words if self._text.startswith(word, self._at))
        return max(found, key=len, default="")

    def take(self, *words: str) -> Parsing[str]:
        word = yield from self.sees(*words)
        self._at += len(word)
        return word

    def take_run(self, *words: str) -> Parsing[list[str]]:
        """As many of them as follow, each with any blanks before it."""
        taken: list[str] = []
        while True:
            start = self.position
            yield from self.skip_blanks()
            word = yield from self.take(*words)
            if not word:
                self.seek(start)
                return taken
            taken.append(word)

    def span(self, characters: re.Pattern[str]) -> Parsing[str]:
        """The pattern is a class of characters with a star."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            assert match
            pieces.append(match[0])
            self._at = match.end()
            if self._at < len(self._text) or self.has_ended:
                return "".join(pieces)
            yield

    def skip_blanks(self) -> Parsing[str]:
        """Returns the character after them."""
        yield from self.span(_BLANKS)
        return (yield from self.peek())

    def until(self, words: tuple[str, ...], sink: Sink) -> Parsing[str]:
        """Passes text on as it comes, and stops before the first of the words, which it returns."""
        candidates = _first_characters(words)
        while True:
            candidate = candidates.search(self._text, self._at)
            self._pass(candidate.start() if candidate else len(self._text), sink)
            if candidate:
                word = yield from self.sees(*words)
                if word:
                    return word
                self._pass(self._at + 1, sink)
            elif self.has_ended:
                return ""
            else:
                yield

    def _pass(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end

    def _may_become(self, word: str) -> bool:
        is_longer = len(word) > len(self._text) - self._at
        return is_longer and word.startswith(self._text[self._at :])


def ignore(text: str) -> None:
    """A sink."""
