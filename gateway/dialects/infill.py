"""Fill-in-the-middle: its prompt, and llama-server's route for it, which editors use."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Annotated, ClassVar

from pydantic import Field
from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import Json
from gateway.dialects.common import Body, Event, Items, Options, Reply, Stops
from gateway.dialects.openai import Timings, UsageCounter
from gateway.upstream.answering import Started, start
from gateway.upstream.balancer import Balancer
from gateway.upstream.client import Session
from moesplit.errors import InvalidRequest
from moesplit.v1 import inference_pb2 as pb

_OWN_FIELDS = ("n_indent", "t_max_predict_ms", "response_fields")
_STOP_TYPES = {pb.FINISH_REASON_END_TOKEN: "eos", pb.FINISH_REASON_STOP_STRING: "word"}


class OtherFile(Body):
    filename: str = "other"
    text: str


class InfillRequest(Options):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[OtherFile], Field(max_length=1024)] = []
    prompt: str = Field("", description="Goes after the prefix")
    max_tokens: Annotated[
        int, Field(ge=-1, description="Or n_predict. 0 only fills the cache")
    ] = -1
    stop: Stops = []
    n_indent: Annotated[int, Field(ge=0, description="It ends before a line with less")] = 0
    t_max_predict_ms: float = Field(0, description="After so long, it ends with the line")
    response_fields: Annotated[Items[str], Field(max_length=64)] = []

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        name: harmless for name, harmless in Options.unsupported.items() if name not in _OWN_FIELDS
    }


class Infilled(TypedDict, total=False):
    content: str
    stop: bool
    stop_type: str
    stopping_word: str
    model: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: bool
    timings: Timings


def _token(token: int) -> pb.Piece:
    return pb.Piece(ids=pb.TokenIds(ids=[token]))


def infill_prompt(
    info: pb.GetModelInfoResponse, prefix: pb.Piece, suffix: str, others: Sequence[OtherFile] = ()
) -> list[pb.Piece]:
    if not info.HasField("infill"):
        raise InvalidRequest(f"{info.name} has no tokens to fill in the middle, so takes no suffix")
    tokens = info.infill
    pieces = [pb.Piece(text="")]  # or a first piece of ids would keep BOS away
    if others and tokens.HasField("repository") and tokens.HasField("file"):
        pieces += [_token(tokens.repository), pb.Piece(text="project\n")]
        for other in others:
            pieces += [_token(tokens.file), pb.Piece(text=f"{other.filename}\n{other.text}")]
        pieces += [_token(tokens.file), pb.Piece(text="current\n")]
    else:
        pieces += [pb.Piece(text=f"{other.text}\n\n") for other in others]
    middle = _token(tokens.suffix), pb.Piece(text=suffix), _token(tokens.middle)
    return [*pieces, _token(tokens.prefix), prefix, *middle]


class _Lines:
    """Ends an answer at the start of a line, for its indentation or for the time."""

    def __init__(self, request: InfillRequest) -> None:
        self.has_ended = False
        self._least_indent = request.n_indent
        self._most_s = request.t_max_predict_ms / 1000
        self._began_at: float | None = None
        self._indent: str | None = None  # held back, while a new line has nothing else

    def feed(self, text: str) -> str:
        self._began_at = self._began_at or time.monotonic()
        is_late = 0 < self._most_s < time.monotonic() - self._began_at
        kept = ""
        for character in text:
            if self._indent is not None and character in " \t":
                self._indent += character
                continue
            is_shallow = self._indent is not None and len(self._indent) < self._least_indent
            if is_shallow and character not in "\r\n":
                self.has_ended = True
                break
            kept += (self._indent or "") + character
            self._indent = "" if character == "\n" else None
            if is_late and character == "\n":
                self.has_ended = True
                break
        return kept

    def rest(self) -> str:
        return "" if self.has_ended else self._indent or ""


def _selected(result: Json, paths: Sequence[str]) -> Json:
    """A path is such as timings/prompt_n."""
    selected = {}
    for path in paths:
        first, _, second = path.partition("/")
        value = result.get(first)
        value = value.get(second) if second and isinstance(value, dict) else value
        if value is not None:
            selected[path] = value
    return selected if paths else result


class _Writer:
    def __init__(self, request: InfillRequest, started: Started) -> None:
        self._request = request
        self._started = started

    async def whole(self) -> Json:
        chunks = [chunk async for chunk in self.events() if chunk]
        result = chunks[-1] | {"content": "".join(chunk["content"] for chunk in chunks)}
        return _selected(result, self._request.response_fields)

    async def events(self) -> AsyncIterator[Event]:
        counter = UsageCounter(self._started.prompt_tokens)
        lines = _Lines(self._request)
        usage = pb.Usage()
        async with aclosing(self._started.arrivals) as arrivals:
            async for arrival in arrivals:
                if arrival is None:
                    yield None
                    continue
                response = arrival[1]
                if not response.tokens:
                    continue
                usage.MergeFrom(response.usage)
                text = lines.feed(response.text) if self._request.max_tokens else ""
                if lines.has_ended:
                    response.finish_reason = pb.FINISH_REASON_LENGTH
                    response.usage.CopyFrom(usage)
                counter.add(0, response)
                if response.finish_reason:
                    yield {"content": text + lines.rest(), **self._ending(response, counter)}
                    return
                if text:
                    yield {"content": text, "stop": False}

    def _ending(self, response: pb.GenerateResponse, counter: UsageCounter) -> Infilled:
        timings = counter.timings()
        return {
            "stop": True,
            "stop_type": _STOP_TYPES.get(response.finish_reason, "limit"),
            "stopping_word": response.stop,
            "model": self._started.session.info.name,
            "tokens_predicted": timings["predicted_n"] if self._request.max_tokens else 0,
            "tokens_evaluated": self._started.prompt_tokens,
            "tokens_cached": timings["cache_n"],
            "truncated": False,
            "timings": timings,
        }


async def reply(balancer: Balancer, request: InfillRequest) -> Reply:
    async def attempt(session: Session) -> Started:
        max_tokens = None if request.max_tokens == -1 else request.max_tokens or 1
        options = request.to_proto(max_tokens, request.stop)
        prefix = pb.Piece(text=request.input_prefix + request.prompt)
        pieces = infill_prompt(session.info, prefix, request.input_suffix, request.input_extra)
        options.prompt.extend(pieces)
        return await start(session, [options])

    files = "".join(other.filename for other in request.input_extra[:1])
    started = await balancer.attempt(attempt, request.cache_salt + files)
    writer = _Writer(request, started)
    return Reply(
        started,
        writer.events,
        writer.whole,
        keep_alive=lambda: {"content": "", "stop": False},
        failure=errors.openai_body,
        names_events=False,
        says_done=False,
    )
