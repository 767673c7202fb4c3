"""The items of OpenAI's Responses, as a request has them."""

import base64
import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from gateway.conversation import Call, Json, Message
from gateway.dialects.common import Body, ContentPart, Items, result_as_content, text_of
from gateway.dialects.custom_tools import arguments_for
from gateway.dialects.openai import ResponseFormat
from gateway.dialects.responses_tools import ResponsesTools, flat_name
from moesplit.errors import InvalidRequest

# For the tools that are named by their type, the field of a call that has the arguments.
ARGUMENT_FIELDS = {
    "shell": "action",
    "local_shell": "action",
    "apply_patch": "operation",
    "tool_search": "arguments",
}
_REFUSED = {
    "compaction": "only its maker can read it; send the conversation that it stands for",
    "compaction_trigger": "ask the model for a summary instead",
    "computer_call": "offer the computer as a function",
    "computer_call_output": "offer the computer as a function",
}
_SEALED = "moesplit.v1."


def sealed(reasoning: str) -> str:
    """For `encrypted_content`. It hides nothing, since the reply has the reasoning anyway."""
    return _SEALED + base64.b64encode(reasoning.encode()).decode()


def _unsealed(content: str) -> str:
    """Another server's is skipped."""
    if not content.startswith(_SEALED):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_SEALED), validate=True).decode()
    except ValueError:
        raise InvalidRequest("the encrypted_content of a reasoning item is damaged") from None


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat(type="text")


class ReasoningOptions(Body):
    effort: str | None = None


class CommandOutput(ContentPart):
    stdout: str = ""
    stderr: str = ""
    outcome: Json | None = None

    @property
    def words(self) -> str | None:
        if self.outcome is None:
            return super().words
        return "\n".join(filter(None, [self.stdout, self.stderr, json.dumps(self.outcome)]))


class Item(Body):
    """Those of hosted tools are skipped, as are those of unknown types."""

    type: str = "message"
    id: str = ""
    status: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Items[ContentPart] = ""
    summary: Items[ContentPart] = []
    encrypted_content: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Any = ""
    action: Json = {}
    operation: Json = {}
    input: str = ""
    output: Annotated[str | Items[CommandOutput], BeforeValidator(result_as_content, Any)] = ""
    execution: str = "client"
    tools: ResponsesTools = []
    current_time: str = ""
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | str | None = None

    @model_validator(mode="before")
    @classmethod
    def _checked(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        kind = body.get("type")
        if kind is None and "id" in body and not body.keys() & {"role", "content"}:
            return body | {"type": "item_reference"}
        if isinstance(kind, str) and kind in _REFUSED:
            raise ValueError(f"an item of type {kind} is not supported: {_REFUSED[kind]}")
        if kind == "configuration_update" and body.get("tools"):
            raise ValueError(
                "a configuration_update of tools is not supported; use additional_tools"
            )
        return body | {"tools": None} if kind == "mcp_list_tools" else body

    @property
    def is_opening(self) -> bool:
        """Whether it may come before the model's first turn."""
        return self.type == "additional_tools" or (
            self.type == "message" and self.role != "assistant"
        )

    def to_message(self) -> Message | None:
        text, has_media = text_of(self.content)
        tool, _, part = self.type.partition("_call")
        is_own_tool = tool in ("function", "custom_tool", *ARGUMENT_FIELDS)
        if self.type == "message":
            role = "system" if self.role == "developer" else self.role
            return Message(role, text, has_media=has_media)
        if self.type == "reasoning":
            reasoning = text or _unsealed(self.encrypted_content) or text_of(self.summary)[0]
            return Message("assistant", reasoning=reasoning)
        if self.type == "current_time_reminder":
            return Message("system", f"The time is {self.current_time}.")
        if is_own_tool and part == "_output":
            return Message("tool", self._result, call_id=self.call_id or self.id)
        if is_own_tool and self.status != "incomplete" and self.execution == "client":
            return Message("assistant", calls=(self._call(tool),))
        return None

    @property
    def _result(self) -> str:
        text, _ = text_of(self.output)
        if self.status == "failed":
            return f"Error: {text}"
        return text or ("Done." if self.type == "apply_patch_call_output" else "")

    def _call(self, tool: str) -> Call:
        arguments = getattr(self, ARGUMENT_FIELDS.get(tool, "arguments"))
        if tool == "custom_tool":
            arguments = arguments_for(self.input)
        elif tool in ("shell", "local_shell"):  # without what the model did not write
            arguments = {k: v for k, v in arguments.items() if k != "type" and v not in (None, {})}
        name = tool if tool in ARGUMENT_FIELDS else flat_name(self.namespace, self.name)
        written = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return Call(name, written, self.call_id)
