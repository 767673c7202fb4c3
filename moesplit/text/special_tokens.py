"""Finds the spellings of special tokens in text."""

import re
from collections.abc import Iterable

# In every tag of DeepSeek-V3.2's tool calls.
DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest first. Its `split` leaves the matches at the odd indices."""
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def unfinished(spellings: Iterable[str]) -> str:
    """A pattern for the start of any of them. Nested, so that a mismatch is found at once."""
    rests: dict[str, list[str]] = {}
    for spelling in spellings:
        if len(spelling) > 1:
            rests.setdefault(spelling[0], []).append(spelling[1:64])
    cases = [f"{re.escape(first)}{unfinished(rest)}?" for first, rest in rests.items()]
    return f"(?:{'|'.join(cases) or '(?!)'})"
