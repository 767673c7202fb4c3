"""The Lark grammar that enforces a conversation's `tool_choice` and its schema."""

import json
from collections.abc import Mapping

from gateway.conversation import Conversation, Json, Tool
from gateway.formats.calls import CallFormat, Tags, members_of, properties_of, resolved, types_of
from gateway.formats.readers import CHANNEL, END, END_THINK, MESSAGE, START, THINK, Stage
from moesplit.spellings import any_of

_BLANKS = r"/[ \n]{1,4}/?"
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\r\n]{1,64}"}


class _Writer:
    def __init__(self, form: CallFormat, control_ids: Mapping[str, int], loose: bool) -> None:
        self.rules = ["TEXT: /(?s:.*)/"]
        self._form, self._control_ids, self._loose = form, control_ids, loose
        self._controls, self._named = any_of(control_ids), dict[str, str]()

    def literal(self, text: str) -> str:
        """For the format's own text, in which control tokens count."""
        return " ".join(
            f"<[{self._control_ids[part]}]>" if index % 2 else json.dumps(part, ensure_ascii=False)
            for index, part in enumerate(self._controls.split(text))
            if part
        )

    def rule(self, body: str, attributes: str = "") -> str:
        if body not in self._named:
            self._named[body] = f"r{len(self._named)}"
            self.rules.append(f"{self._named[body]}{attributes}: {body}")
        return self._named[body]

    def until(self, marker: str) -> str:
        if self._controls.search(marker):  # no text has a control token, so that ends it
            return f"TEXT? {self.literal(marker.strip())}"
        return self.rule(f"TEXT {self.literal(marker)}", "[lazy]")

    def json(self, schema: object, root: Json | None = None) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        own = schema if isinstance(schema, dict) else {}
        return self.rule(f"%json {json.dumps(shared | own | {'x-guidance': _JSON_OPTIONS})}")

    def calls(self, tools: list[Tool], several: bool) -> str:
        form = self._form
        call = self.rule(" | ".join(map(self._call, tools)))
        more = (
            f"({self.literal(form.separator)} {call})*"
            if several and form.separator is not None
            else ""
        )
        return f"{self.literal(form.begin)} {call} {more} {self.literal(form.end)}"

    def _call(self, tool: Tool) -> str:
        head = " /[0-9]{1,6}/ ".join(
            self.literal(p.replace("NAME", tool.name)) for p in self._form.head.split("INDEX")
        )
        exact = tool.strict or not self._loose
        if tags := self._form.tags:
            arguments = " ".join(
                self._argument(tags, tool, key, exact) for key in properties_of(tool)
            )
        else:
            arguments = self.json((tool.parameters if exact else {}) | {"type": "object"})
        return f"{head} {arguments} {self.literal(self._form.tail)}"

    def _argument(self, tags: Tags, tool: Tool, key: str, exact: bool) -> str:
        schema, required = properties_of(tool)[key], resolved(tool.parameters, tool).get("required")
        types, after = types_of(schema, tool), self.literal(tags.after_value)
        members = members_of(resolved(schema, tool))
        if types == {"string"} and members:
            value = (
                f"({' | '.join(json.dumps(str(m), ensure_ascii=False) for m in members)}) {after}"
            )
        elif "string" in types or not types or not exact:
            value = self.until(tags.after_value)
        else:
            value = f"{self.json(schema, tool.parameters)} {after}"
        name = json.dumps(key, ensure_ascii=False)
        head = f"{self.literal(tags.before_key)} {name} {self.literal(tags.after_key)}"
        pair = f"({head} {value} {self.literal(tags.gap)})"
        return pair if isinstance(required, list) and key in required else f"{pair}?"


def grammar_for(
    conversation: Conversation,
    form: CallFormat,
    control_ids: Mapping[str, int],
    stage: Stage,
    loose: bool = False,
) -> str:
    """With `loose`, only tools marked strict are held to their parameters."""
    writer, answers = _Writer(form, control_ids, loose), []
    if tools := conversation.callable:
        answers.append(
            writer.calls(tools, conversation.parallel_calls and not conversation.forced_tool)
        )
    if conversation.schema is not None and conversation.tool_choice != "required":
        opening = writer.literal(f"{CHANNEL}final{MESSAGE}") if form.has_channels else ""
        answers.append(f"{opening} {writer.json(conversation.schema)}")
    if form.has_channels:
        thought = f"{writer.literal(f'{CHANNEL}analysis{MESSAGE}')} {writer.until(END)}"
        reasoning = f"({thought} {writer.literal(f'{START}assistant')})?"
    elif stage == "answering":
        reasoning = ""
    else:
        reasoning = f"{writer.until(END_THINK)} {_BLANKS}"
        if stage == "free":
            reasoning = f"({_BLANKS} {writer.literal(THINK)} {reasoning})?"
    return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *writer.rules])
