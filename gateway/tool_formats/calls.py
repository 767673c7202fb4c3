"""A family's way of writing tool calls, and the reading and writing of one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gateway.conversation import Call, Json, Tool
from gateway.tool_formats.braces import Braces
from gateway.tool_formats.tags import Tags
from gateway.tool_formats.values import lenient_json

TOOL_NAME = r"[\w.:/-]{1,128}"


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are written as `begin`, each one's head, arguments and tail, and `end`."""

    head: str  # with NAME, and perhaps INDEX
    tail: str
    # A reader takes what lies between one of `opens` and `close`, or else the end of the answer.
    opens: tuple[str, ...]
    close: str | None
    begin: str = ""
    separator: str | None = "\n"  # None if a message has only one call
    end: str = ""
    pattern: str | None = None  # for that text. Without one, it is JSON with a name and arguments
    notation: Tags | Braces | None = None  # of the arguments, if it is not JSON
    ids: Literal["any", "nine", "numbered"] = "any"
    answer_tags: tuple[str, ...] = ()  # around what follows the reasoning
    has_channels: bool = False
    think: str = "<think>"
    end_think: str = "</think>"
    interleaves: bool = False  # reasoning may start anywhere, and a call may end it
    follows_blanks: bool = False  # the model writes some before its calls, even with no text

    @property
    def fillers(self) -> tuple[str, ...]:
        """Markers that mean nothing to a reader."""
        return (self.begin.strip(), self.end.strip()) if self.close and self.begin else ()

    def write(self, calls: Sequence[tuple[str, Json]], first_index: int = 0) -> str:
        written = [
            self.head.replace("INDEX", str(index)).replace("NAME", name)
            + self.write_arguments(arguments)
            + self.tail
            for index, (name, arguments) in enumerate(calls, first_index)
        ]
        return self.begin + (self.separator or "").join(written) + self.end

    def write_arguments(self, arguments: Json) -> str:
        if self.notation:
            return self.notation.write(arguments)
        return json.dumps(arguments, ensure_ascii=False)

    def is_within_value(self, text: str, was_within: bool) -> bool:
        """Whether `close` would be part of an argument, given the text since the last one."""
        if self.notation:
            return self.notation.is_within_value(text, was_within)
        return was_within != (re.sub(r"\\.", "", text).count('"') % 2 == 1)

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[Call], str]:
        """The calls, and any text after them. Raises ValueError."""
        if self.pattern is None:
            try:
                text = text.lstrip()
                _, end = json.JSONDecoder(strict=False).raw_decode(text)
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            value = lenient_json(text[:end])
            items = value if isinstance(value, list) and value else [value]
            return list(map(_call_in, items)), text[end:].strip().removeprefix("</tool_call>")
        match = re.fullmatch(self.pattern, text.strip(), re.DOTALL)
        if not match:
            raise ValueError("this is no call")
        name = match["name"].strip()
        arguments = match["arguments"]
        if self.notation:
            tool = next((tool for tool in tools if tool.name == name), None)
            if tool is None and not arguments.strip():
                raise ValueError("this is prose about the tags")
            return [make_call(name, self.notation.read(arguments, tool))], ""
        return [make_call(name, arguments)], ""


def _call_in(item: object) -> Call:
    if not isinstance(item, dict):
        raise ValueError("this is no call")
    return make_call(item.get("name"), item.get("arguments", item.get("parameters", {})))


def make_call(name: object, arguments: object) -> Call:
    """Raises ValueError."""
    if isinstance(arguments, str):
        arguments = lenient_json(arguments.strip() or "{}")
    if not (
        isinstance(name, str) and re.fullmatch(TOOL_NAME, name) and isinstance(arguments, dict)
    ):
        raise ValueError("this is no call")
    return Call(name, json.dumps(arguments, ensure_ascii=False))
