"""The request of Anthropic's Messages."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from gateway.conversation import Conversation, Json, Message, Tool, joined, thinking_variables
from gateway.dialects.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    ContentPart,
    Items,
    Options,
    TokenLimit,
    refuse_unsupported,
    text_of,
)
from gateway.dialects.messages_blocks import MessagesTool, Turn
from gateway.dialects.toolbox import Toolbox

_BILLING_BLOCK = "x-anthropic-billing-header:"  # it differs in every request, and defeats the cache
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "compaction": (),
    "thread": ({"type": "create"},),
    "resumption": ({"type": "disabled"}, {"type": "enabled"}, {"type": "enabled", "token": None}),
}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, body: Any) -> Any:
        return {"type": "any" if body == "required" else body} if isinstance(body, str) else body


class Thinking(Body):
    type: str


class OutputFormat(Body):
    body: Json = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(Body):
    model: str = ""
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[ContentPart] = ""
    tools: Annotated[Items[MessagesTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: Json = {}

    @property
    def _system(self) -> str:
        blocks = (
            [self.system]
            if isinstance(self.system, str)
            else [text_of([b])[0] for b in self.system]
        )
        return joined(
            *(b.partition("\n")[2] if b.startswith(_BILLING_BLOCK) else b for b in blocks)
        )

    @property
    def _declared_tools(self) -> list[Tool]:
        """A deferred one waits to be named, unless the search for it would be Anthropic's."""
        is_hosted_search = any(each.type.startswith("tool_search") for each in self.tools)
        lists_all = is_hosted_search or all(each.defer_loading for each in self.tools)
        return [
            replace(tool, is_listed=lists_all or not each.defer_loading)
            for each in self.tools
            if (tool := each.to_tool())
        ]

    def _messages(self, toolbox: Toolbox) -> list[Message]:
        """Results do not clear a system message, which would change the prompt in a tool loop."""
        asks = [at for at, t in enumerate(self.messages) if t.role == "user" and not t.has_results]
        last_ask = max(asks, default=0)
        messages = [Message("system", self._system)] if self._system else []
        for at, turn in enumerate(self.messages):
            converted = list(turn.to_messages(toolbox))
            if turn.clear_at != "next_user_message" or at > last_ask:
                messages += converted
        return messages or [Message("user")]

    def to_conversation(self) -> Conversation:
        toolbox = Toolbox(self._declared_tools)
        messages = self._messages(toolbox)
        choice = self.tool_choice
        form = self.output_config.format or self.output_format
        thinks = self.thinking.type != "disabled" if self.thinking else None
        efforts = [self.output_config.effort, *(t.output_config.effort for t in self.messages)]
        effort = next(filter(None, reversed(efforts)), None)
        return Conversation(
            messages,
            toolbox.tools,
            "auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            choice.name if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            form.body if form else None,
            thinking_variables(thinks, effort) | self.chat_template_kwargs,
            messages[-1].role == "assistant" and not messages[-1].calls,
            toolbox.allowed(),
        )


class MessagesRequest(Options, CountRequest):
    max_tokens: Literal[0] | TokenLimit = Field(None, description="0 only fills the prefix cache")
    stop_sequences: Items[str] = []

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        return refuse_unsupported(body, _UNSUPPORTED)
