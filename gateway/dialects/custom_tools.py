"""OpenAI's custom tools, which take plain text. A model sees a function of one string."""

import json
import re

from gateway.conversation import Tool
from gateway.dialects.common import Body

_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OPENING = '{"input": "'
_STRING = re.compile(r'(?:[^"\\]|\\.)*+')


class Grammar(Body):
    definition: str = ""


class CustomFormat(Grammar):
    grammar: Grammar = Grammar()  # where chat has it

    def to_tool(self, name: str, description: str) -> Tool:
        if definition := self.definition or self.grammar.definition:
            description += f"\n\n`input` follows this grammar:\n{definition}"
        return Tool(name, description, _PARAMETERS)


def arguments_for(text: str) -> str:
    return json.dumps({"input": text})


def input_of(arguments: str) -> str:
    """A model may give the one string another name."""
    values = json.loads(arguments)
    text = values.get("input", next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else arguments


class InputStream:
    """Turns the pieces of a call's arguments, which cut no escape, into pieces of its input."""

    def __init__(self) -> None:
        self._start = ""
        self._has_ended = False
        self._sent = 0

    def feed(self, piece: str) -> str:
        wanted = len(_OPENING) - len(self._start)
        self._start += piece[:wanted]
        if self._start != _OPENING or self._has_ended:
            return ""
        match = _STRING.match(piece, min(wanted, len(piece)))
        assert match
        self._has_ended = match.end() < len(piece)
        text: str = json.loads(f'"{match[0]}"')
        self._sent += len(text)
        return text

    def rest(self, arguments: str) -> str:
        return input_of(arguments)[self._sent :]
