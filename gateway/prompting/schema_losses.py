"""The names, types, enums and descriptions of a tool's schema that a template would not show.

Whether one is shown depends on where it stands. So for each such place, a small schema is rendered
with and without it.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from gateway.conversation import Json
from gateway.tool_formats.schemas import LISTED_SCHEMAS, NAMED_SCHEMAS, SINGLE_SCHEMAS

_FACTS = ("type", "enum", "const", "description", "$ref")
# Templates take a parameter of such a name for the keyword.
_KEYWORDS = frozenset(
    [*_FACTS, *NAMED_SCHEMAS, *SINGLE_SCHEMAS, "required", "nullable", "name", "default"]
)
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_LONG_NAME = "long" * 16  # some templates give up on what is long
_MAX_DEPTH = 8
_MAX_PLACES = 1024  # in a request. Whatever is beyond these two counts as lost

# The way to a schema: each outline that it is within, the keyword that holds it, and its name.
_Path: TypeAlias = tuple[tuple[str, str, str], ...]


def _outline(schema: Json) -> str:
    """What a template chooses by, as JSON."""
    outline: Json = {key: [{"type": "string"}] for key in LISTED_SCHEMAS if key in schema}
    named = schema.get("type")
    if isinstance(named, list):
        outline["type"] = [kind for kind in _TYPES if kind in named]
    elif named in _TYPES:
        outline["type"] = named
    if "properties" in schema:
        outline["properties"] = {_LONG_NAME: {"type": "string"}}
    if isinstance(members := schema.get("enum"), list):
        outline["enum"] = ["first" if all(isinstance(m, str) for m in members) else 1]
    return json.dumps(outline)


def _holding(outline: str, keyword: str, name: str, inner: Json) -> Json:
    outer: Json = json.loads(outline)
    if keyword in NAMED_SCHEMAS:
        return outer | {keyword: outer.get(keyword, {}) | {name: inner}}
    return outer | {keyword: [inner] if keyword in LISTED_SCHEMAS else inner}


def _variants(outline: str, fact: str) -> tuple[Json, Json]:
    """Two schemas that differ in it. For any other word, in whether a parameter has that name."""
    schema = json.loads(outline)
    if fact == "type":
        bare = {key: value for key, value in schema.items() if key != "type"}
        return schema, bare | ({"type": "number"} if schema.get("type") == "integer" else {})
    if fact == "enum":
        is_text = schema.get("enum") == ["first"]
        return schema, schema | {"enum": ["second" if is_text else 2]}
    if fact in _FACTS:
        return schema | {fact: "first"}, schema | {fact: "second"}
    keyword, _, name = fact.partition(" ")
    return schema, _holding(outline, keyword, name, {"type": "string"})


class SchemaProbe:
    """For one template. `render` gives its prompt for a tool's parameters, or "" if it fails."""

    def __init__(self, render: Callable[[Json], str]) -> None:
        self._render = render
        self.shows = lru_cache(4 * _MAX_PLACES)(self._shows)
        sample = {"type": "object", "properties": {"a": {"anyOf": [{"$ref": "#/b"}]}}, "if": {}}
        self.shows_all = "".join(json.dumps(sample).split()) in "".join(render(sample).split())

    def _shows(self, path: _Path, outline: str, fact: str) -> bool:
        def prompt(schema: Json) -> str:
            for step in reversed(path):
                schema = _holding(*step, schema)
            return self._render(schema)

        first, second = map(prompt, _variants(outline, fact))
        return bool(first and second) and first != second


class SchemaLosses:
    """For one request."""

    def __init__(self, probe: SchemaProbe) -> None:
        self._probe = probe
        self._places: set[tuple[_Path, str, str]] = set()

    def of(self, parameters: Json) -> Json:
        """The schema without what the template shows. It is empty if that is all."""
        return {} if self._probe.shows_all else self._lost(parameters, ())

    def _shows(self, path: _Path, outline: str, fact: str) -> bool:
        if len(self._places) < _MAX_PLACES:
            self._places.add((path, outline, fact))
        return (path, outline, fact) in self._places and self._probe.shows(path, outline, fact)

    def _lost(self, schema: Any, path: _Path) -> Json:
        if not isinstance(schema, dict):
            return {}
        if len(path) == _MAX_DEPTH:
            return schema
        outline = _outline(schema)
        lost: Json = {}
        for keyword, value in schema.items():
            if keyword in _FACTS:
                is_implied = keyword == "type" and not path
                if not (is_implied or self._shows(path, outline, keyword)):
                    lost[keyword] = value
            elif inner := self._lost_within(value, path, outline, keyword):
                lost[keyword] = inner
        return lost

    def _lost_within(self, value: Any, path: _Path, outline: str, keyword: str) -> Any:
        if keyword in NAMED_SCHEMAS and isinstance(value, dict):
            return self._lost_members(value, path, outline, keyword)
        if keyword in SINGLE_SCHEMAS and isinstance(value, dict):
            return self._lost(value, (*path, (outline, keyword, "")))
        if keyword in (*LISTED_SCHEMAS, "items") and isinstance(value, list):
            step = outline, "prefixItems" if keyword == "items" else keyword, ""
            return value if any(self._lost(case, (*path, step)) for case in value) else []
        return None

    def _lost_members(self, members: Json, path: _Path, outline: str, keyword: str) -> Json:
        lost = {}
        for name, schema in members.items():
            stand_in = name if name in _KEYWORDS else "key"
            if not self._shows(path, outline, f"{keyword} {stand_in}"):
                lost[name] = schema
            elif inner := self._lost(schema, (*path, (outline, keyword, stand_in))):
                lost[name] = inner
        return lost
