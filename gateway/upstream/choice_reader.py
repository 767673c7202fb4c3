"""Turns the responses for one choice into parts, and says how it finished."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from gateway.conversation import Arguments, Call, CallProgress, CallStart, Part, Text, new_id
from gateway.reading.reader import Reader
from moesplit.text.stops import StopFinder
from moesplit.v1 import inference_pb2 as pb

Finish: TypeAlias = Literal["end", "stop", "length", "calls"]

_FINISHES: dict[int, Finish] = {
    pb.FINISH_REASON_END_TOKEN: "end",
    pb.FINISH_REASON_STOP_STRING: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}


@dataclass(frozen=True, slots=True)
class AnswerUpdate:
    response: pb.GenerateResponse
    parts: list[Part]
    finish: Finish | None

    def with_whole_calls(self) -> "AnswerUpdate":
        """For a reply that is not streamed, in which an aborted call leaves only its text."""
        parts: list[Part] = []
        for part in self.parts:
            if isinstance(part, Call):
                parts += [CallStart(part.name, part.id), Arguments(part.arguments)]
            if not isinstance(part, CallProgress):
                parts.append(part)
        return replace(self, parts=parts)


class ChoiceReader:
    """Its stop strings count in the answer's text alone."""

    def __init__(self, reader: Reader, stops: Sequence[str], parallel_calls: bool) -> None:
        self.is_finished = False
        self._reader = reader
        self._stops = StopFinder(stops)
        self._parallel_calls = parallel_calls
        self._call_id = ""
        self._has_called = False
        self._usage = pb.Usage()
        self._generated = 0

    def read(self, response: pb.GenerateResponse) -> AnswerUpdate:
        finish = _FINISHES.get(response.finish_reason)
        self._generated += len(response.tokens)
        if response.HasField("usage"):
            self._usage.MergeFrom(response.usage)
        text = response.text
        for token in response.tokens:
            is_marker = token.control and self._reader.spells(token.spelling.decode())
            if is_marker and finish in (None, "length"):
                text += token.spelling.decode()
        read = self._reader.feed(text, is_last=bool(finish), is_cut=finish == "length")
        parts = list(self._before_stop(read, is_last=bool(finish)))
        if self._stops.stopped:
            finish = "stop"
            response.finish_reason = pb.FINISH_REASON_STOP_STRING
            response.stop = self._stops.stopped
            response.usage.CopyFrom(self._usage)
            response.usage.completion_tokens = self._generated
        self.is_finished = bool(finish)
        has_ended = finish in ("end", "stop")
        return AnswerUpdate(response, parts, "calls" if has_ended and self._has_called else finish)

    def _before_stop(self, parts: list[Part], is_last: bool) -> Iterator[Part]:
        for part in parts:
            is_text = isinstance(part, Text)
            yield from self._text(part.text if isinstance(part, Text) else "", flush=not is_text)
            if self._stops.stopped:
                return
            if not is_text:
                yield from self._with_id(part)
        if is_last:
            yield from self._text("", flush=True)

    def _text(self, text: str, flush: bool) -> Iterator[Text]:
        if certain := self._stops.feed(text, flush):
            yield Text(certain)

    def _with_id(self, part: Part) -> Iterator[Part]:
        is_surplus = self._has_called and not self._parallel_calls
        if is_surplus and isinstance(part, Call | CallProgress):
            return
        if isinstance(part, CallStart):
            self._call_id = new_id("call_")
        self._has_called |= isinstance(part, Call)
        yield replace(part, id=self._call_id) if isinstance(part, Call | CallStart) else part
