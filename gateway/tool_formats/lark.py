"""The rules of a grammar in llguidance's Lark, as they are collected."""

import json
import re
from collections.abc import Mapping

from gateway.conversation import Json
from moesplit.text.json_grammar import JSON_WHITESPACE
from moesplit.text.special_tokens import any_of

_LOCAL_REFERENCE = re.compile(r'"\$ref": "#(?=["/])')
_BEYOND_DEFINITIONS = re.compile(_LOCAL_REFERENCE.pattern + r"(?!/\$defs/|/definitions/)")


def plain(text: str) -> str:
    """For a request's text, in which no control token counts."""
    return json.dumps(text, ensure_ascii=False) if text else ""


class Rules:
    """The methods that return text return an expression."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self.lines = ["TEXT: /(?s:.*)/"]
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

    def json(self, schema: object, root: Json | None = None) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        own = schema if isinstance(schema, dict) else {}
        options = {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}
        text = json.dumps(shared | own | options)
        if root and _BEYOND_DEFINITIONS.search(text):  # only then, since each rule gets a copy
            whole = {"$defs": {"root": {key: root[key] for key in root if key != "$id"}}}
            text = _LOCAL_REFERENCE.sub(r"\g<0>/$defs/root", json.dumps(own | whole | options))
        return self.rule(f"%json {text}")
