"""The reply of Anthropic's Messages, whole and as events."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import (
    Call,
    Json,
    Part,
    Text,
    new_id,
)
from gateway.dialects.common import (
    Event,
    Reply,
)
from gateway.dialects.messages_input import MessagesRequest
from gateway.offloading import compute
from gateway.upstream.answering import Answer, AnswerUpdate, Finish, answer
from gateway.upstream.balancer import Balancer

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


class _Writer:
    """The whole message is what its events build up."""

    def __init__(self, running: Answer) -> None:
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
        for part in update.parts:
            yield from self._add(part)
        if update.finish:
            yield from self._close()
            message = self._message
            usage = update.response.usage
            message["stop_reason"], message["stop_sequence"] = (
                _STOP_REASONS[update.finish],
                update.response.stop or None,
            )
            message["usage"] = _usage(
                usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            )
            delta = {
                "stop_reason": message["stop_reason"],
                "stop_sequence": message["stop_sequence"],
            }
            yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
            yield {"type": "message_stop"}

    def _add(self, part: Part) -> Iterator[Json]:
        blocks = self._message["content"]
        if isinstance(part, Call):
            yield from self._open(
                {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            )
            blocks[-1]["input"] = json.loads(part.arguments)
            yield self._delta({"type": "input_json_delta", "partial_json": part.arguments})
            yield from self._close()
            return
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
        if self._is_open:
            self._is_open = False
            yield {"type": "content_block_stop", "index": len(self._message["content"]) - 1}


async def reply(balancer: Balancer, request: MessagesRequest) -> Reply:
    running = await answer(
        balancer,
        await compute(request.to_conversation),
        request.to_proto(request.max_tokens, request.stop_sequences),
    )
    writer = _Writer(running)
    return Reply(
        running.started,
        writer.events,
        writer.whole,
        lambda: {"type": "ping"},
        errors.anthropic_body,
        True,
    )
