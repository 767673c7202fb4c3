"""A family's way of writing reasoning and tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from gateway.conversation import Json
from gateway.tool_formats.braces import Braces
from gateway.tool_formats.elements import Elements
from gateway.tool_formats.tags import PARAMETER_TAGS, Tags

TOOL_NAME = r"[\w.:/-]{1,128}"

# Harmony's markers.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"

# Where the prompt leaves the model: free to reason, reasoning, or past that.
Stage: TypeAlias = Literal["free", "thinking", "answering"]


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as `begin`, each one's head, arguments and tail, and `end`."""

    head: str  # with NAME, and perhaps INDEX
    tail: str
    # A reader goes by these markers: before the name, after it, and after the arguments.
    opens: tuple[str, ...]
    close: str | None
    inner_opens: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    inner_closes: tuple[str, ...] = ()
    begin: str = ""
    separator: str | None = "\n"  # None if a message has only one call
    end: str = ""
    name_pattern: str = "(.*)"  # for the name among its affixes
    notation: Tags | Braces | Elements | None = None  # of the arguments, if it is not JSON
    ids: Literal["any", "nine", "numbered"] = "any"
    answer_tags: tuple[str, ...] = ()  # around what follows the reasoning
    has_channels: bool = False
    thinks: tuple[str, ...] = ("<think>",)  # the right spelling comes first
    end_think: str = "</think>"
    interleaves: bool = False  # reasoning may start anywhere, and a call may end it
    follows_blanks: bool = False  # the model writes some before its calls, even with no text
    first_index: int = 0
    # Markers that every reply has, and that say nothing: before its text, after that, and last.
    frame: tuple[str, str, str] = ("", "", "")

    @property
    def think(self) -> str:
        return self.thinks[0]

    @property
    def tags(self) -> Tags:
        """Models that are to write JSON slip into the commonest tags."""
        return self.notation if isinstance(self.notation, Tags) else PARAMETER_TAGS

    @cached_property
    def strays(self) -> tuple[str, ...]:
        """The closing markers that are this format's alone, and so mean nothing in an answer."""
        return tuple(filter(None, (self.close, self.end.strip()))) if self.close else ()

    @cached_property
    def argument_signs(self) -> tuple[str, ...]:
        return self.notation.markers if isinstance(self.notation, Elements) else self.tags.spellings

    @cached_property
    def silent(self) -> tuple[str, ...]:
        return tuple(filter(None, self.frame))

    @cached_property
    def closes(self) -> tuple[str, ...]:
        return *self.inner_closes, *self.strays

    @cached_property
    def call_tags(self) -> tuple[str, ...]:
        return *self.opens, *self.inner_opens, *self.closes

    @property
    def spellings(self) -> tuple[str, ...]:
        """Every control token of a call is part of one of these."""
        markers = self.notation.markers if self.notation else ()
        return self.begin, self.head, self.tail, self.end, *self.links, *markers

    def bare_name(self, written: str) -> str:
        match = re.fullmatch(self.name_pattern, written)
        return match[1] if match else written

    def is_marked_rightly(self, markers: list[str]) -> bool:
        """Those around all calls together are not judged, but for being doubled."""
        own = [marker for marker in markers if marker in self.head + self.tail]
        tags = self.call_tags
        whole = [tag for tag in tags if not any(other[1:].endswith(tag) for other in tags)]
        due = {marker for marker in (*whole, *self.links) if marker in self.head + self.tail}
        return set(own) == due and len(set(markers)) == len(markers)

    def write(self, calls: Sequence[tuple[str, Json]], first_index: int = 0) -> str:
        written = [
            self.head.replace("INDEX", str(index)).replace("NAME", name)
            + self.write_arguments(arguments)
            + self.tail
            for index, (name, arguments) in enumerate(calls, first_index + self.first_index)
        ]
        return self.begin + (self.separator or "").join(written) + self.end

    def write_arguments(self, arguments: Json) -> str:
        if self.notation:
            return self.notation.write(arguments)
        return json.dumps(arguments, ensure_ascii=False)
