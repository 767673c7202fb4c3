"""The tools of OpenAI's Responses, and the choice among them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gateway.conversation import Json, Tool, joined
from gateway.dialects.client_tools import OPENAI_TOOLS
from gateway.dialects.common import MAX_TOOLS, Body, Items, ToolName
from gateway.dialects.custom_tools import CustomFormat
from gateway.tool_formats.calls import TOOL_NAME
from moesplit.errors import InvalidRequest

_NAMED_TYPES = ("function", "custom")
_SEEING_TYPES = ("computer", "computer_use_preview", "video_read")


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _Flattened(Body):
    """Its fields may also stand under `function`, as they do in chat."""

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, body: Any) -> Any:
        if isinstance(body, dict) and isinstance(body.get("function"), dict):
            return body["function"] | body
        return body


class PlainTool(_Flattened):
    """Hosted ones, such as web_search, are skipped."""

    type: str = "function"
    name: ToolName | None = None
    description: str = ""
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat = CustomFormat()
    defer_loading: bool = False
    execution: str = Field("server", description="Of tool_search")
    environment: Any = Field(None, description="Of shell, which is hosted in any but a local one")

    @model_validator(mode="after")
    def _is_no_screen(self) -> Self:
        if self.type in _SEEING_TYPES:
            raise ValueError(f"a tool of type {self.type} is not supported; offer it as a function")
        return self

    @property
    def is_hosted(self) -> bool:
        if self.type == "tool_search":
            return self.execution != "client"
        if self.type == "shell" and isinstance(self.environment, dict):
            return self.environment.get("type") != "local"
        return self.type not in (*_NAMED_TYPES, *OPENAI_TOOLS)

    def to_tool(self, namespace: str) -> Tool:
        if known := OPENAI_TOOLS.get(self.type):
            description = self.description or known.description
            return Tool(known.name, description, self.parameters or known.parameters)
        if not self.name:
            raise InvalidRequest("a function in tools has no name")
        name = flat_name(namespace, self.name)
        if not re.fullmatch(TOOL_NAME, name):
            raise InvalidRequest(f"with its namespace, the name {name} is too long")
        if self.type == "custom":
            return self.format.to_tool(name, self.description)
        return Tool.of(name, self.description, self.parameters, self.strict)


class ResponsesTool(PlainTool):
    tools: Annotated[
        Items[PlainTool], Field(max_length=MAX_TOOLS, description="Of a namespace")
    ] = []


ResponsesTools = Annotated[Items[ResponsesTool], Field(max_length=MAX_TOOLS)]


@dataclass(frozen=True, slots=True)
class Declared:
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    own: PlainTool
    namespace: str


def declared(tools: Iterable[ResponsesTool]) -> Iterator[Declared]:
    for outer in tools:
        is_space = outer.type == "namespace"
        namespace = (outer.name or "") if is_space else ""
        about_space = outer.description if is_space else ""
        for own in outer.tools if is_space else [outer]:
            if not own.is_hosted:
                tool = own.to_tool(namespace)
                description = joined(about_space, tool.description)
                about_space = ""
                yield Declared(replace(tool, description=description), own, namespace)


class NamedTool(_Flattened):
    type: str = "function"
    name: str = ""
    namespace: str = ""

    @property
    def tool_name(self) -> str | None:
        """None for a namespace, and for a hosted tool."""
        if self.type in _NAMED_TYPES:
            return flat_name(self.namespace, self.name)
        return self.type if self.type in OPENAI_TOOLS else None

    def names(self, tools: Iterable[Declared]) -> list[str]:
        """A namespace stands for all of its tools."""
        if self.type == "namespace":
            return [each.tool.name for each in tools if each.namespace == self.name != ""]
        return [] if self.tool_name is None else [self.tool_name]


class NamedChoice(NamedTool):
    def forced_name(self) -> str:
        if self.tool_name is None:
            raise InvalidRequest(
                f"tool_choice: a tool of type {self.type:.80} cannot be chosen here"
            )
        return self.tool_name


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[NamedTool], Field(max_length=MAX_TOOLS)]
