"""A call while it is read: its arguments as JSON so far, and the repairs that it needed."""

import json
import re
from collections.abc import Callable
from typing import Literal, TypeAlias

from gateway.conversation import Arguments, Call, CallAborted, CallStart, Json, Part, Tool
from gateway.reading.names import ToolNames
from gateway.tool_formats.calls import TOOL_NAME
from gateway.tool_formats.schemas import properties_of, required_of

Repair: TypeAlias = Literal["marker", "name", "arguments", "in_reasoning"]

_ESCAPE = re.compile(r"\\.")
_NO_JSON = " null null}"  # whatever it follows
_CLOSERS = ('"', "]", "}")


class Unclear(Exception):
    """What the model wrote is no call, or could be more than one."""


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    return dumps(text)[1:-1]


class PartialCall:
    """With `send`, it streams once it is announced. Its JSON is not valid until it is finished."""

    def __init__(self, names: ToolNames, send: Callable[[Part], None] | None) -> None:
        self.tool: Tool | None = None
        self.properties: Json = {}
        self.keys: set[str] = set()
        self.repairs: set[Repair] = set()
        self.marked_values = ""  # the text of those values in which a marker stands
        self.has_bare_strings = False
        self.is_announced = False
        self.names = names
        self._send = send
        self._name = ""  # as it was written
        self._is_guess = False
        self._pieces = ["{"]
        self._sent = 0
        self._values: dict[str, list[str]] = {}
        self._value: list[str] = []  # the last of those
        self._repeat: tuple[str, list[str]] | None = None

    @property
    def has_name(self) -> bool:
        return bool(self._name)

    @property
    def has_known_name(self) -> bool:
        return self.tool is not None and not self._is_guess

    @property
    def fits(self) -> bool:
        return required_of(self.tool) <= self.keys <= self.properties.keys()

    def set_name(self, name: str) -> None:
        if self._name or not re.fullmatch(TOOL_NAME, name):
            raise Unclear
        found = self.names.find(name)
        self._is_guess = not found
        found = found or self.names.find_misspelt(name)
        if len(found) > 1:
            raise Unclear
        self._name = name
        self.tool = found[0] if found else None
        self.properties = properties_of(self.tool)

    def announce(self) -> None:
        """Only a name that is certain goes out before its arguments have been seen."""
        if self.is_announced or not (self._send and self.tool and self.has_known_name):
            return
        if self.names.allows(self.tool.name):
            self.is_announced = True
            self._send(CallStart(self.tool.name))
            self._flush()

    def start_argument(self, key: str) -> None:
        """A key may come again, with the same value."""
        self._end_repeat()
        if key in self.keys:
            self._repeat = key, []
            return
        self._value = []
        self.write(f"{', ' if self.keys else ''}{dumps(key)}: ")
        self._value = self._values[key] = []
        self.keys.add(key)

    def write(self, piece: str) -> None:
        if self._repeat:
            self._repeat[1].append(piece)
            return
        self._value.append(piece)
        self._pieces.append(piece)
        # Some clients complete unfinished JSON. They drop a value whose end they have not seen.
        if piece not in _CLOSERS:
            self._flush()

    def check(self) -> None:
        """Raises Unclear, if the repairs may have changed what was meant."""
        self._end_repeat()
        lacks_required = not required_of(self.tool) <= self.keys
        is_misplaced = bool(self.repairs & {"marker", "in_reasoning"})
        fits = self.fits
        if self._is_guess and not fits:
            self.tool = None
        if self.has_bare_strings and not fits:
            raise Unclear
        if self.marked_values and lacks_required:
            raise Unclear
        if is_misplaced and (lacks_required or not self.tool):
            raise Unclear
        if not (self._name and self.names.allows(self._final_name)):
            raise Unclear
        if self._final_name != self._name:
            self.repairs.add("name")

    def finish(self, send: Callable[[Part], None]) -> None:
        if not self.is_announced:
            send(CallStart(self._final_name))
        self._pieces.append("}")
        send(Arguments("".join(self._pieces[self._sent :])))
        send(Call(self._final_name, "".join(self._pieces)))

    def abort(self, is_cut: bool) -> None:
        """Clients know what a limit means. Otherwise they might complete the JSON, and run it."""
        if not (self._send and self.is_announced):
            return
        if not is_cut:
            sent = _ESCAPE.sub("", "".join(self._pieces[: self._sent]))
            self._send(Arguments('"' * (sent.count('"') % 2) + _NO_JSON))
        self._send(CallAborted())

    @property
    def _final_name(self) -> str:
        """An unknown one is passed on, so that the client can tell the model of its mistake."""
        return self.tool.name if self.tool else self._name

    def _end_repeat(self) -> None:
        if self._repeat:
            key, pieces = self._repeat
            self._repeat = None
            self.repairs.add("arguments")
            if "".join(pieces) != "".join(self._values[key]):
                raise Unclear

    def _flush(self) -> None:
        if self._send and self.is_announced:
            self._send(Arguments("".join(self._pieces[self._sent :])))
            self._sent = len(self._pieces)
