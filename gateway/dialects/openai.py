"""What OpenAI's chat and completions have in common."""

import time
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from gateway.conversation import Json, new_id
from gateway.dialects.common import Body, Options, Stops, refuse_unsupported
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.request_limits import MAX_CHOICES

FinishReason = Literal["stop", "length", "tool_calls"]

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    **dict.fromkeys(
        [
            "moderation",
            "prompt_logprobs",
            "json_schema",
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
            "structured_outputs",
        ],
        (),
    ),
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


class Head(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[Usage]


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

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        return refuse_unsupported(body, _UNSUPPORTED)

    def to_request(self, max_tokens: int | None, candidates: int | None) -> pb.GenerateRequest:
        constraint = pb.Constraint(grammar=self.grammar) if self.grammar else None
        return self.to_proto(
            max_tokens, self.stop, n=self.n, top_logprobs=candidates, constraint=constraint
        )


class UsageCounter:
    """Adds up the usage of several prompts and choices."""

    def __init__(self, first_prompt_tokens: int) -> None:
        self._prompts = {0: pb.Usage(prompt_tokens=first_prompt_tokens)}
        self._generated = 0

    def add(self, index: int, response: pb.GenerateResponse) -> None:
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


class Chunks:
    """The envelope of a stream's choices."""

    def __init__(self, head: Head, options: StreamOptions, usage_counter: UsageCounter) -> None:
        self._head: Json = {**head} | ({"usage": None} if options.include_usage else {})
        self._options = options
        self._usage_counter = usage_counter

    def of(self, choice: object) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = self._usage_counter.usage()
        return chunk

    def last(self) -> list[Json]:
        return [
            self._head | {"choices": [], "usage": self._usage_counter.usage()}
        ] * self._options.include_usage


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
