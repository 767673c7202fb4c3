"""What the dialects share: the options of generation, content parts, and the shape of a reply."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from gateway.conversation import IMAGE_EDGE, MEDIA_NOTE, Json
from gateway.dialects.other_servers import OF_SOME_ROUTES, UNSUPPORTED, in_our_words
from gateway.tool_formats.calls import TOOL_NAME
from gateway.upstream.answering import Started
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.request_limits import BIAS_RANGE, MAX_LISTED, MAX_TOP_LOGPROBS, SAMPLING_RANGES

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
_THOUGHT_TYPES = ("thinking", "reasoning", "redacted_thinking")
_CHOICE_ALIASES = {"any": "required", "": "auto"}
_PART_WORDS = ("text", "image", "audio", "video", "file", "document")  # in the type of a part
_PAYLOADS = frozenset(
    ["text", "source", "data", "file", "file_id", "file_data", "input_audio"]
    + [f"{kind}_url" for kind in ("image", "audio", "video", "file")]
)
_MAX_UINT32 = 2**32 - 1

_Item = TypeVar("_Item")
# Otherwise a long list of wrong items makes an error of each, which takes seconds.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
# Clients of llama-server and LM Studio send -1 for no limit.
TokenLimit = Annotated[Count | None, BeforeValidator(lambda n: None if n == -1 else n, int | None)]
Candidates = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[StrictInt, Field(ge=0, le=_MAX_UINT32)]
ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
Stops = Annotated[
    Items[str], BeforeValidator(lambda s: [s] if isinstance(s, str) else s, str | list[str])
]
_Bias = Annotated[float, Field(ge=BIAS_RANGE[0], le=BIAS_RANGE[1])]

# An event of a stream. A keep-alive becomes one only if nothing else has been sent since the last.
Event: TypeAlias = Json | None


def _canonical_choice(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") in ("auto", "none", "required", "any"):
        choice = choice["type"]
    return _CHOICE_ALIASES.get(choice, choice) if isinstance(choice, str) else choice


ChoiceMode = Annotated[Literal["auto", "none", "required"], BeforeValidator(_canonical_choice)]


def _range_of(name: str) -> Any:
    low, high = SAMPLING_RANGES[name]
    return Field(ge=low, le=high)


_LastN = Annotated[int, _range_of("penalty_last_n")] | None


class Body(BaseModel):
    """Unknown fields are ignored, and null counts as absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body


def refuse_unsupported(body: Any, harmless: dict[str, tuple[object, ...]]) -> Any:
    """For options that would change the answer, each with the values that leave it alone."""
    for name, values in harmless.items():
        if isinstance(body, dict) and body.get(name) not in (None, *values):
            raise ValueError(f"{name} is not supported; leave it out")
    return body


class Options(Body):
    model: str = Field("", description="Any name will do, unless the gateway has several models")
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, _range_of("top_p")] | None = None
    top_k: Annotated[int, Field(ge=-1, description="-1 and 0 keep all")] | None = None
    min_p: Annotated[float, _range_of("min_p")] | None = None
    presence_penalty: Annotated[float, _range_of("presence_penalty")] | None = None
    frequency_penalty: Annotated[float, _range_of("frequency_penalty")] | None = None
    repetition_penalty: Annotated[float, _range_of("repetition_penalty")] | None = None
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0, le=_MAX_UINT32)], _Bias],
        Field(fail_fast=True),
    ] = {}
    seed: int | None = Field(None, description="-1 is a new one each time")
    repeat_last_n: _LastN = None
    dry_multiplier: Annotated[float, _range_of("dry_multiplier")] | None = None
    dry_base: Annotated[float, _range_of("dry_base")] | None = None
    dry_allowed_length: Annotated[int, _range_of("dry_allowed_length")] | None = None
    dry_penalty_last_n: _LastN = None
    dry_sequence_breakers: Annotated[Items[str], Field(max_length=MAX_LISTED)] | None = None
    min_tokens: Annotated[int, Field(ge=0, le=_MAX_UINT32)] = 0
    stop_token_ids: Annotated[Items[TokenId], Field(max_length=MAX_LISTED)] = []
    bad_words: Annotated[Items[str], Field(max_length=MAX_LISTED)] = []
    ignore_eos: bool = False
    cache_salt: str = Field("", description="Only requests with the same one share cached prefixes")

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = UNSUPPORTED

    @model_validator(mode="before")
    @classmethod
    def _from_other_servers(cls, body: Any) -> Any:
        lacking = {k: v for k, v in OF_SOME_ROUTES.items() if k not in cls.model_fields}
        return refuse_unsupported(in_our_words(refuse_unsupported(body, cls.unsupported)), lacking)

    def to_proto(
        self, max_tokens: int | None, stops: Iterable[str] = (), **rest: Any
    ) -> pb.GenerateRequest:
        breakers = self.dry_sequence_breakers
        return pb.GenerateRequest(
            sampling=pb.Sampling(
                temperature=self.temperature,
                top_k=None if self.top_k is None else min(max(self.top_k, 0), _MAX_UINT32),
                top_p=self.top_p,
                min_p=self.min_p,
                presence_penalty=self.presence_penalty,
                frequency_penalty=self.frequency_penalty,
                repetition_penalty=self.repetition_penalty,
                logit_bias=self.logit_bias,
                seed=None if self.seed is None else self.seed % 2**64,
                penalty_last_n=self.repeat_last_n,
                dry_multiplier=self.dry_multiplier,
                dry_base=self.dry_base,
                dry_allowed_length=self.dry_allowed_length,
                dry_penalty_last_n=self.dry_penalty_last_n,
                dry_sequence_breakers=None
                if breakers is None
                else pb.Texts(texts=filter(None, breakers)),
            ),
            max_tokens=max_tokens and min(max_tokens, _MAX_UINT32),
            stop=filter(None, stops),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            min_tokens=self.min_tokens,
            stop_token_ids=self.stop_token_ids,
            bad_words=filter(None, self.bad_words),
            **rest,
        )


class ContentPart(Body):
    """Any that is neither text nor an image is an attachment."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[Json] = ""
    image_url: Any = Field(None, description="A data: URL, or an object with one as its `url`")
    data: Any = Field(None, description="An image's base64, as MCP has it")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, part: Any) -> Any:
        return {"text": part} if isinstance(part, str) else part

    @property
    def thought(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(str(part.get("text", "")) for part in self.thinking)
        return self.thinking or (self.text or "" if self.type in _THOUGHT_TYPES else "")

    @property
    def image(self) -> str:
        """Its URL, if it is one."""
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        if self.type == "image" and isinstance(self.data, str):
            return f"data:;base64,{self.data}"
        return url if isinstance(url, str) else ""

    @property
    def words(self) -> str | None:
        if self.type in _THOUGHT_TYPES:
            return ""
        if url := self.image:
            return f"{self.text or ''}{IMAGE_EDGE}{url}{IMAGE_EDGE}"
        if self.text is not None:
            return self.text
        return self.refusal or ("" if self.type.endswith("text") else None)


def _is_part(part: object) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    kind = str(part.get("type", "text" if part.keys() == {"text"} else ""))
    has_payload = not part.keys().isdisjoint(_PAYLOADS) or part.keys() == {"type"}
    return "outcome" in part or (has_payload and any(word in kind for word in _PART_WORDS))


def result_as_content(result: Any) -> Any:
    """A tool's result may be any JSON, besides text and content parts."""
    is_parts = isinstance(result, list) and all(map(_is_part, result))
    if result is None or isinstance(result, str) or is_parts:
        return result
    return json.dumps(result, ensure_ascii=False)


def text_of(content: str | Iterable[ContentPart]) -> tuple[str, bool]:
    """The text, with its images and notes for other attachments, and whether there was any."""
    words = [content] if isinstance(content, str) else [part.words for part in content]
    return lines_of(words), has_attachment(words)


def has_attachment(words: Iterable[str | None]) -> bool:
    return any(each is None or IMAGE_EDGE in each for each in words)


def lines_of(words: Iterable[str | None]) -> str:
    """None stands for an attachment."""
    return "\n".join(filter(None, (MEDIA_NOTE if each is None else each for each in words)))


@dataclass(frozen=True, slots=True)
class Reply:
    """Either `events` or `whole` is used."""

    started: Started | None
    events: Callable[[], AsyncIterator[Event]]
    whole: Callable[[], Awaitable[Any]]
    keep_alive: Callable[[], Json]
    failure: Callable[[Exception], Json]  # the event for one that comes after the headers
    names_events: bool  # by their type
    says_done: bool = True  # at the end of a stream that does not name them
