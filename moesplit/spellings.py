"""Finds the spellings of special tokens in text."""

import re
from collections.abc import Iterable


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest first. Its `split` leaves the matches at the odd indices."""
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
