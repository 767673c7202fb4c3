"""The Lark grammar that enforces a conversation's `tool_choice` and its schema."""

from collections.abc import Mapping

from gateway.conversation import Conversation, Tool
from gateway.tool_formats.brace_grammar import braced_arguments
from gateway.tool_formats.braces import Braces
from gateway.tool_formats.calls import CHANNEL, END, MESSAGE, START, CallFormat, Stage
from gateway.tool_formats.element_grammar import ElementGrammar
from gateway.tool_formats.elements import Elements
from gateway.tool_formats.lark import Rules, plain
from gateway.tool_formats.schemas import (
    COMBINING,
    members_of,
    properties_of,
    refuse_if_strict,
    required_of,
    resolved,
    types_of,
)
from gateway.tool_formats.tags import Tags

_BLANKS = r"/[ \n]{1,4}/?"
_ANY_KEY = r'/[^<>"\n]+/'
# llguidance has room for 65,000 symbols, and takes about ten for each parameter of a whole schema.
_MANY_PARAMETERS = 1000
_PLAIN_KEYWORDS = frozenset(
    ["type", "properties", "required", "$defs", "definitions", "$schema", "title", "description"]
)


def _is_plain_object(tool: Tool) -> bool:
    keywords = {key for key, value in tool.parameters.items() if value is not False}
    names = properties_of(tool).keys()
    return (
        bool(names)
        and "" not in names
        and keywords <= _PLAIN_KEYWORDS
        and required_of(tool) <= names
    )


class _Writer(Rules):
    def __init__(self, form: CallFormat, control_ids: Mapping[str, int], loose: bool) -> None:
        super().__init__(control_ids)
        self._form = form
        self._loose = loose

    def calls(self, tools: list[Tool], several: bool) -> str:
        form = self._form
        is_large = sum(len(properties_of(tool)) + 1 for tool in tools) > _MANY_PARAMETERS
        call = self.rule(" | ".join(self._call(tool, is_large) for tool in tools))
        more = (
            f"({self.literal(form.separator)} {call})*"
            if several and form.separator is not None
            else ""
        )
        return f"{self.literal(form.begin)} {call} {more} {self.literal(form.end)}"

    def _call(self, tool: Tool, is_one_of_many: bool) -> str:
        head = " /[0-9]{1,6}/ ".join(
            self.literal(p.replace("NAME", tool.name)) for p in self._form.head.split("INDEX")
        )
        exact = tool.strict or not self._loose
        notation = self._form.notation
        if isinstance(notation, Tags):
            arguments = self._arguments(notation, tool, exact)
        elif isinstance(notation, Elements):
            arguments = ElementGrammar(self, notation, tool, exact).arguments()
        elif isinstance(notation, Braces):
            arguments = braced_arguments(self, tool if exact else Tool(tool.name))
        elif exact and is_one_of_many and _is_plain_object(tool):
            arguments = self._json_members(tool)
        else:
            arguments = self.json((tool.parameters if exact else {}) | {"type": "object"})
        return f"{head} {arguments} {self.literal(self._form.tail)}"

    def _json_members(self, tool: Tool) -> str:
        """Values of one type share a rule here, across all tools."""
        required = required_of(tool)
        pairs = [
            (f"{plain(plain(key))} /: ?/ {self.json(schema, tool.parameters)}", key in required)
            for key, schema in properties_of(tool).items()
        ]
        return self.members(pairs, "/, ?/")

    def _arguments(self, tags: Tags, tool: Tool, exact: bool) -> str:
        def pair(key: str, schema: object) -> str:
            value = self._tagged(tags, tool, schema, exact)
            return f"({self.literal(tags.before_key)} {key} ({value}) {self.literal(tags.gap)})"

        own = resolved(tool.parameters, tool)
        properties = properties_of(tool)
        refuse_if_strict(tool, own, COMBINING)
        required = required_of(tool)
        others = own.get("additionalProperties")
        if others and not properties:
            return f"{pair(_ANY_KEY, others)}*"
        return " ".join(
            pair(plain(key), schema) + "?" * (key not in required)
            for key, schema in properties.items()
        )

    def _tagged(self, tags: Tags, tool: Tool, schema: object, exact: bool) -> str:
        """From the end of the key to the end of the closing tag."""
        types = types_of(schema, tool)
        members = members_of(resolved(schema, tool))
        before = f"({' | '.join(map(self.literal, tags.before_json))})"
        after = self.literal(tags.after_value)
        before_string = self.literal(tags.before_string or tags.after_key)
        if types == {"string"} and members:
            return f"{before_string} ({' | '.join(plain(str(m)) for m in members)}) {after}"
        if exact and types and "string" not in types:
            return f"{before} {self.json(schema, tool.parameters)} {after}"
        text = f"{before_string} {self.until(tags.after_value)}"
        if types == {"string"} or not tags.before_string:
            return text
        other = self.json(schema, tool.parameters) if exact else self.json({})
        return f"{text} | {before} {other} {after}"


def grammar_for(
    conversation: Conversation,
    form: CallFormat,
    control_ids: Mapping[str, int],
    stage: Stage,
    loose: bool,
) -> str:
    """With `loose`, only tools marked strict are held to their parameters."""
    writer = _Writer(form, control_ids, loose)
    answers = []
    if tools := conversation.callable:
        answers.append(
            f"{_BLANKS} " * (form.follows_blanks and stage == "answering")
            + f"{writer.literal(form.frame[1])} "
            + writer.calls(tools, conversation.parallel_calls and not conversation.forced_tool)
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
        reasoning = f"{writer.until(form.end_think)} {_BLANKS} {writer.literal(form.frame[0])}"
        if stage == "free":
            reasoning = f"({_BLANKS} {writer.literal(form.think)} {reasoning})?"
    return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *writer.lines])
