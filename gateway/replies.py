"""The bodies of OpenAI's replies, whole and streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeAlias

from moesplit.v1 import inference_pb2 as pb

Json: TypeAlias = dict[str, Any]

_FINISH_REASONS = {
    pb.FINISH_REASON_END_TOKEN: "stop",
    pb.FINISH_REASON_STOP_STRING: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}


def _usage(usages: dict[int, pb.Usage]) -> Json:
    first, generated = usages[0], sum(usage.completion_tokens for usage in usages.values())
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": first.prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }


def _text(token: pb.Token) -> str:
    try:
        return token.spelling.decode()
    except UnicodeDecodeError:  # part of a character, written as OpenAI writes it
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


def _logprob(token: pb.Token) -> float:
    return max(token.logprob, -9999.0)  # JSON has no infinity


class Reply(ABC):
    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: str, wants_logprobs: bool, choices: int) -> None:
        self._head = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._wants_logprobs = wants_logprobs
        self._indices = range(choices)
        self._offsets = [0] * choices  # characters of each completion so far

    async def whole(self, responses: AsyncIterator[pb.GenerateResponse]) -> Json:
        merged, texts = (
            [pb.GenerateResponse() for _ in self._indices],
            [[""] for _ in self._indices],
        )
        async for response in responses:
            merged[response.choice].MergeFrom(response)
            texts[response.choice].append(response.text)
        choices = [
            self._choice(self._whole_content("".join(t)), m)
            for m, t in zip(merged, texts, strict=True)
        ]
        usage = _usage({part.choice: part.usage for part in merged})
        return self._head | {"object": self._whole_object, "choices": choices, "usage": usage}

    async def chunks(
        self, responses: AsyncIterator[pb.GenerateResponse], with_usage: bool
    ) -> AsyncIterator[Json]:
        head = self._head | {"object": self._chunk_object} | ({"usage": None} if with_usage else {})
        usages = {}
        for index in self._indices:
            for opening in self._openings():
                yield head | {"choices": [self._choice(opening, pb.GenerateResponse(choice=index))]}
        async for response in responses:
            if response.text or response.finish_reason or self._wants_logprobs:
                yield head | {
                    "choices": [self._choice(self._chunk_content(response.text), response)]
                }
            if response.finish_reason:
                usages[response.choice] = response.usage
        if with_usage:
            yield head | {"choices": [], "usage": _usage(usages)}

    def _choice(self, content: Json, response: pb.GenerateResponse) -> Json:
        # Control tokens are not part of the text, so they are not among its logprobs.
        shown = [token for token in response.tokens if not token.control]
        return {
            "index": response.choice,
            **content,
            "logprobs": self._logprobs(response.choice, shown) if self._wants_logprobs else None,
            "finish_reason": _FINISH_REASONS.get(response.finish_reason),
        }

    def _openings(self) -> list[Json]:
        return []

    @abstractmethod
    def _whole_content(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[pb.Token]) -> Json: ...


class ChatReply(Reply):
    _id_prefix, _whole_object, _chunk_object = (
        "chatcmpl",
        "chat.completion",
        "chat.completion.chunk",
    )

    def _openings(self) -> list[Json]:
        return [{"delta": {"role": "assistant", "content": ""}}]

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_content(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, index: int, tokens: Sequence[pb.Token]) -> Json:
        def entry(token: pb.Token) -> Json:
            return {
                "token": _text(token),
                "logprob": _logprob(token),
                "bytes": list(token.spelling),
            }

        return {
            "content": [
                entry(t) | {"top_logprobs": [entry(c) for c in t.candidates]} for t in tokens
            ]
        }


class CompletionReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    _chunk_content = _whole_content

    def _logprobs(self, index: int, tokens: Sequence[pb.Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(
                byte & 0xC0 != 0x80 for byte in token.spelling
            )  # first bytes
        return {
            "tokens": [_text(token) for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
            "top_logprobs": [{_text(c): _logprob(c) for c in (*t.candidates, t)} for t in tokens],
            "text_offset": offsets,
        }
