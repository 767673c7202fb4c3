"""The grammar of arguments that are written as nested elements."""

from gateway.conversation import Json, Tool
from gateway.tool_formats.elements import ITEM, Elements
from gateway.tool_formats.lark import Rules, plain
from gateway.tool_formats.schemas import (
    COMBINING,
    members_of,
    properties_of,
    refuse_if_strict,
    required_of,
    resolved,
    types_of,
)

_DEEPEST = 6  # below which any elements will do
_ANY_KEY = r"/[\w.-]+/"


class ElementGrammar:
    def __init__(self, rules: Rules, notation: Elements, tool: Tool, exact: bool) -> None:
        self._rules = rules
        self._notation = notation
        self._tool = tool
        self._exact = exact
        self._prefix = rules.literal(notation.prefix)

    def arguments(self) -> str:
        tool = self._tool
        own = resolved(tool.parameters, tool)
        refuse_if_strict(tool, own, COMBINING)
        properties = properties_of(tool)
        if own.get("additionalProperties") and not properties:
            return f"{self._any_element()}*"
        return self._members(properties, required_of(tool), 0)

    def _members(self, properties: Json, required: set[str], depth: int) -> str:
        return " ".join(
            self._element(key, schema, depth) + "?" * (key not in required)
            for key, schema in properties.items()
        )

    def _element(self, key: str, schema: object, depth: int) -> str:
        rules = self._rules
        own = resolved(schema, self._tool)
        types = types_of(schema, self._tool) - {"null"} if depth < _DEEPEST else set()
        closing = f"{self._prefix} {plain(f'</{key}>')}"
        if types == {"string"} and members_of(own):
            rest = f"({' | '.join(plain(str(member)) for member in members_of(own))}) {closing}"
        elif types == {"array"}:
            rest = f"{self._element(ITEM, own.get('items'), depth + 1)}* {closing}"
        elif types == {"object"} and isinstance(own.get("properties"), dict):
            required = required_of(Tool(key, "", own))
            rest = f"{self._members(own['properties'], required, depth + 1)} {closing}"
        elif self._exact and types and types <= {"integer", "number", "boolean"}:
            rest = f"{rules.json(schema, self._tool.parameters)} {closing}"
        else:
            rest = rules.until(self._notation.closing(key))
            if rules.is_control(self._notation.prefix) and types != {"string"}:
                rest = f"({rest} | {self._any_element()}+ {closing})"
        return rules.rule(f"{self._prefix} {plain(f'<{key}>')} {rest}")

    def _any_element(self) -> str:
        rules = self._rules
        if Elements not in rules.value_names:
            name = rules.value_names[Elements] = rules.new_name()
            inside = f"({rules.until(self._notation.prefix)} | {name}+ {self._prefix})"
            rules.define(name, f'{self._prefix} "<" {_ANY_KEY} ">" {inside} "</" {_ANY_KEY} ">"')
        return rules.value_names[Elements]
