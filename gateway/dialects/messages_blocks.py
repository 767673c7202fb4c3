"""The tools, turns and content blocks of Anthropic's Messages."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import model_validator

from gateway.conversation import Call, Json, Message, Tool, joined
from gateway.dialects.client_tools import ANTHROPIC_TOOLS
from gateway.dialects.common import (
    Body,
    ContentPart,
    Items,
    ToolName,
    has_attachment,
    lines_of,
    text_of,
)
from gateway.dialects.toolbox import Toolbox

_NO_CONTENT = (
    *("tool_use", "tool_result", "server_tool_use", "mcp_tool_use", "mcp_tool_listing"),
    *("fallback", "browser_state"),
)
_SEEING_TOOLS = ("computer", "browser")


class MessagesTool(Body):
    """Those that Anthropic hosts, such as web_search, are skipped."""

    type: str = "custom"
    name: ToolName = "hosted"
    description: str = ""
    input_schema: Json | None = None
    input_examples: Items[Json] = []
    strict: bool | None = None
    defer_loading: bool = False

    @model_validator(mode="after")
    def _is_no_screen(self) -> Self:
        if self.input_schema is None and self.type.startswith(_SEEING_TOOLS):
            raise ValueError(
                f"a tool of type {self.type:.80} is not supported; give it an input_schema"
            )
        return self

    def to_tool(self) -> Tool | None:
        if self.input_schema is None and self.type != "custom":
            known = ANTHROPIC_TOOLS.get(re.sub(r"_\d+$", "", self.type))
            is_named = "name" in self.model_fields_set
            return replace(known, name=self.name) if known and is_named else known
        if "name" not in self.model_fields_set:
            return None
        examples = [
            f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples
        ]
        description = joined(self.description, *examples)
        return Tool.of(self.name, description, self.input_schema, self.strict)


class ChangedTool(Body):
    name: str = ""
    definition: MessagesTool | None = None


class Source(Body):
    type: str = ""
    media_type: str = "image/"
    data: str = ""
    url: str = ""
    content: str | Items[ContentPart] = ""

    @model_validator(mode="after")
    def _without_media(self) -> Self:
        if self.type != "text" and not self.media_type.startswith("image/"):
            self.data = ""  # a document's megabytes
        return self


class Passage(ContentPart):
    title: str = ""
    context: str = ""
    source: Source | str = ""
    tool_name: str = ""
    tool: ChangedTool = ChangedTool()
    content: str | Items[ContentPart] | Json = ""

    @property
    def image(self) -> str:
        source = self.source
        if self.type != "image" or not isinstance(source, Source):
            return super().image
        return f"data:;base64,{source.data}" if source.data else source.url

    @property
    def words(self) -> str | None:
        source = self.source
        if isinstance(source, Source) and source.type in ("text", "content"):  # a document
            return joined(self.title, self.context, source.data or text_of(source.content)[0])
        if self.type in ("search_result", "compaction") and not isinstance(self.content, dict):
            place = source if isinstance(source, str) else ""
            return joined(self.title, place, text_of(self.content)[0])
        if self.type in _NO_CONTENT or self.type.endswith("_tool_result"):
            return ""
        return super().words

    def words_with(self, toolbox: Toolbox) -> str | None:
        """It makes the change, if it is one to the tools."""
        if self.type == "tool_reference":
            return toolbox.load_named(self.tool_name)
        if self.type == "tool_removal":
            return self.tool.name and toolbox.remove(self.tool.name)
        if self.type == "tool_addition":
            defined = self.tool.definition and self.tool.definition.to_tool()
            return toolbox.load(defined) if defined else toolbox.load_named(self.tool.name)
        return self.words


def _text_with(content: str | list[Passage] | list["Block"], toolbox: Toolbox) -> tuple[str, bool]:
    words = [content] if isinstance(content, str) else [p.words_with(toolbox) for p in content]
    return lines_of(words), has_attachment(words)


class Block(Passage):
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    is_error: bool = False
    status: str = ""
    tool_changes: Items[Passage] = []
    content: str | Items[Passage] | Json = ""  # type: ignore[assignment]

    def words_with(self, toolbox: Toolbox) -> str | None:
        words = super().words_with(toolbox)
        changes, _ = _text_with(self.tool_changes, toolbox)
        return joined(words or "", changes) if changes else words

    def to_call(self) -> Call:
        return Call(
            self.name,
            self.input if isinstance(self.input, str) else json.dumps(self.input),
            self.id,
        )

    def to_result(self, toolbox: Toolbox) -> Message:
        content = (
            json.dumps(self.content, ensure_ascii=False)
            if isinstance(self.content, dict)
            else self.content
        )
        text, _ = _text_with(content, toolbox)
        if self.is_error or self.status == "failed":
            text = f"Error: {text}"
        elif self.status == "running":
            text = f"Still running: {text}"
        return Message("tool", text, call_id=self.tool_use_id)


class TurnConfig(Body):
    effort: str | None = None


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]
    clear_at: str = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="before")
    @classmethod
    def _may_only_configure(cls, body: Any) -> Any:
        is_setting = (
            isinstance(body, dict) and body.get("output_config") and not body.get("content")
        )
        return body | {"content": []} if is_setting else body

    @property
    def blocks(self) -> list[Block]:
        return [] if isinstance(self.content, str) else self.content

    @property
    def has_results(self) -> bool:
        return any(block.type == "tool_result" for block in self.blocks)

    def to_messages(self, toolbox: Toolbox) -> Iterator[Message]:
        for block in self.blocks:
            if block.type == "tool_result":
                yield block.to_result(toolbox)
        text, has_media = _text_with(self.content, toolbox)
        uses = [b for b in self.blocks if b.type == "tool_use" and self.role == "assistant"]
        if text or not (self.has_results or self.role == "system"):
            thought = "\n".join(filter(None, (block.thought for block in self.blocks)))
            calls = tuple(use.to_call() for use in uses)
            yield Message(self.role, text, thought, calls, has_media=has_media)
