"""The reply of Anthropic's Messages, whole and as events."""

import base64
import hashlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import Arguments, Call, CallStart, Json, Part, Text, Thought, new_id
from gateway.dialects.common import Event, Reply
from gateway.dialects.messages_input import MessagesRequest
from gateway.offloading import compute
from gateway.upstream.answering import Answer, answer
from gateway.upstream.balancer import Balancer
from gateway.upstream.choice_reader import AnswerUpdate, Finish
from moesplit.v1 import inference_pb2 as pb

_STOP_REASONS: dict[Finish, str] = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "length": "max_tokens",
    "calls": "tool_use",
}


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class OutputBlock(TypedDict):
    type: Literal["text", "thinking", "tool_use"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[Json]


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage


def _usage(prompt_tokens: int, cached: int = 0, generated: int = 0) -> MessageUsage:
    return {
        "input_tokens": prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


def _signature(thinking: str) -> str:
    """Clients drop thinking that has none. It is not checked when it comes back."""
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


class _Writer:
    """The whole message is what its events build up."""

    def __init__(self, running: Answer, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._context_tokens = running.started.session.info.context_tokens
        self._updates = running.updates
        self._is_open = False
        self._message: AnthropicMessage = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": running.started.session.info.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(running.started.prompt_tokens),
        }

    async def whole(self) -> AnthropicMessage:
        async for _ in self.events():
            pass
        return self._message

    async def events(self) -> AsyncIterator[Event]:
        yield {"type": "message_start", "message": self._message}
        async for update in self._updates:
            for event in self._events_of(update) if update else [None]:
                yield event

    def _events_of(self, update: AnswerUpdate) -> Iterator[Json]:
        for part in update.parts if self._max_tokens != 0 else []:
            yield from self._add(part)
        if update.finish:
            yield from self._close()
            yield from self._finish(update.finish, update.response)

    def _finish(self, finish: Finish, response: pb.GenerateResponse) -> Iterator[Json]:
        usage = response.usage
        generated = usage.completion_tokens
        reason = _STOP_REASONS[finish]
        is_full = usage.prompt_tokens + generated >= self._context_tokens
        if self._max_tokens == 0:
            generated = 0
            reason = "max_tokens"
        elif finish == "length" and generated != self._max_tokens and is_full:
            reason = "model_context_window_exceeded"
        stop = response.stop if reason == "stop_sequence" else None
        message = self._message
        message["stop_reason"] = reason
        message["stop_sequence"] = stop
        message["usage"] = _usage(usage.prompt_tokens, usage.cached_tokens, generated)
        delta = {"stop_reason": reason, "stop_sequence": stop}
        yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def _add(self, part: Part) -> Iterator[Json]:
        if isinstance(part, Text | Thought):
            yield from self._write(part)
        elif isinstance(part, CallStart):
            yield from self._open(
                {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            )
        elif isinstance(part, Arguments):
            yield self._delta({"type": "input_json_delta", "partial_json": part.text})
        else:
            if isinstance(part, Call):
                self._message["content"][-1]["input"] = json.loads(part.arguments)
            yield from self._close()

    def _write(self, part: Text | Thought) -> Iterator[Json]:
        blocks = self._message["content"]
        kind: Literal["text", "thinking"] = "text" if isinstance(part, Text) else "thinking"
        if not (self._is_open and blocks[-1]["type"] == kind):
            yield from self._open(
                {"type": kind, "text": ""}
                if kind == "text"
                else {"type": kind, "thinking": "", "signature": ""}
            )
        blocks[-1][kind] += part.text
        yield self._delta({"type": f"{kind}_delta", kind: part.text})

    def _open(self, block: OutputBlock) -> Iterator[Json]:
        yield from self._close()
        self._message["content"].append(block)
        self._is_open = True
        yield {
            "type": "content_block_start",
            "index": len(self._message["content"]) - 1,
            "content_block": block,
        }

    def _delta(self, delta: Json) -> Json:
        return {
            "type": "content_block_delta",
            "index": len(self._message["content"]) - 1,
            "delta": delta,
        }

    def _close(self) -> Iterator[Json]:
        if not self._is_open:
            return
        self._is_open = False
        blocks = self._message["content"]
        if blocks[-1]["type"] == "thinking":
            blocks[-1]["signature"] = _signature(blocks[-1]["thinking"])
            yield self._delta({"type": "signature_delta", "signature": blocks[-1]["signature"]})
        yield {"type": "content_block_stop", "index": len(blocks) - 1}


async def reply(balancer: Balancer, request: MessagesRequest) -> Reply:
    # To fill the cache, one token is generated and dropped.
    max_tokens = 1 if request.max_tokens == 0 else request.max_tokens
    options = request.to_proto(max_tokens, request.stop_sequences)
    running = await answer(
        balancer, await compute(request.to_conversation), options, request.stream
    )
    writer = _Writer(running, request.max_tokens)
    return Reply(
        running.started,
        writer.events,
        writer.whole,
        lambda: {"type": "ping"},
        errors.anthropic_body,
        True,
    )
