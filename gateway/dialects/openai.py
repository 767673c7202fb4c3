"""What OpenAI's chat and completions have in common."""

import time
from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal, NotRequired, Self

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from gateway.conversation import Json, new_id
from gateway.dialects.common import Body, Items, Options, Stops
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.request_limits import MAX_CHOICES

FinishReason = Literal["stop", "length", "tool_calls"]

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_logprobs": (),
}


class CachedTokens(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class Candidate(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Candidate):
    top_logprobs: list[Candidate]


class Timings(TypedDict):
    """As llama-server gives them. A prompt's time leaves out its wait in the queue."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class Head(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[Usage]
    timings: NotRequired[Timings]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    body: Json = Field(default={}, alias="schema")


class ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema", "json"] | None = None
    json_schema: JsonSchema | None = None

    def to_schema(self) -> Json | None:
        if self.type == "text" or not (self.type or self.json_schema or self.body):
            return None
        return (self.json_schema or self).body or {"type": "object"}


class OpenAiOptions(Options):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stops = []
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    grammar: str = Field("", description="Lark or GBNF, for the whole output")
    json_schema: Json | None = Field(
        None, description="Also as guided_json, or in structured_outputs"
    )
    guided_regex: str | None = None
    guided_choice: Annotated[Items[str], Field(min_length=1)] | None = None

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = Options.unsupported | _UNSUPPORTED

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        kinds = self.grammar or None, self.guided_regex, self.guided_choice, self.json_schema
        is_doubled = self.json_schema is not None and self.response_format.to_schema()
        if is_doubled or sum(kind is not None for kind in kinds) > 1:
            raise ValueError("give only one of a format, a schema, a grammar, a regex and a choice")
        return self

    def to_schema(self) -> Json | None:
        return self.response_format.to_schema() if self.json_schema is None else self.json_schema

    def to_request(self, max_tokens: int | None, candidates: int | None) -> pb.GenerateRequest:
        return self.to_proto(
            max_tokens, self.stop, n=self.n, top_logprobs=candidates, constraint=self._constraint()
        )

    def _constraint(self) -> pb.Constraint | None:
        if self.guided_regex is not None:
            return pb.Constraint(regex=self.guided_regex)
        if self.guided_choice:
            spelled = ("".join(f"\\x{{{ord(c):x}}}" for c in each) for each in self.guided_choice)
            return pb.Constraint(regex="|".join(spelled))
        return pb.Constraint(grammar=self.grammar) if self.grammar else None


class UsageCounter:
    """Adds up the usage of several prompts and choices."""

    def __init__(self, first_prompt_tokens: int) -> None:
        self._prompts = {0: pb.Usage(prompt_tokens=first_prompt_tokens)}
        self._generated = 0
        self._prefill_s = 0.0
        self._first_token_at = self._last_token_at = 0.0
        self._gaps = 0  # between tokens, which is what those two times span

    def add(self, index: int, response: pb.GenerateResponse) -> None:
        if response.tokens:
            self._last_token_at = time.monotonic()
            self._gaps += len(response.tokens) - (not self._first_token_at)
            self._first_token_at = self._first_token_at or self._last_token_at
            self._prefill_s = max(self._prefill_s, response.timings.prefill_s)
        self._generated += len(response.tokens)
        if response.finish_reason and not response.choice:
            self._prompts[index] = response.usage

    def usage(self) -> Usage:
        prompts = sum(usage.prompt_tokens for usage in self._prompts.values())
        cached = sum(usage.cached_tokens for usage in self._prompts.values())
        return {
            "prompt_tokens": prompts,
            "completion_tokens": self._generated,
            "total_tokens": prompts + self._generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def timings(self) -> Timings:
        usage = self.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        computed = usage["prompt_tokens"] - cached
        decode_s = self._last_token_at - self._first_token_at
        return {
            "cache_n": cached,
            "prompt_n": computed,
            "prompt_ms": _ratio(1000 * self._prefill_s, 1),
            "prompt_per_token_ms": _ratio(1000 * self._prefill_s, computed),
            "prompt_per_second": _ratio(computed, self._prefill_s),
            "predicted_n": self._generated,
            "predicted_ms": _ratio(1000 * decode_s, 1),
            "predicted_per_token_ms": _ratio(1000 * decode_s, self._gaps),
            "predicted_per_second": _ratio(self._gaps, decode_s),
        }


def _ratio(amount: float, per: float) -> float:
    return round(amount / per, 3) if per else 0.0


class Chunks:
    """The envelope of a stream's choices."""

    def __init__(self, head: Head, options: StreamOptions, usage_counter: UsageCounter) -> None:
        self._head: Json = {**head} | ({"usage": None} if options.include_usage else {})
        self._options = options
        self._usage_counter = usage_counter

    def of(self, choice: Mapping[str, object]) -> Json:
        chunk = self._head | {"choices": [choice]}
        if choice["finish_reason"]:
            chunk["timings"] = self._usage_counter.timings()
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = self._usage_counter.usage()
        return chunk

    def last(self) -> list[Json]:
        totals = {"usage": self._usage_counter.usage(), "timings": self._usage_counter.timings()}
        return [self._head | {"choices": []} | totals] * self._options.include_usage


def head_of(prefix: str, kind: str, model: str) -> Head:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}


def spelling_of(token: pb.Token) -> str:
    try:
        return token.spelling.decode()
    except UnicodeDecodeError:  # part of a character, written as OpenAI writes it
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


def logprob_of(token: pb.Token) -> float:
    return max(token.logprob, -9999.0)  # JSON has no infinity


def token_logprobs(tokens: Iterable[pb.Token]) -> list[TokenLogprob]:
    def entry(token: pb.Token) -> Candidate:
        return {
            "token": spelling_of(token),
            "logprob": logprob_of(token),
            "bytes": list(token.spelling),
        }

    # Control tokens are not part of the text, so they are not among its logprobs.
    return [
        {**entry(token), "top_logprobs": list(map(entry, token.candidates))}
        for token in tokens
        if not token.control
    ]
