"""A tool's schema as rules for Gemma's arguments. llguidance compiles a schema only to JSON."""

import json

from gateway.conversation import Json, Tool
from gateway.tool_formats.braces import QUOTE, Braces, in_order
from gateway.tool_formats.lark import Rules, plain, without_annotations
from gateway.tool_formats.schemas import (
    COMBINING,
    members_of,
    refuse_if_strict,
    resolved,
    target_of,
)

_ANY_KEY = r'/[^\s:,{}\[\]<"][^\n:,{}\[\]<"]*:/'
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_INDIRECT = ("$ref", *COMBINING)
_SHAPING = ("properties", "required", "items", "minItems", "maxItems", *_BOUNDS)
_UNHELD = (
    *("not", "if", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "prefixItems", "contains", "uniqueItems"),
)


def _as_count(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


class _Compiler:
    """Works through a list instead of recursing, since references can form any chain or loop."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules = rules
        self._tool = tool
        self._waiting: list[tuple[str, Json]] = []

    def arguments(self) -> str:
        schema = resolved(self._tool.parameters, self._tool)
        self._skip(schema, (*_UNHELD, *COMBINING))
        start = self._object(schema)
        while self._waiting:
            name, schema = self._waiting.pop()
            self._rules.define(name, " | ".join(self._cases(schema)))
        return start

    def _skip(self, schema: Json, keywords: tuple[str, ...]) -> None:
        refuse_if_strict(self._tool, schema, keywords)

    def _value(self, schema: object) -> str:
        """Equal schemas share a rule, across tools too, unless they refer to their tool's."""
        own = schema if isinstance(schema, dict) else {}
        text = json.dumps(without_annotations(own))
        key = (self._tool.name if "$ref" in text else "", self._tool.strict, text)
        names = self._rules.value_names
        if key not in names:
            names[key] = self._rules.new_name()
            self._waiting.append((names[key], own))
        return names[key]

    def _cases(self, schema: Json) -> list[str]:
        if members := members_of(schema):
            return list(map(self._constant, members))
        self._skip(schema, _UNHELD)
        keyword = next((key for key in _INDIRECT if key in schema), None)
        cases = self._alternatives(keyword, schema[keyword]) if keyword else None
        if cases:
            self._skip(schema, tuple(key for key in _INDIRECT + _SHAPING if key != keyword))
            return list(map(self._value, cases))
        self._skip(schema, _INDIRECT)
        named = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        types = [kind for kind in (*_ALL_TYPES, "integer") if kind in named]
        implied = ["object"] if "properties" in schema else _ALL_TYPES
        return [self._of_type(kind, schema) for kind in types or implied]

    def _alternatives(self, keyword: str, value: object) -> list[object]:
        """Empty, if the keyword cannot be followed."""
        if keyword == "$ref":
            is_local = isinstance(value, str) and value.partition("/")[0] == "#"
            target = target_of(str(value), self._tool) if is_local else None
            return [] if target is None else [target]
        return value if isinstance(value, list) and (keyword != "allOf" or len(value) == 1) else []

    def _constant(self, value: object) -> str:
        if isinstance(value, str):
            return f"{self._rules.literal(QUOTE)} {plain(value)} {self._rules.literal(QUOTE)}"
        return self._rules.literal(Braces().write(value))

    def _of_type(self, kind: str, schema: Json) -> str:
        match kind:
            case "string":
                return f"{self._rules.literal(QUOTE)} {self._rules.until(QUOTE)}"
            case "array":
                return self._array(schema)
            case "object":
                return self._object(schema)
        return self._rules.json({"type": kind} | {k: schema[k] for k in _BOUNDS if k in schema})

    def _array(self, schema: Json) -> str:
        least = _as_count(schema.get("minItems"))
        most = _as_count(schema.get("maxItems"))
        if most == 0:
            return '"[" "]"'
        item = self._value(None if "prefixItems" in schema else schema.get("items"))
        more = f"{{{(least or 1) - 1},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, schema: Json) -> str:
        listed = schema.get("properties")
        named = schema.get("required")
        required = {k for k in named if isinstance(k, str)} if isinstance(named, list) else set()
        others = schema.get("additionalProperties")
        properties = dict.fromkeys(required, others) | (listed if isinstance(listed, dict) else {})
        if not properties and others is not False:
            pair = f"{_ANY_KEY} {self._value(others)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        pairs = [
            (f"{plain(f'{key}:')} {self._value(properties[key])}", key in required)
            for key in in_order(properties)
        ]
        return self._rules.members(pairs, '","')


def braced_arguments(rules: Rules, tool: Tool) -> str:
    """Keywords that it cannot hold are skipped, or refused if the tool is strict."""
    return _Compiler(rules, tool).arguments()
