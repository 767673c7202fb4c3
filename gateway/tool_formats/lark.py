"""The rules of a grammar in llguidance's Lark, as they are collected."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence

from gateway.conversation import Json
from gateway.tool_formats.schemas import LISTED_SCHEMAS, NAMED_SCHEMAS, SINGLE_SCHEMAS
from moesplit.text.json_grammar import JSON_WHITESPACE
from moesplit.text.special_tokens import any_of

_ANNOTATIONS = ("description", "title", "default", "examples", "$comment")
_LOCAL_REFERENCE = re.compile(r'"\$ref": "#(?=["/])')
_BEYOND_DEFINITIONS = re.compile(_LOCAL_REFERENCE.pattern + r"(?!/\$defs/|/definitions/)")


def plain(text: str) -> str:
    """For a request's text, in which no control token counts."""
    return json.dumps(text, ensure_ascii=False) if text else ""


def without_annotations(schema: object) -> object:
    """They are most of a tool's schema, and constrain nothing."""
    if isinstance(schema, list):
        return list(map(without_annotations, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
    for key, value in kept.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: without_annotations(each) for name, each in value.items()}
        elif key in (*LISTED_SCHEMAS, *SINGLE_SCHEMAS):
            kept[key] = without_annotations(value)
    return kept


class Rules:
    """The methods that return text return an expression."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.lines = ["TEXT: /(?s:.*)/"]
        self.value_names: dict[Hashable, str] = {}  # for writers that define a rule later
        self._control_ids = control_ids
        self._controls = any_of(control_ids)
        self._named: dict[str, str] = {}
        self._count = 0

    def literal(self, text: str) -> str:
        """For the format's own text, in which control tokens count."""
        return " ".join(
            f"<[{self._control_ids[part]}]>" if index % 2 else plain(part)
            for index, part in enumerate(self._controls.split(text))
            if part
        )

    def is_control(self, text: str) -> bool:
        return text in self._control_ids

    def new_name(self, prefix: str = "r") -> str:
        """Rules have the prefix in lower case, and terminals in upper."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")

    def rule(self, body: str, attributes: str = "", prefix: str = "r") -> str:
        if body not in self._named:
            self._named[body] = self.new_name(prefix)
            self.define(self._named[body] + attributes, body)
        return self._named[body]

    def until(self, marker: str) -> str:
        stripped = marker.strip()
        control = self._controls.search(stripped)
        if not control:
            return self.rule(f"TEXT {self.literal(marker)}", "[lazy]")
        # No text has a control token, so that ends it. TEXT would swallow what comes before the
        # token, so the two are one terminal.
        lead = stripped[: control.start()]
        rest = stripped[control.start() :]
        text = self.rule(f"(TEXT {plain(lead)})", prefix="T") if lead else "TEXT?"
        return f"{text} {self.literal(rest)}"

    def members(self, pairs: Sequence[tuple[str, bool]], comma: str) -> str:
        """An object of these pairs, in order. Each is an expression, and whether it is required."""
        # From the last back: what is left of the object if no pair came before, and if one did.
        first = later = '"}"'
        for pair, is_required in reversed(pairs):
            first = self.rule(f"{pair} {later}" + ("" if is_required else f" | {first}"))
            later = self.rule(f"({comma} {pair}){'' if is_required else '?'} {later}")
        return f'"{{" {first}'

    def json(self, schema: object, root: Json | None = None) -> str:
        own = schema if isinstance(schema, dict) else {}
        root = root if _LOCAL_REFERENCE.search(json.dumps(own)) else None
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        options = {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}
        text = json.dumps(without_annotations(shared | own | options))
        if root and _BEYOND_DEFINITIONS.search(text):  # only then, since each rule gets a copy
            whole = {"$defs": {"root": {key: root[key] for key in root if key != "$id"}}}
            text = _LOCAL_REFERENCE.sub(r"\g<0>/$defs/root", json.dumps(own | whole | options))
        return self.rule(f"%json {text}")
