"""Gemma's arguments: like JSON, with bare keys, and strings as they are between two tokens."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gateway.conversation import Tool
from gateway.tool_formats.values import PYTHON_WORDS, lenient_json

QUOTE = '<|"|>'

_QUOTE = re.escape(QUOTE)
_STRING = rf'{_QUOTE}(?P<raw>.*?){_QUOTE}|(?P<json>"(?:[^"\\]|\\.)*+")'  # models fall back on JSON
_WORD = r"true|false|null|True|False|None|-?[0-9][0-9.eE+-]*+"
# A bare key may have colons, so it ends at the first one that a value follows.
_BARE = r'(?P<bare>[^:{}"]*+(?::[^:,{}"]*+)*?)'
_KEY = re.compile(
    rf'\s*+(?:(?>{_STRING})\s*+|{_BARE}):(?=\s*+(?:{_QUOTE}|["{{\[]|(?:{_WORD})\s*+[,}}]))',
    re.DOTALL,
)
_TOKEN = re.compile(rf"\s*+(?:{_STRING}|(?P<word>{_WORD}|[{{}}\[\],]))", re.DOTALL)


def _string(match: re.Match[str]) -> str | None:
    return match["json"] if match["raw"] is None else json.dumps(match["raw"])


def _as_json(text: str) -> Iterator[str]:
    """Token by token. Whether they are in a right order is left to the JSON parser."""
    at = 0
    last = ""
    brackets = list[str]()
    while at < len(text):
        wants_key = last in ("{", ",") and brackets[-1:] == ["{"]
        key = _KEY.match(text, at) if wants_key else None
        match = key or _TOKEN.match(text, at)
        if not match:
            raise ValueError("these are no arguments")
        if key:
            last = (_string(key) or json.dumps(key["bare"].strip())) + ":"
        elif match["word"] == "}" or not wants_key:
            last = _string(match) or match["word"]
        else:
            raise ValueError("an argument has no key")
        if last in ("{", "["):
            brackets.append(last)
        elif last in ("}", "]"):
            del brackets[-1:]
        yield json.dumps(PYTHON_WORDS[last]) if last in PYTHON_WORDS else last
        yield " "  # or two numbers would become one
        at = match.end()


def in_order(keys: Iterable[str]) -> list[str]:
    """As the template sorts them, in declarations and in calls."""
    return sorted(keys, key=str.lower)


@dataclass(frozen=True, slots=True)
class Braces:
    markers = (QUOTE,)

    def write(self, value: Any) -> str:
        match value:
            case str():
                return f"{QUOTE}{value}{QUOTE}"
            case list():
                return f"[{','.join(map(self.write, value))}]"
            case dict():
                return f"{{{','.join(f'{k}:{self.write(value[k])}' for k in in_order(value))}}}"
        return json.dumps(value)

    def is_within_value(self, text: str, was_within: bool) -> bool:
        return was_within != (text.count(QUOTE) % 2 == 1)

    def read(self, text: str, tool: Tool | None) -> Any:
        return lenient_json("".join(_as_json(text.strip())))
