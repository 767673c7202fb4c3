"""The request of OpenAI's Responses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, model_validator

from gateway.conversation import Conversation, Json, Message, Tool, thinking_variables
from gateway.dialects.common import (
    MAX_MESSAGES,
    Candidates,
    ChoiceMode,
    Items,
    Options,
    TokenLimit,
    refuse_unsupported,
)
from gateway.dialects.responses_items import Item, ReasoningOptions, TextOptions
from gateway.dialects.responses_tools import (
    AllowedToolsChoice,
    Declared,
    NamedChoice,
    ResponsesTools,
    declared,
)
from gateway.dialects.toolbox import Toolbox

_MOST_CALLS_IN_A_TURN = 256
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "conversation": ("",),
    "background": (False,),
    "n_predict": (-1,),
    "prompt": (),
    "moderation": (),
}


def _with_whole_turns(messages: Iterator[Message]) -> list[Message]:
    """One turn's reasoning, text and calls are items of their own."""
    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else Message("system")
        has_room = len(last.calls) < _MOST_CALLS_IN_A_TURN and not (
            last.content and message.content
        )
        if last.role == message.role == "assistant" and has_room:
            turns[-1] = replace(
                last,
                content=last.content + message.content,
                reasoning=last.reasoning + message.reasoning,
                calls=last.calls + message.calls,
            )
        else:
            turns.append(message)
    return turns


class ResponsesRequest(Options):
    input: str | Annotated[Items[Item], Field(max_length=MAX_MESSAGES)] = ""
    instructions: str = ""
    tools: ResponsesTools = []
    tool_choice: ChoiceMode | AllowedToolsChoice | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenLimit = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = {}
    include: Items[str] = []
    top_logprobs: Candidates = 0
    metadata: Any = {}
    store: bool = True
    previous_response_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if isinstance(body, dict) and isinstance(body.get("prompt"), str):  # not a stored one
            body = body | {"prompt": None}
        return refuse_unsupported(body, _UNSUPPORTED)

    @property
    def items(self) -> list[Item]:
        if not isinstance(self.input, str):
            return self.input
        return [Item(content=self.input)] if self.input else []

    def all_tools(self, items: list[Item]) -> list[Declared]:
        return list(declared([*self.tools, *(tool for item in items for tool in item.tools)]))

    def _opening_tools(self, items: list[Item]) -> Iterator[Tool]:
        """A deferred one waits to be loaded, if the client has a search."""
        tools = self.all_tools(items)
        can_search = any(each.own.type == "tool_search" for each in tools)
        for each in tools:
            yield replace(each.tool, is_listed=not (can_search and each.own.defer_loading))

    def _messages(self, items: list[Item], toolbox: Toolbox) -> Iterator[Message]:
        for item in items:
            loaded = "\n".join(toolbox.load(each.tool) for each in declared(item.tools))
            if item.type == "tool_search_output" and item.execution == "client":
                yield Message("tool", loaded or "No tool was found.", call_id=item.call_id)
            elif loaded:
                yield Message("system", loaded)
            elif message := item.to_message():
                yield message

    def to_conversation(self, items: list[Item]) -> Conversation:
        """The items are all of the conversation's, with no reference among them."""
        start = next((at for at, item in enumerate(items) if not item.is_opening), len(items))
        toolbox = Toolbox(self._opening_tools(items[:start]))
        spoken = [item for item in items[:start] if not item.tools] + items[start:]
        messages = _with_whole_turns(self._messages(spoken, toolbox)) or [Message("user")]
        choice = self.tool_choice
        chosen = None
        if isinstance(choice, AllowedToolsChoice):
            tools = self.all_tools(items)
            chosen = frozenset(name for each in choice.tools for name in each.names(tools))
            choice = choice.mode
        effort = self.reasoning.effort
        text = self.text
        for update in (item for item in items if item.type == "configuration_update"):
            effort = update.reasoning.effort or effort
            text = update.text if isinstance(update.text, TextOptions) else text
        return Conversation(
            [Message("system", self.instructions)] * bool(self.instructions) + messages,
            toolbox.tools,
            "required" if isinstance(choice, NamedChoice) else choice,
            choice.forced_name() if isinstance(choice, NamedChoice) else None,
            self.parallel_tool_calls,
            text.format.to_schema(),
            thinking_variables(effort=effort) | self.chat_template_kwargs,
            allowed_tools=chosen,
        )
