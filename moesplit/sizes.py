"""Amounts of memory and disk, as people write and read them."""

import re

from moesplit.errors import MoesplitError


def parse_size(text: str) -> int:
    """K, M, G and T are powers of 1,024, with or without `i` and `B`, as Docker has them."""
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]*)?)\s*(?:([kmgt])i?)?b?\s*", text.lower())
    size = int(float(match[1]) * 1024 ** "_kmgt".index(match[2] or "_")) if match else 0
    if not 1024 <= size < 1 << 60:
        raise MoesplitError(f"{text!r} is not a size such as 64G or 500M")
    return size


def show_size(size: float) -> str:
    for power, unit in (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB"):
        if size >= 1024**power:
            return f"{size / 1024**power:,.1f} {unit}"
    return f"{size:.0f} B"
