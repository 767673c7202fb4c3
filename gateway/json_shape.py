"""Counts what JSON holds without parsing it, since parsed, each value takes many times its size."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from moesplit.errors import InvalidRequest

MAX_CONTAINERS = 1 << 17  # objects and arrays
MAX_STRINGS = 1 << 19  # keys included
MAX_SCALARS = 1 << 18  # numbers and the like, apart from token ids
MAX_VALUES = 1 << 21

_SLICE_BYTES = 1 << 17  # at a time, so that other threads get the GIL
_MASK = b"\0\0"  # for an escaped backslash. JSON has no such byte
_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_HIGH_HALF = re.compile(_HIGH)
_LONE_HALF = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|(?<!%b\\u[dD])[c-fC-F][0-9a-fA-F]{2})" % _HIGH
)


@dataclass(slots=True)
class Shape:
    containers: int = 0
    quotes: int = 0
    commas: int = 0

    def add(self, text: bytes | bytearray) -> None:
        is_in_string = False
        for _, masked in _slices(text):
            parts = masked.replace(b'\\"', b"").split(b'"')
            outside = b"".join(parts[is_in_string::2])
            self.containers += outside.count(b"[") + outside.count(b"{")
            self.commas += outside.count(b",")
            self.quotes += len(parts) - 1
            is_in_string ^= len(parts) % 2 == 0
            if self.excess():
                return

    def excess(self, max_values: int = MAX_VALUES) -> str | None:
        """The limit that it is beyond."""
        if self.containers > MAX_CONTAINERS:
            return f"{MAX_CONTAINERS} objects and arrays"
        if self.quotes > 2 * MAX_STRINGS:
            return f"{MAX_STRINGS} strings"
        return f"{max_values} values" if self.commas >= max_values else None


def _slices(text: bytes | bytearray) -> Iterator[tuple[int, bytes]]:
    """Each with its start. Every backslash that is left in one starts an escape that ends in it."""
    start = 0
    while start < len(text):
        masked = bytes(text[start : start + _SLICE_BYTES]).replace(b"\\\\", _MASK)
        last_escape = masked.rfind(b"\\", -6)
        if last_escape >= 0 and start + len(masked) < len(text):
            is_second_half = _HIGH_HALF.match(masked, last_escape - 6)
            masked = masked[: last_escape - 6 if is_second_half else last_escape]
        yield start, masked
        start += len(masked)


def mend_surrogates(text: bytearray) -> None:
    """JavaScript cuts strings between the halves of a character, and then sends one half."""
    for start, masked in _slices(text):
        mended, count = _LONE_HALF.subn(rb"\\ufffd", masked)
        span = slice(start, start + len(masked))
        if count and 0 not in text[span]:
            text[span] = mended.replace(_MASK, b"\\\\")


def check_arguments(texts: Iterable[str]) -> None:
    """Those of a conversation's calls, which are JSON within the body's strings."""
    shape = Shape()
    for text in texts:
        shape.add(text.encode())
    if excess := shape.excess(MAX_SCALARS):
        raise InvalidRequest(f"the arguments of the tool calls can have at most {excess} together")
