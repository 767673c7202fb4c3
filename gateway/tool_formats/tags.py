"""Arguments as tagged values instead of JSON. A string stands as it is."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gateway.conversation import Json, Tool
from gateway.tool_formats.schemas import properties_of, type_of, types_of
from gateway.tool_formats.values import PYTHON_WORDS, parse_json


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = PYTHON_WORDS[text.strip()] if text.strip() in PYTHON_WORDS else parse_json(text)
    except ValueError:
        return text
    kind = type_of(value)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return text if "string" in types and not fits else value


def _loosely(tag: str) -> str:
    return re.escape(tag).replace("\\\n", r"\n?").replace("><", r">\n?<")


@dataclass(frozen=True, slots=True)
class Tags:
    before_key: str
    after_key: str
    after_value: str
    gap: str
    # Takes the place of `after_key` before a string, where the tags tell strings from JSON.
    before_string: str | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return self.before_key, self.after_key, self.after_value

    def write(self, arguments: Json) -> str:
        return "".join(
            f"{self.before_key}{key}{self._value(value)}{self.after_value}{self.gap}"
            for key, value in arguments.items()
        )

    def _value(self, value: object) -> str:
        if isinstance(value, str):
            return (self.before_string or self.after_key) + value
        return self.after_key + json.dumps(value, ensure_ascii=False)

    def is_within_value(self, text: str, was_within: bool) -> bool:
        opened = text.rfind(self.before_key)
        closed = text.rfind(self.after_value.strip())
        return was_within if opened == closed else opened > closed

    def read(self, text: str, tool: Tool | None) -> Json:
        before, middle, after = map(_loosely, self.markers)
        string = _loosely(self.before_string) if self.before_string else "(?!)"
        # A value may have the closing tag in it, so it ends only before another key or the end.
        pair = re.compile(
            rf"\s*{before}([^<>\n]+?)(?:{middle}|({string}))(.*?){after}\s*(?={before}|\Z)",
            re.DOTALL,
        )
        arguments = {}
        at = 0
        end = len(text.rstrip())
        while at < end:
            match = pair.match(text, at)
            if not match:
                raise ValueError("these are no arguments")
            key, is_string, value = match.groups()
            types = set() if self.before_string else types_of(properties_of(tool).get(key), tool)
            arguments[key] = value if is_string else _typed(value, types)
            at = match.end()
        return arguments
