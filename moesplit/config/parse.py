"""Turns the text of a flag into its value, or says what is wrong with it."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from moesplit.errors import MoesplitError
from moesplit.net.address import Address
from moesplit.sizes import parse_size

LOCAL = "local"  # in `serve --experts`, a node on this machine
AUTO = "auto"
_HIDDEN = {
    "\ufeff": "a byte order mark (BOM)",
    **dict.fromkeys("\r\n", "a line break, rather than a comma,"),
}


def whole(low: int, high: int) -> Callable[[str], int]:
    def parsed(text: str) -> int:
        if not (text.strip().isdecimal() and low <= int(text) <= high):
            raise MoesplitError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parsed


def number(low: float, high: float = math.inf) -> Callable[[str], float]:
    def parsed(text: str) -> float:
        with suppress(ValueError):
            if low <= float(text) <= high and math.isfinite(float(text)):
                return float(text)
        upper = "up" if high == math.inf else f"to {high:.10g}"
        raise MoesplitError(f"{text!r} is not a number from {low:g} {upper}")

    return parsed


from_zero = number(0)
weight = number(1e-3, 1e6)
rate = number(1e-3, 1e9)
port = whole(0, 65535)


def _token_count(least: int) -> Callable[[str], int]:
    def parsed(text: str) -> int:
        if thousands := re.fullmatch(r"\s*([0-9]{1,9})\s*([km])\s*", text.lower()):
            text = str(int(thousands[1]) << (10 if thousands[2] == "k" else 20))
        return whole(least, 1 << 26)(text)

    return parsed


tokens = _token_count(2)
output_tokens = _token_count(1)


def last_n(text: str) -> int:
    return -1 if text.strip() == "-1" else _token_count(0)(text)


def kv_type(text: str) -> str:
    """Also by llama.cpp's name."""
    return one_of("f16", "q8", "q8_0")(text).removesuffix("_0")


def seconds(text: str) -> float:
    return min(from_zero(text.strip().removesuffix("s")), 1e6)


def rates(text: str) -> tuple[float, float]:
    reads, comma, arithmetic = text.partition(",")
    if not comma:
        raise MoesplitError(f"{text!r} is not two numbers with a comma, such as 100,8000")
    return rate(reads), rate(arithmetic)


def size_or_auto(text: str) -> int | str:
    if text.strip().lower() == AUTO:
        return AUTO
    if re.fullmatch(r"0+(\.0*)?\s*([kmgt]i?)?b?", text.strip().lower()):
        return 0
    try:
        return parse_size(text)
    except MoesplitError:
        raise MoesplitError(f"{text!r} is not auto, 0, or a size such as 8G or 500M") from None


def switch(text: str) -> bool:
    return one_of("1", "true", "0", "false")(text) in ("1", "true")


def _sized_node(text: str) -> tuple[int, float]:
    memory, colon, share = text.partition(":")
    return parse_size(memory), weight(share) if colon else 1.0


def sized_nodes(text: str) -> tuple[tuple[int, float], ...]:
    """Such as 64G,3x128G:2."""
    nodes = []
    for item in text.split(","):
        count, _, node = item.lower().rpartition("x")
        nodes += [_sized_node(node)] * whole(1, 256)(count or "1")
    return tuple(nodes)


def expert_source(text: str) -> Address | str:
    text = text.strip()
    if text.startswith("@") and len(text) > 1:
        return f"@{Path(text[1:]).expanduser().absolute()}"
    return Address.parse(text)


def own_source(text: str) -> Address | str:
    return LOCAL if text.strip().lower() == LOCAL else expert_source(text)


def not_empty(text: str) -> str:
    """An unset shell variable must not open every interface, or turn the key off."""
    if not text.strip():
        raise MoesplitError("it is empty")
    return text.strip()


def _visible(text: str) -> str:
    """For what is compared with a header, and so would silently never match."""
    hidden = next((character for character in text if not character.isprintable()), None)
    if hidden:
        what = _HIDDEN.get(hidden, f"the invisible character U+{ord(hidden):04X}")
        raise MoesplitError(f"it has {what} in it")
    return text


def api_keys(text: str) -> str:
    """Several have commas between them. The message never shows one."""
    keys = [_visible(key.strip()) for key in text.split(",")]
    not_empty("".join(keys))
    return text.strip()


def name(text: str) -> str:
    return _visible(not_empty(text))


def host(text: str) -> str:
    return not_empty(text.strip("[] "))


def device(text: str) -> str:
    return not_empty(text).lower()


def one_of(*choices: str) -> Callable[[str], str]:
    def parsed(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.strip().lower():
                return choice
        raise MoesplitError(f"{text!r} is not one of {', '.join(choices)}")

    return parsed


def list_of(parse_item: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    def parsed(text: str) -> tuple[Any, ...]:
        items = tuple(parse_item(item) for item in text.split(",") if item.strip())
        if not items or len(set(items)) < len(items):
            raise MoesplitError(f"{text!r} is empty, or names something twice")
        return items

    return parsed


web_names = list_of(lambda text: _visible(text.strip()).rstrip("/").lower())


def layers(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,6})(?:-([0-9]{1,6}))?\s*", text)
    chosen = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not chosen:
        raise MoesplitError(f"{text!r} is not a range of layers such as 0-11")
    return chosen
