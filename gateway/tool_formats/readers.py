"""Takes a model's output apart as it streams. However that is cut, the parts add up to the same.

A call is given once it is whole, since one that fails to parse must come back as text.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from functools import cache
from typing import Literal, TypeAlias

from gateway.conversation import Call, Part, Text, Thought, Tool
from gateway.tool_formats.calls import CallFormat, make_call
from gateway.tool_formats.tags import Tags
from moesplit.text.special_tokens import any_of, unfinished

CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"
START = "<|start|>"

_HEADER_WORDS = re.compile(r"<\|(start|channel)\|>[a-z]* ?")

# Where the prompt leaves the model: free to reason, reasoning, or past that.
Stage: TypeAlias = Literal["free", "thinking", "answering"]


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    return any_of(markers), re.compile(rf"{unfinished(markers)}\Z")


class Reader(ABC):
    """Control tokens that `spells` knows are fed as their spellings."""

    def __init__(self, spellings: str, allowed: Set[str] | None) -> None:
        self._spellings = spellings
        self._allowed = allowed
        self._unread = ""
        self._blanks = ""  # held back, since they are dropped before a marker
        self._parts: list[Part] = []

    def spells(self, control: str) -> bool:
        return control in self._spellings

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        self._unread += text
        while True:
            whole, begun = _patterns(self._markers())
            match = whole.search(self._unread)
            held = match or (None if is_last else begun.search(self._unread))
            end = held.start() if held else len(self._unread)
            before = self._unread[:end]
            self._unread = self._unread[end:]
            if self._on_text(before):  # other markers count now, also within that text
                self._unread = before + self._unread
            elif match:
                self._unread = self._unread[len(match[0]) :]
                self._on_marker(match[0])
            elif not is_last or not self._finish():
                break
        parts = self._parts
        self._parts = []
        return parts

    def _emit_calls(self, calls: list[Call]) -> None:
        """Raises ValueError."""
        if self._allowed is not None and any(call.name not in self._allowed for call in calls):
            raise ValueError("this tool may not be called")
        self._parts += calls

    def _emit(self, kind: type[Text | Thought], text: str) -> None:
        if visible := text.rstrip():
            self._parts.append(kind(self._blanks + visible))
            self._blanks = ""
        self._blanks += text[len(visible) :]

    def _emit_blanks(self, kind: type[Text | Thought]) -> None:
        if self._blanks:
            self._parts.append(kind(self._blanks))
            self._blanks = ""

    @abstractmethod
    def _markers(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _on_text(self, text: str) -> bool:
        """Returns True to have the text read again."""

    @abstractmethod
    def _on_marker(self, marker: str) -> None: ...

    @abstractmethod
    def _finish(self) -> bool:
        """Returns True if it has left more to read."""


class TagReader(Reader):
    """Reasoning between tags, then text and calls."""

    def __init__(
        self, form: CallFormat, tools: Sequence[Tool], stage: Stage, allowed: Set[str] | None
    ) -> None:
        calling = [form.begin, form.head, form.tail, form.end]
        calling += form.notation.markers if form.notation else ()
        markers = [form.think, form.end_think, *(calling if tools else [])]
        super().__init__("\0".join(markers), allowed)
        self._form = form
        self._tools = tools
        self._stage: Stage | Literal["calling"] = stage
        self._trims = stage == "thinking"  # blanks after a marker are dropped too
        self._answer_markers = (*form.opens, *form.fillers) if tools else ()
        self._answer_markers += (form.think, form.end_think) if form.interleaves else ()
        self._opener = ""  # the marker that began the call being read
        self._call: list[str] = []  # its text so far
        self._answer_end = ""  # the closing tag, once the answer has opened with one
        self._scanned = 0  # how many of the call's pieces are known to end within a value

    def _markers(self) -> tuple[str, ...]:
        match self._stage:
            case "free":
                return self._form.think, *self._answer_markers
            case "thinking" if not self._form.interleaves:
                return (self._form.end_think,)
            case "calling":
                return (self._form.close,) if self._form.close else ()
        return self._answer_markers

    def _on_text(self, text: str) -> bool:
        if self._stage == "calling":
            self._call.append(text)
        elif self._stage == "free" and text.strip():
            self._stage = "answering"
            return True
        else:
            text = text.lstrip() if self._trims else text
            if text:
                self._trims = False
                self._emit(Thought if self._stage == "thinking" else Text, text)
        return False

    def _on_marker(self, marker: str) -> None:
        if self._stage == "calling":
            unscanned = "".join(self._call[self._scanned :])
            if self._form.is_within_value(unscanned, self._scanned > 0):
                self._call.append(marker)
                self._scanned = len(self._call)
            else:
                self._end_call(marker)
        elif marker in self._form.opens:
            self._stage = "calling"
            self._opener = marker
            self._call = []
            self._scanned = 0
        elif marker == self._answer_end:  # dropped only if nothing follows it
            self._blanks += marker
        elif marker in self._form.answer_tags and (self._answer_end or not self._trims):
            self._on_text(marker)
        elif marker in self._form.answer_tags:
            self._answer_end = self._form.answer_tags[1]
        else:
            if marker == self._form.end_think:
                self._answer_markers += self._form.answer_tags
            self._stage = "thinking" if marker == self._form.think else "answering"
            self._blanks = ""
            self._trims = True

    def _end_call(self, closer: str) -> None:
        text = "".join(self._call)
        self._stage = "answering"
        try:
            calls, rest = self._form.read(text, self._tools)
            self._emit_calls(calls)
        except ValueError:
            self._trims = False
            self._emit(Text, self._opener + text + closer)
            return
        self._blanks = ""
        self._trims = True
        self._unread = rest + self._unread

    def _finish(self) -> bool:
        # Cut short, a call in tags could pass for a whole one.
        if self._stage == "calling" and isinstance(self._form.notation, Tags):
            self._emit(Text, self._opener + "".join(self._call))
        elif self._stage == "calling":
            self._end_call("")
            return True
        if self._answer_end and self._answer_end in self._blanks:
            self._blanks = self._blanks.rpartition(self._answer_end)[0].rstrip()
        self._emit_blanks(Thought if self._stage == "thinking" else Text)
        return False


class ChannelReader(Reader):
    """Harmony: messages, each with a header that names its channel and perhaps a recipient."""

    def __init__(self, tools: Sequence[Tool], stage: Stage, allowed: Set[str] | None) -> None:
        super().__init__(f"{CHANNEL}{MESSAGE}{END}{START}<|constrain|>", allowed)
        self._has_tools = bool(tools)
        self._kind: type[Text | Thought] | None = Text if stage == "answering" else None
        self._header = ""
        self._recipient = ""
        self._held: list[str] = []  # of a header or a call, until it is whole

    def _markers(self) -> tuple[str, ...]:
        return (END,) if self._kind or self._recipient else (MESSAGE,)

    def _on_text(self, text: str) -> bool:
        if self._kind is None:
            self._held.append(text)
        elif text:
            self._parts.append(self._kind(text))
        return False

    def _on_marker(self, marker: str) -> None:
        if marker == END:
            self._finish()
            return
        self._header = "".join(self._held)
        self._held = []
        stray = self._header.partition("<|")[0]
        if stray.strip() and not stray.lstrip().startswith("to="):
            self._parts.append(Text(stray))
        recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", self._header)
        if self._has_tools and recipient:
            self._recipient = recipient[1]
        else:
            self._kind = Thought if f"{CHANNEL}analysis" in self._header else Text

    def _finish(self) -> bool:
        text = "".join(self._held)
        if self._recipient:
            try:
                self._emit_calls([make_call(self._recipient, text or "?")])
            except ValueError:
                header = self._header.removeprefix(f"{START}assistant")
                self._parts.append(Text(f"{header}{MESSAGE}{text}"))
        elif visible := _HEADER_WORDS.sub("", text):  # an answer whose header has no end
            self._parts.append(Text(visible))
        self._kind = None
        self._recipient = ""
        self._held = []
        return False


def reader_for(
    form: CallFormat, tools: Sequence[Tool], stage: Stage, allowed: Set[str] | None = None
) -> Reader:
    """With `allowed`, a call to a tool of any other name stays text."""
    if form.has_channels:
        return ChannelReader(tools, stage, allowed)
    return TagReader(form, tools, stage, allowed)
