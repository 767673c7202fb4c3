"""Anthropic's Messages."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gateway import errors
from gateway.answering import Answer, Finish, Update, answer
from gateway.balancer import Balancer
from gateway.conversation import (
    Call,
    Conversation,
    Json,
    Message,
    Part,
    Text,
    Tool,
    new_id,
    thinking_variables,
)
from gateway.dialects.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    ContentPart,
    Count,
    Event,
    Items,
    Options,
    Reply,
    ToolName,
    text_of,
)

_BILLING_BLOCK = (
    "x-anthropic-billing-header:"  # it differs in every request, which defeats the cache
)
_STOP_REASONS: dict[Finish, str] = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "length": "max_tokens",
    "calls": "tool_use",
}
_NO_CONTENT = (
    "tool_use",
    "tool_result",
    "thinking",
    "redacted_thinking",
    "server_tool_use",
)


class Source(Body):
    type: str = ""
    data: str = ""


class Passage(ContentPart):
    source: Source | str = ""
    tool_name: str = ""
    content: str | Items[ContentPart] | Json = ""

    @property
    def words(self) -> str | None:
        if (
            isinstance(self.source, Source) and self.source.type == "text"
        ):  # a document of plain text
            return self.source.data
        if self.type == "search_result" and not isinstance(self.content, dict):
            return text_of(self.content)[0]
        if self.type == "tool_reference":
            return self.tool_name
        return (
            "" if self.type in _NO_CONTENT or self.type.endswith("_tool_result") else super().words
        )


class Block(Passage):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    is_error: bool = False
    content: str | Items[Passage] | Json = ""  # type: ignore[assignment]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def to_messages(self) -> Iterator[Message]:
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for block in results:
            content = (
                json.dumps(block.content) if isinstance(block.content, dict) else block.content
            )
            yield Message(
                "tool", "Error: " * block.is_error + text_of(content)[0], call_id=block.tool_use_id
            )
        text, has_media = text_of(self.content)
        calls = [
            Call(b.name, json.dumps(b.input), b.id)
            for b in blocks
            if b.type == "tool_use" and self.role == "assistant"
        ]
        if text or not results:
            yield Message(
                self.role,
                text,
                "".join(block.thinking for block in blocks),
                tuple(calls),
                has_media=has_media,
            )


class MessagesTool(Body):
    """One without an input_schema is hosted by Anthropic, and is skipped."""

    name: ToolName = "hosted"
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str


class OutputFormat(Body):
    body: Json = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(Body):
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[ContentPart] = ""
    tools: Annotated[Items[MessagesTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: Json = {}

    def to_conversation(self) -> Conversation:
        blocks = (
            [self.system]
            if isinstance(self.system, str)
            else [text_of([b])[0] for b in self.system]
        )
        system = "\n\n".join(
            filter(
                None, (b.partition("\n")[2] if b.startswith(_BILLING_BLOCK) else b for b in blocks)
            )
        )
        messages = [Message("system", system)] * bool(system) + [
            m for turn in self.messages for m in turn.to_messages()
        ]
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        thinks = self.thinking.type != "disabled" if self.thinking else None
        return Conversation(
            messages,
            [
                Tool.of(t.name, t.description, t.input_schema, t.strict)
                for t in self.tools
                if t.input_schema is not None
            ],
            "auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            choice.name if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            form.body if form else None,
            thinking_variables(thinks, self.output_config.effort) | self.chat_template_kwargs,
            messages[-1].role == "assistant" and not messages[-1].calls,
        )


class MessagesRequest(Options, CountRequest):
    max_tokens: Count | None = None
    stop_sequences: Items[str] = []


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
        self._updates, self._is_open = running.updates, False
        self._message: AnthropicMessage = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": running.started.link.info.name,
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

    def _events_of(self, update: Update) -> Iterator[Json]:
        for part in update.parts:
            yield from self._add(part)
        if update.finish:
            yield from self._close()
            message, usage = self._message, update.response.usage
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
        request.to_conversation(),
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
