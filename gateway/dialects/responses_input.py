"""The request of OpenAI's Responses. Nothing is stored, so it has the whole conversation."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from gateway.conversation import Call, Conversation, Json, Message, Tool, thinking_variables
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
from gateway.dialects.openai import ResponseFormat
from gateway.tool_formats.calls import TOOL_NAME
from moesplit.errors import InvalidRequest

_STATELESS = "this server stores nothing, so send the whole conversation as input"
_CALLABLE_TYPES = ("function", "custom")
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Item(Body):
    """Those of other types than messages, calls, their outputs and reasoning are skipped."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Items[ContentPart] = ""
    summary: Items[ContentPart] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: str | Items[ContentPart] = ""

    def to_message(self) -> Message | None:
        text, has_media = text_of(self.content)
        match self.type:
            case "message":
                return Message(
                    "system" if self.role == "developer" else self.role, text, has_media=has_media
                )
            case "reasoning":
                return Message("assistant", reasoning=text or text_of(self.summary)[0])
            case "function_call" | "custom_tool_call":
                arguments = (
                    self.arguments if self.type == "function_call" else {"input": self.input}
                )
                written = arguments if isinstance(arguments, str) else json.dumps(arguments)
                return Message(
                    "assistant",
                    calls=(Call(_flat_name(self.namespace, self.name), written, self.call_id),),
                )
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", text_of(self.output)[0], call_id=self.call_id)
            case "item_reference":
                raise InvalidRequest(f"item_reference is not supported: {_STATELESS}")
        return None


class CustomFormat(Body):
    definition: str = ""


class PlainTool(Body):
    """Hosted ones, such as web_search, are skipped."""

    type: str = "function"
    name: ToolName | None = None
    description: str = ""
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat = CustomFormat()

    def to_tool(self, namespace: str) -> Tool:
        name = _flat_name(namespace, self.name or "")
        if self.type != "custom":
            return Tool.of(name, self.description, self.parameters, self.strict)
        grammar = f"\n\n`input` follows this grammar:\n{self.format.definition}" * bool(
            self.format.definition
        )
        return Tool(name, self.description + grammar, _CUSTOM_PARAMETERS)


class ResponsesTool(PlainTool):
    tools: Annotated[
        Items[PlainTool], Field(max_length=MAX_TOOLS, description="Of a namespace")
    ] = []


class NamedChoice(Body):
    type: Literal["function", "custom"]
    name: str


class AllowedTool(Body):
    """A namespace stands for all of its tools. Hosted ones are skipped."""

    type: str = "function"
    name: str = ""
    namespace: str = ""


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[AllowedTool], Field(max_length=MAX_TOOLS)]

    def names(self, usable: Iterable[tuple[str, PlainTool]]) -> frozenset[str]:
        spaces = {tool.name for tool in self.tools if tool.type == "namespace"}
        return frozenset(
            [_flat_name(t.namespace, t.name) for t in self.tools if t.type in _CALLABLE_TYPES]
            + [tool.to_tool(space).name for space, tool in usable if space and space in spaces]
        )


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat(type="text")


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesRequest(Options):
    input: str | Annotated[Items[Item], Field(max_length=MAX_MESSAGES)] = ""
    instructions: str = ""
    tools: Annotated[Items[ResponsesTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = {}
    previous_response_id: str = Field("", description="Refused")
    conversation: str | Json = Field("", description="Refused")
    background: bool = Field(False, description="Refused")

    def usable_tools(self) -> Iterator[tuple[str, PlainTool]]:
        """Each with its namespace."""
        for outer in self.tools:
            is_space = outer.type == "namespace"
            for tool in outer.tools if is_space else [outer]:
                if tool.type in _CALLABLE_TYPES:
                    if not tool.name:
                        raise InvalidRequest("a function in tools has no name")
                    namespace = (outer.name or "") if is_space else ""
                    name = _flat_name(namespace, tool.name)
                    if not re.fullmatch(TOOL_NAME, name):
                        raise InvalidRequest(f"with its namespace, the name {name} is too long")
                    yield namespace, tool

    def to_conversation(self) -> Conversation:
        if self.previous_response_id or self.conversation or self.background:
            raise InvalidRequest(
                f"previous_response_id, conversation and background are not supported: {_STATELESS}"
            )
        messages = [Message("system", self.instructions)] * bool(self.instructions)
        items = (
            [Item(content=self.input or "")]
            if isinstance(self.input, str)
            else self.input or [Item()]
        )
        for message in filter(None, (item.to_message() for item in items)):
            last = messages[-1] if messages else None
            # One turn's reasoning, text and calls are items of their own.
            if (
                last
                and last.role == message.role == "assistant"
                and len(last.calls) < 256
                and not (last.content and message.content)
            ):
                text = last.content + message.content
                reasoning = last.reasoning + message.reasoning
                messages[-1] = replace(
                    last, content=text, reasoning=reasoning, calls=last.calls + message.calls
                )
            else:
                messages.append(message)
        choice = self.tool_choice
        allowed = None
        if isinstance(choice, AllowedToolsChoice):
            allowed = choice.names(self.usable_tools())
            choice = choice.mode
        return Conversation(
            messages,
            [tool.to_tool(namespace) for namespace, tool in self.usable_tools()],
            "required" if isinstance(choice, NamedChoice) else choice,
            choice.name if isinstance(choice, NamedChoice) else None,
            self.parallel_tool_calls,
            self.text.format.to_schema(),
            thinking_variables(effort=self.reasoning.effort) | self.chat_template_kwargs,
            allowed_tools=allowed,
        )
