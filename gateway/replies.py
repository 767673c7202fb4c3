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


def _usage(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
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

    def __init__(self, model: str, wants_logprobs: bool) -> None:
        self._head = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._wants_logprobs = wants_logprobs

    async def whole(self, responses: AsyncIterator[pb.GenerateResponse]) -> Json:
        parts = [response async for response in responses]
        text = "".join(part.text for part in parts)
        tokens = [token for part in parts for token in part.tokens]
        choice = self._choice(self._whole_content(text), tokens, parts[-1].finish_reason)
        usage = _usage(parts[-1].usage)
        return self._head | {"object": self._whole_object, "choices": [choice], "usage": usage}

    async def chunks(
        self, responses: AsyncIterator[pb.GenerateResponse], with_usage: bool
    ) -> AsyncIterator[Json]:
        head = self._head | {"object": self._chunk_object} | ({"usage": None} if with_usage else {})
        for opening in self._openings():
            yield head | {"choices": [self._choice(opening, [], 0)]}
        async for response in responses:
            if response.text or response.finish_reason or self._wants_logprobs:
                content = self._chunk_content(response.text)
                yield head | {
                    "choices": [self._choice(content, response.tokens, response.finish_reason)]
                }
            if response.finish_reason and with_usage:
                yield head | {"choices": [], "usage": _usage(response.usage)}

    def _choice(self, content: Json, tokens: Sequence[pb.Token], finish_reason: Any) -> Json:
        # Control tokens are not part of the text, so they are not among its logprobs.
        shown = [token for token in tokens if not token.control]
        return {
            "index": 0,
            **content,
            "logprobs": self._logprobs(shown) if self._wants_logprobs else None,
            "finish_reason": _FINISH_REASONS.get(finish_reason),
        }

    def _openings(self) -> list[Json]:
        return []

    @abstractmethod
    def _whole_content(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[pb.Token]) -> Json: ...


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

    def _logprobs(self, tokens: Sequence[pb.Token]) -> Json:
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
    _offset = 0  # characters of the completion so far

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    _chunk_content = _whole_content

    def _logprobs(self, tokens: Sequence[pb.Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in token.spelling)  # first bytes
        return {
            "tokens": [_text(token) for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
            "top_logprobs": [{_text(c): _logprob(c) for c in (*t.candidates, t)} for t in tokens],
            "text_offset": offsets,
        }
