"""The bodies of OpenAI's requests, and the GenerateRequest that each stands for."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from gateway.template import ChatTemplate
from moesplit.errors import InvalidRequest
from moesplit.v1 import inference_pb2 as pb

_MAX_UINT32 = 2**32 - 1

Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Candidates = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[StrictInt, Field(ge=0, le=_MAX_UINT32)]

# Options that would change the answer, with the values that leave it alone. Ignoring any other
# value would answer a question that was not asked.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class JsonSchema(BaseModel):
    body: dict[str, Any] | bool = Field(True, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def to_proto(self) -> pb.Constraint | None:
        if self.type != "json_schema":
            return pb.Constraint(json_object=True) if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest("response_format lacks its json_schema")
        return pb.Constraint(json_schema=json.dumps(self.json_schema.body))


class _Request(BaseModel):
    """Unknown fields are ignored, and so is `model`: a gateway has only one."""

    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # -1, like 0, keeps all
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.001, le=100)] | None = None
    logit_bias: dict[Annotated[int, Field(ge=0, le=_MAX_UINT32)], Bias] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    cache_salt: str | None = None
    response_format: ResponseFormat | None = None
    seed: int | None = None
    stop: list[str] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        for name, harmless in _UNSUPPORTED.items():
            if isinstance(body, dict) and body.get(name) not in (None, *harmless):
                raise ValueError(f"{name} is not supported; leave it out")
        return body

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _to_proto(
        self, prompt: list[pb.Piece], max_tokens: int | None, top_logprobs: int | None
    ) -> pb.GenerateRequest:
        return pb.GenerateRequest(
            prompt=prompt,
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
            ),
            max_tokens=max_tokens and min(max_tokens, _MAX_UINT32),
            stop=filter(None, self.stop or []),
            top_logprobs=top_logprobs,
            ignore_eos=bool(self.ignore_eos),
            n=self.n,
            cache_salt=self.cache_salt or "",
            constraint=self.response_format.to_proto() if self.response_format else None,
        )


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        texts = []
        for part in content:
            match part:
                case {"type": "text", "text": str(text)}:
                    texts.append(text)
                case _:
                    raise ValueError("this model takes text only")
        return "".join(texts)


class ChatRequest(_Request):
    messages: Annotated[list[Message], Field(min_length=1, max_length=16384)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Candidates | None = None

    def to_proto(self, template: ChatTemplate) -> pb.GenerateRequest:
        turns = [("system" if m.role == "developer" else m.role, m.content) for m in self.messages]
        candidates = (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self._to_proto(template.render(turns), max_tokens, candidates)


class CompletionRequest(_Request):
    prompt: str | list[TokenId]
    max_tokens: Count | None = 16
    logprobs: Candidates | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _single(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("send one prompt in each request")
            return prompt[0]
        return prompt

    def to_proto(self, template: ChatTemplate) -> pb.GenerateRequest:
        """A raw prompt is its author's own markup, so control tokens in it count."""
        if isinstance(self.prompt, str):
            piece = pb.Piece(markup=self.prompt)
        else:
            piece = pb.Piece(ids=pb.TokenIds(ids=self.prompt))
        return self._to_proto([piece], self.max_tokens, self.logprobs)
