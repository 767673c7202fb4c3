"""Finds the spellings of special tokens in text."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby

# In every tag of DeepSeek-V3.2's tool calls.
DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"

_MAX_NESTING = 32
_WINDOW = 1 << 12


def _nested(spellings: list[str], depth: int = 0) -> str:
    """Of sorted ones. Their common starts are compared once, however many there are."""
    if depth == _MAX_NESTING or len(spellings) == 1:
        return "|".join(map(re.escape, reversed(spellings)))
    cases = []
    for _, group in groupby(spellings, key=lambda spelling: spelling[:1]):
        members = list(group)
        start = os.path.commonprefix(members)  # noqa: RUF071, as these are no paths
        rests = _nested([member[len(start) :] for member in members], depth + 1)
        cases.append(re.escape(start) + (f"(?:{rests})" if rests else ""))
    return "|".join(reversed(cases))


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest first. Its `split` leaves the matches at the odd indices."""
    return re.compile(f"({_nested(sorted(set(filter(None, spellings)))) or '(?!)'})")


def split_at(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    """The text between the matches, and the matches, in turn. They must be shorter than _WINDOW.

    One search through megabytes would keep the GIL from every other thread.
    """
    done = 0
    position = 0
    while position < len(text):
        found = pattern.search(text, position, position + 2 * _WINDOW)
        if not found or found.start() >= position + _WINDOW:
            position += _WINDOW
            continue
        match = pattern.match(text, found.start())  # the window's end is not the text's
        position = match.end() if match else found.start() + 1
        if match:
            yield text[done : match.start()]
            yield match[0]
            done = position
    yield text[done:]


def unfinished(spellings: Iterable[str]) -> str:
    """A pattern for the start of any of them. Nested, so that a mismatch is found at once."""
    rests: dict[str, list[str]] = {}
    for spelling in spellings:
        if len(spelling) > 1:
            rests.setdefault(spelling[0], []).append(spelling[1:64])
    cases = [f"{re.escape(first)}{unfinished(rest)}?" for first, rest in rests.items()]
    return f"(?:{'|'.join(cases) or '(?!)'})"
