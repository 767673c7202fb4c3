"""A family's way of writing tool calls, and the reading and writing of one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from gateway.conversation import Call, Json, Tool

TOOL_NAME = r"[\w.:/-]{1,128}"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as some templates write them
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


def parse_json(text: str) -> Any:
    """Raises ValueError, also for what is nested too deeply to be written again."""
    value = from_json(text, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # 1e999 parses, to infinity
    return value


def resolved(schema: object, tool: Tool | None) -> Json:
    """With what its $ref names merged in."""
    own = schema if isinstance(schema, dict) else {}
    if not (tool and isinstance(reference := own.get("$ref"), str)):
        return own
    target: Any = tool.parameters
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return (target if isinstance(target, dict) else {}) | own


def members_of(schema: Json) -> list[Any]:
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    return members if isinstance(members, list) else []


def properties_of(tool: Tool | None) -> Json:
    properties = resolved(tool and tool.parameters, tool).get("properties")
    return properties if isinstance(properties, dict) else {}


def types_of(schema: object, tool: Tool | None, depth: int = 0) -> set[str]:
    """The JSON types that a schema names, or none if it does not say."""
    own = resolved(schema, tool) if depth < 3 else {}
    named = own["type"] if isinstance(own.get("type"), list) else [own.get("type")]
    types = {kind for kind in named if isinstance(kind, str)}
    types |= {_TYPES.get(type(member), "string") for member in members_of(own)}
    lists = [own[key][:16] for key in ("anyOf", "oneOf", "allOf") if isinstance(own.get(key), list)]
    return types.union(*(types_of(case, tool, depth + 1) for cases in lists for case in cases))


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = _PYTHON_WORDS[text.strip()] if text.strip() in _PYTHON_WORDS else parse_json(text)
    except ValueError:
        return text
    kind = _TYPES.get(type(value), "string")
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return text if "string" in types and not fits else value


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments as tagged values instead of JSON. A string stands as it is."""

    before_key: str
    after_key: str
    after_value: str
    gap: str

    def write(self, arguments: Json) -> str:
        return "".join(
            f"{self.before_key}{key}{self.after_key}"
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            f"{self.after_value}{self.gap}"
            for key, value in arguments.items()
        )

    def read(self, text: str, tool: Tool | None) -> Json:
        before, middle, after = (
            re.escape(tag).replace("\\\n", r"\n?").replace("><", r">\n?<")
            for tag in (self.before_key, self.after_key, self.after_value)
        )
        # A value may have the closing tag in it, so it ends only before another key or the end.
        pair = re.compile(
            rf"\s*{before}([^<>\n]+?){middle}(.*?){after}\s*(?={before}|\Z)", re.DOTALL
        )
        arguments, at, end = {}, 0, len(text.rstrip())
        while at < end:
            if not (match := pair.match(text, at)):
                raise ValueError("these are no arguments")
            arguments[match[1]] = _typed(
                match[2], types_of(properties_of(tool).get(match[1]), tool)
            )
            at = match.end()
        return arguments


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
    tags: Tags | None = None
    ids: Literal["any", "nine", "numbered"] = "any"
    answer_tags: tuple[str, ...] = ()  # around what follows the reasoning
    has_channels: bool = False

    @property
    def fillers(self) -> tuple[str, ...]:
        """Markers that mean nothing to a reader."""
        return (self.begin.strip(), self.end.strip()) if self.close and self.begin else ()

    def write(self, calls: Sequence[tuple[str, Json]], first_index: int = 0) -> str:
        written = [
            self.head.replace("INDEX", str(index)).replace("NAME", name)
            + (
                self.tags.write(arguments)
                if self.tags
                else json.dumps(arguments, ensure_ascii=False)
            )
            + self.tail
            for index, (name, arguments) in enumerate(calls, first_index)
        ]
        return self.begin + (self.separator or "").join(written) + self.end

    def is_within_value(self, text: str) -> bool:
        """Whether `close` after this text would be part of an argument."""
        if self.tags:
            return text.rfind(self.tags.before_key) > text.rfind(self.tags.after_value.strip())
        return re.sub(r"\\.", "", text).count('"') % 2 == 1

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[Call], str]:
        """The calls, and any text after them. Raises ValueError."""
        if self.pattern is None:
            try:
                end = json.JSONDecoder(strict=False).raw_decode(text := text.lstrip())[1]
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            value = _lenient_json(text[:end])
            items = value if isinstance(value, list) and value else [value]
            return list(map(_call_in, items)), text[end:].strip().removeprefix("</tool_call>")
        if not (match := re.fullmatch(self.pattern, text.strip(), re.DOTALL)):
            raise ValueError("this is no call")
        name, arguments = match["name"].strip(), match["arguments"]
        if self.tags:
            tool = next((tool for tool in tools if tool.name == name), None)
            if tool is None and not arguments.strip():
                raise ValueError("this is prose about the tags")
            return [make_call(name, self.tags.read(arguments, tool))], ""
        return [make_call(name, arguments)], ""


def _lenient_json(text: str) -> Any:
    """Models write line breaks within strings as they are."""
    try:
        return parse_json(json.dumps(json.loads(text, strict=False)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _call_in(item: object) -> Call:
    if not isinstance(item, dict):
        raise ValueError("this is no call")
    return make_call(item.get("name"), item.get("arguments", item.get("parameters", {})))


def make_call(name: object, arguments: object) -> Call:
    """Raises ValueError."""
    if isinstance(arguments, str):
        arguments = _lenient_json(arguments.strip() or "{}")
    if not (
        isinstance(name, str) and re.fullmatch(TOOL_NAME, name) and isinstance(arguments, dict)
    ):
        raise ValueError("this is no call")
    return Call(name, json.dumps(arguments, ensure_ascii=False))
