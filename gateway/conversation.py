"""What every dialect's request comes to, and what a model's answer is made of."""

import json
import secrets
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal, TypeAlias

from moesplit.errors import InvalidRequest

Json: TypeAlias = dict[str, Any]
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]

MEDIA_NOTE = "[An attachment was left out, because this model cannot take it.]"
# An image stands in a message's text as its URL, between two of these, which nobody can guess.
IMAGE_EDGE = secrets.token_hex(16)


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: str  # JSON, though one in a request may be broken
    id: str = ""


@dataclass(frozen=True, slots=True)
class CallStart:
    """Its Arguments follow, and then the whole Call, or CallAborted."""

    name: str
    id: str = ""


@dataclass(frozen=True, slots=True)
class Arguments:
    text: str


@dataclass(frozen=True, slots=True)
class CallAborted:
    """What was begun is no call after all. Its text follows."""


CallProgress: TypeAlias = CallStart | Arguments | CallAborted
Part: TypeAlias = Text | Thought | Call | CallProgress


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # that a tool's message answers
    name: str = ""
    has_media: bool = False  # an image, or another attachment, for which the content has a note


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    is_listed: bool = True  # in the prompt. Others are defined by a later message

    @classmethod
    def of(
        cls, name: str, description: str | None, parameters: Json | None, strict: bool | None
    ) -> "Tool":
        return cls(name, description or "", parameters or cls(name).parameters, bool(strict))

    def to_json(self) -> Json:
        body = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": body}

    @property
    def definition(self) -> str:
        return json.dumps(self.to_json()["function"], ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    schema: Json | None = None  # of the answer
    variables: Json = field(default_factory=dict)  # for the template
    continues: bool = False  # the last message is the start of the answer
    allowed_tools: frozenset[str] | None = None  # the prompt still lists all, and so stays cached
    opens_answer: bool = True  # the prompt ends with the start of the assistant's turn

    def __post_init__(self) -> None:
        if unknown := (self._named or frozenset()) - {tool.name for tool in self.tools}:
            raise InvalidRequest(f"tool_choice names {min(unknown)!r:.80}, which is not in tools")
        if self.tool_choice == "required" and not self.callable:
            raise InvalidRequest("tool_choice requires a call, but there is no function in tools")
        if self.continues and (self.schema is not None or self.tool_choice == "required"):
            raise InvalidRequest("an answer that is already begun cannot be given a format")

    @property
    def _named(self) -> frozenset[str] | None:
        return self.allowed_tools if self.forced_tool is None else frozenset([self.forced_tool])

    @property
    def callable(self) -> list[Tool]:
        named = self._named
        allowed = [tool for tool in self.tools if named is None or tool.name in named]
        return [] if self.tool_choice == "none" else allowed

    @property
    def question(self) -> Message | None:
        """The last turn, if a person wrote it. Agents put a tool's image after its result."""
        turns = [m for m in self.messages[: -1 if self.continues else None] if m.role != "system"]
        roles = [m.role for m in turns[-2:]]
        return turns[-1] if roles[-1:] == ["user"] and roles[0] != "tool" else None

    @property
    def opening(self) -> str:
        """What stays the same from turn to turn, and tells it from other conversations."""
        return "".join(
            m.content.replace(IMAGE_EDGE, "")
            for m in takewhile(lambda m: m.role != "assistant", self.messages)
            if m.role == "user"
        )


def joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def thinking_variables(enabled: bool | None = None, effort: str | None = None) -> Json:
    """Each family has a name of its own for the switch."""
    if effort is not None and enabled is None:
        enabled = effort != "none"
    variables: Json = {} if enabled is None else {"enable_thinking": enabled, "thinking": enabled}
    if not effort and enabled is False:
        effort = "low"
    if effort:
        variables["reasoning_effort"] = {"none": "low", "minimal": "low"}.get(effort, effort)
    return variables
