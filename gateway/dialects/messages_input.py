"""The request of Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gateway.conversation import (
    Call,
    Conversation,
    Json,
    Message,
    Tool,
    thinking_variables,
)
from gateway.dialects.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    ContentPart,
    Count,
    Items,
    Options,
    ToolName,
    text_of,
)

_BILLING_BLOCK = (
    "x-anthropic-billing-header:"  # it differs in every request, which defeats the cache
)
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

    @model_validator(mode="after")
    def _without_media(self) -> Self:
        if self.type != "text":
            self.data = ""  # an image's megabytes
        return self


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
        choice = self.tool_choice
        form = self.output_config.format or self.output_format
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
