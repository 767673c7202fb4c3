"""Arguments as tagged values instead of JSON. A string stands as it is."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

from gateway.conversation import Json
from gateway.tool_formats.schemas import type_of

_PARAMETER_OPENINGS = ("<parameter=", "<parameter name=")  # models mix these up
_JSON_TYPES = ("number", "boolean", "array", "object", "null", "integer")


@dataclass(frozen=True)
class Tags:
    before_key: str
    after_key: str  # TYPE stands for that of the value
    after_value: str
    gap: str
    # Takes the place of `after_key` before a string, where the tags tell strings from JSON.
    before_string: str | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return self.before_key, self.after_key, self.after_value

    @cached_property
    def openings(self) -> tuple[str, ...]:
        """The right one comes first."""
        own = self.before_key.removesuffix('"')
        others = _PARAMETER_OPENINGS if own in _PARAMETER_OPENINGS else ()
        return tuple(dict.fromkeys([own, *others]))

    @cached_property
    def element(self) -> str:
        """How the tag starts that `closing` ends."""
        if "/" not in self.closing:
            return self.before_key.split()[0]
        return self.closing.replace("/", "", 1).removesuffix(">")

    @cached_property
    def links(self) -> tuple[str, ...]:
        """The whole tags between a key and its value."""
        return tuple(re.findall("<[^>]+>", self.after_key)) if self.after_key[0] == "<" else ()

    @cached_property
    def before_json(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.after_key.replace("TYPE", kind) for kind in _JSON_TYPES))

    @cached_property
    def key_endings(self) -> tuple[str, ...]:
        """Where the key is within its tag, the ways in which that ends."""
        own = (*(ending.strip() for ending in self.before_json), self.before_string or ">")
        return () if self.links else (*own, '">', ">")

    @cached_property
    def closing(self) -> str:
        return self.after_value.strip()

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        return *self.openings, *self.links, self.closing

    def write(self, arguments: Json) -> str:
        return "".join(
            f"{self.before_key}{key}{self._value(value)}{self.after_value}{self.gap}"
            for key, value in arguments.items()
        )

    def _value(self, value: object) -> str:
        if isinstance(value, str):
            return (self.before_string or self.after_key) + value
        kind = type_of(value).replace("integer", "number")
        return self.after_key.replace("TYPE", kind) + json.dumps(value, ensure_ascii=False)


PARAMETER_TAGS = Tags("<parameter=", ">\n", "\n</parameter>", "\n")
