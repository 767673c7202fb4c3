"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from gateway.conversation import Arguments, Part, Text, Thought
from gateway.metrics import TOOL_CALLS, TOOL_REPAIRS
from gateway.reading.markdown import Markdown
from gateway.reading.names import ToolNames
from gateway.reading.partial_call import PartialCall
from gateway.reading.scanner import Parsing, Scanner
from gateway.tool_formats.calls import CallFormat, Stage


@dataclass(frozen=True, slots=True)
class ReaderSettings:
    form: CallFormat
    stage: Stage
    tools: ToolNames | None  # None if no call is to be read
    can_think: bool = True
    is_constrained: bool = False  # so every character of the answer is meant


class Reader(ABC):
    """Control tokens that `spells` knows are fed as their spellings."""

    def __init__(self, settings: ReaderSettings, spellings: list[str]) -> None:
        self._settings = settings
        self._spellings = "\0".join(spellings)
        self._scanner = Scanner()
        self._markdown = Markdown()
        self._parts: list[Part] = []
        self._parsing = self._parse()

    def spells(self, control: str) -> bool:
        return control in self._spellings

    def feed(self, text: str, is_last: bool = False, is_cut: bool = False) -> list[Part]:
        self._scanner.feed(text)
        self._scanner.has_ended = is_last
        self._scanner.is_cut = is_cut
        next(self._parsing, None)
        parts = self._parts
        self._parts = []
        return parts

    @abstractmethod
    def _parse(self) -> Parsing[None]: ...

    def _send(self, part: Part) -> None:
        last = self._parts[-1] if self._parts else None
        if not isinstance(part, Text | Thought | Arguments):
            self._parts.append(part)
        elif isinstance(last, Text | Thought | Arguments) and type(last) is type(part):
            self._parts[-1] = type(part)(last.text + part.text)
        elif part.text:
            self._parts.append(part)

    def _finish_call(self, call: PartialCall) -> None:
        call.finish(self._send)
        outcome = "repaired" if call.repairs else "exact"
        TOOL_CALLS.labels(outcome if call.tool else "unknown_tool").inc()
        for repair in call.repairs:
            TOOL_REPAIRS.labels(repair).inc()

    def _abort_call(self, call: PartialCall) -> None:
        call.abort(self._scanner.is_cut)
        if call.tool or call.keys:
            TOOL_CALLS.labels("text").inc()

    def _is_quoted(self, marker: str) -> Parsing[bool]:
        """Whether the marker that comes next stands alone in quotation marks."""
        quote = self._markdown.opening_quote
        return bool(quote and (yield from self._scanner.sees(marker + quote)))
