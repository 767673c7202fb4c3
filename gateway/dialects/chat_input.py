"""The request of OpenAI's chat completions."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from gateway.conversation import Call, Conversation, Json, Message, Tool, thinking_variables
from gateway.dialects.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Candidates,
    ChoiceMode,
    ContentPart,
    Items,
    TokenLimit,
    ToolName,
    result_as_content,
    text_of,
)
from gateway.dialects.custom_tools import CustomFormat, arguments_for
from gateway.dialects.openai import OpenAiOptions


class CalledFunction(Body):
    name: str
    arguments: str | Json = ""


class CalledCustom(Body):
    name: str
    input: str = ""


class PastCall(Body):
    id: str | int = ""
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if not (self.function or self.custom):
            raise ValueError("a call needs `function` or `custom`")
        return self

    def to_call(self) -> Call:
        if self.custom:
            return Call(self.custom.name, arguments_for(self.custom.input), str(self.id))
        assert self.function
        arguments = self.function.arguments
        written = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return Call(self.function.name, written, str(self.id))


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] = ""
    refusal: str = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: Any = Field("", description="As Ollama has it")
    reasoning_details: Any = Field([], description="As OpenRouter has them")
    tool_calls: Items[PastCall] = []
    tool_call_id: str | int = ""
    function_call: None = Field(None, description="Refused: use tool_calls")

    @model_validator(mode="before")
    @classmethod
    def _with_result_as_text(cls, body: Any) -> Any:
        is_result = isinstance(body, dict) and body.get("role") == "tool"
        return (
            body | {"content": result_as_content(body["content"])}
            if is_result and body.get("content") is not None
            else body
        )

    @property
    def _thought(self) -> str:
        details = self.reasoning_details if isinstance(self.reasoning_details, list) else []
        texts = [self.thinking, *(each.get("text") for each in details if isinstance(each, dict))]
        texts += [] if isinstance(self.content, str) else [part.thought for part in self.content]
        others = "".join(text for text in texts if isinstance(text, str))
        return self.reasoning_content or self.reasoning or others

    def to_message(self) -> Message:
        content, has_media = text_of(self.content)
        return Message(
            "system" if self.role == "developer" else self.role,
            content or self.refusal,
            self._thought,
            tuple(call.to_call() for call in self.tool_calls if self.role == "assistant"),
            str(self.tool_call_id),
            self.name,
            has_media,
        )


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Custom(Body):
    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat()


class ChatTool(Body):
    """Its fields may also stand beside `type`, as they do in Responses."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, body: Any) -> Any:
        if not isinstance(body, dict) or body.get("function") or body.get("custom"):
            return body
        return body | {"custom" if body.get("type") == "custom" else "function": body}

    def to_tool(self) -> Tool:
        if self.custom:
            return self.custom.format.to_tool(self.custom.name, self.custom.description)
        assert self.function
        return Tool.of(**dict(self.function))


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, body: Any) -> Any:
        return (
            {"allowed_tools": body} | body if isinstance(body, dict) and "tools" in body else body
        )


class Dialogue(Body):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ChoiceMode | ChatTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Any = Field(None, description="OpenRouter's switch: `enabled` and `effort`")
    thinking: Any = Field(None, description="DeepSeek's and GLM's: `type` is enabled or disabled")
    think: Any = Field(None, description="Ollama's: true, false or an effort")
    enable_thinking: Any = Field(None, description="Qwen's: true or false")
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False

    @property
    def _variables(self) -> Json:
        reasoning = self.reasoning if isinstance(self.reasoning, dict) else {}
        thinking = self.thinking
        if isinstance(thinking, dict) and "type" in thinking:
            thinking = thinking["type"] != "disabled"
        switches = self.enable_thinking, self.think, thinking, reasoning.get("enabled")
        efforts = self.reasoning_effort, reasoning.get("effort"), self.think
        enabled = next((each for each in switches if isinstance(each, bool)), None)
        effort = next((each for each in efforts if each and isinstance(each, str)), None)
        return thinking_variables(enabled, effort) | self.chat_template_kwargs

    def to_conversation(self, schema: Json | None = None) -> Conversation:
        choice = self.tool_choice
        messages = [message.to_message() for message in self.messages]
        allowed = None
        if isinstance(choice, AllowedChoice):
            allowed = frozenset(tool.to_tool().name for tool in choice.allowed_tools.tools)
            choice = choice.allowed_tools.mode
        return Conversation(
            messages,
            [tool.to_tool() for tool in self.tools],
            "required" if isinstance(choice, ChatTool) else choice,
            choice.to_tool().name if isinstance(choice, ChatTool) else None,
            self.parallel_tool_calls,
            schema,
            self._variables,
            self.continue_final_message and messages[-1].role == "assistant",
            allowed,
        )


class ChatRequest(OpenAiOptions, Dialogue):
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    logprobs: bool = False
    top_logprobs: Candidates = 0
    add_generation_prompt: bool = True

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = OpenAiOptions.unsupported | {
        "suffix": ("",),
        "echo": (False,),
        "add_special_tokens": (False,),
    }
