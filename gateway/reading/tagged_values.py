"""Reads arguments that stand between tags, where a value is not escaped and may hold any tag."""

import re
from dataclasses import dataclass
from typing import Any

from gateway.reading.json_values import JsonParser
from gateway.reading.partial_call import PartialCall, Unclear, dumps, escaped
from gateway.reading.scanner import Parsing, Scanner
from gateway.tool_formats.calls import CallFormat
from gateway.tool_formats.schemas import type_of, types_of
from gateway.tool_formats.values import PYTHON_WORDS, parse_json
from moesplit.text.special_tokens import any_of

_KEY = re.compile(r'[^<>"\n]*')
_WORD = re.compile(r"[\w.-]+")
_LONGEST_KEY = 64  # that is looked for within values
_CONTAINERS = {"array", "object"}
_LONGEST_SCALAR = 64  # characters
_BEFORE_A_MENTION = (" ", "`", '"', "'")


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = PYTHON_WORDS[text.strip()] if text.strip() in PYTHON_WORDS else parse_json(text)
    except ValueError:
        return text
    kind = type_of(value)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return text if "string" in types and not fits else value


@dataclass(frozen=True, slots=True)
class _Header:
    """The tags around a key."""

    key: str
    is_exact: bool
    is_string: bool  # as its tags say


class _Value:
    """Its text goes out as a string as soon as it can be nothing else."""

    def __init__(self, call: PartialCall, key: str, types: set[str]) -> None:
        self.key = key
        self.pieces: list[str] = []
        self.open_keys: list[str] = []  # of headers within it that nothing has closed
        self.has_markers = False
        self.has_bare_header = False  # one that does not look like a mention
        self._call = call
        self._types = types
        self._unsent = ""
        self._is_string = False

    @property
    def last(self) -> str:
        return self.pieces[-1][-1] if self.pieces else ""

    def add(self, text: str) -> None:
        self.pieces.append(text)
        self._unsent += text
        if not self._is_string and self._must_be_string():
            self._is_string = True
            self._call.write('"')
        if self._is_string:  # the last newlines may belong to the tags
            certain = self._unsent.removesuffix("\n").removesuffix("\n")
            self._unsent = self._unsent[len(certain) :]
            self._call.write(escaped(certain))

    def end(self, newlines: int) -> None:
        """So many at its end are the tags'."""
        text = self._unsent
        for _ in range(newlines):
            text = text.removesuffix("\n")
        if self._is_string:
            self._call.write(escaped(text))
            self._call.write('"')
        else:
            self._call.write(dumps(_typed(text, self._types)))

    def _must_be_string(self) -> bool:
        if self._types == {"string"}:
            return True
        visible = self._unsent.strip()
        may_be_json = "string" not in self._types or bool(self._types & _CONTAINERS)
        return len(visible) > _LONGEST_SCALAR and not (may_be_json and visible[0] in '[{"')


class TagParser:
    def __init__(self, scanner: Scanner, call: PartialCall, form: CallFormat) -> None:
        self._scanner = scanner
        self._call = call
        self._form = form
        self._tags = form.tags
        self._quoted_keys: set[str] = set()  # within values. If the call lacks one, it is lost

    def sees_argument(self) -> Parsing[bool]:
        start = self._scanner.position
        header = yield from self._header()
        self._scanner.seek(start)
        return header is not None

    def arguments(self) -> Parsing[None]:
        while header := (yield from self._header()):
            self._call.start_argument(header.key)
            yield from self._skip_repeat(header)
            if not header.is_exact:
                self._call.repairs.add("marker")
            yield from self._value(header)
        if self._quoted_keys & self._call.properties.keys() - self._call.keys:
            raise Unclear

    def _header(self) -> Parsing[_Header | None]:
        """Only one for a key of the tool may lack a tag."""
        scanner = self._scanner
        tags = self._tags
        start = scanner.position
        opened = yield from scanner.take_run(*tags.openings)
        yield from scanner.skip_blanks()
        yield from scanner.take('"')
        key = (yield from scanner.span(_KEY)).strip(" '")
        ending = yield from scanner.take(*tags.key_endings)
        linked = yield from scanner.take_run(*tags.links)
        is_exact = len(opened) == 1 and (tuple(linked) == tags.links if linked else bool(ending))
        is_tagged = bool(ending or linked or (opened and (yield from scanner.peek()) == "\n"))
        if not (key and (is_exact or (is_tagged and key in self._call.properties))):
            scanner.seek(start)
            return None
        if tags.after_key.endswith("\n") or not (ending or tags.links[-1:] == tuple(linked[-1:])):
            yield from scanner.take("\n")
        return _Header(key, is_exact, ending == tags.before_string)

    def _skip_repeat(self, header: _Header) -> Parsing[None]:
        start = self._scanner.position
        if (yield from self._scanner.sees(*self._tags.openings, "\n<")):
            again = yield from self._header()
            if again and again.key == header.key:
                self._call.repairs.add("marker")
            else:
                self._scanner.seek(start)

    def _value(self, header: _Header) -> Parsing[None]:
        scanner = self._scanner
        call = self._call
        types = types_of(call.properties.get(header.key), call.tool)
        if header.is_string:
            types = {"string"}
        elif self._tags.before_string and header.is_exact:
            types -= {"string"}
        value = _Value(call, header.key, types)
        start = scanner.position
        if types & _CONTAINERS and "string" not in types:
            if (yield from scanner.skip_blanks()) in ("[", "{"):
                yield from JsonParser(scanner, call).value(call.write)
                yield from scanner.skip_blanks()
                value.pieces.append("\n")
                if not (yield from self._ends(value)):
                    raise Unclear
                return
            scanner.seek(start)
        yield from self._text(value)

    def _text(self, value: _Value) -> Parsing[None]:
        scanner = self._scanner
        tags = self._tags
        markers = (*self._form.call_tags, *tags.spellings, *self._misspelt_closings(value))
        while True:
            marker = yield from scanner.until(markers, value.add)
            if not marker:
                raise Unclear
            if (yield from self._ends(value)):
                break
            value.has_markers |= marker != f"</{value.key}>"
            value.add((yield from scanner.take(marker)))
        is_unclosed = not marker.startswith(("</" + value.key, tags.closing[:-1]))
        if (value.open_keys and value.has_bare_header) or (is_unclosed and not value.pieces):
            raise Unclear
        if value.has_markers:
            self._quoted_keys |= self._keys_beside_tags("".join(value.pieces))
        self._call.has_markers_in_values |= value.has_markers
        newlines = tags.after_value.count("\n")
        if is_unclosed:
            is_one_line = "\n" not in "".join(value.pieces).rstrip("\n")
            newlines = (newlines if is_one_line else 0) + tags.gap.count("\n")
        value.end(newlines)

    def _keys_beside_tags(self, text: str) -> set[str]:
        stretches = any_of((*self._tags.openings, *self._tags.links)).split(text)[::2]
        after = [_WORD.findall(stretch[:_LONGEST_KEY])[:1] for stretch in stretches[1:]]
        before = [_WORD.findall(stretch[-_LONGEST_KEY:])[-1:] for stretch in stretches[:-1]]
        return set().union(*after, *(before if self._tags.links else []))

    def _misspelt_closings(self, value: _Value) -> tuple[str, ...]:
        return self._tags.closing[:-1], f"</{value.key}>"

    def _ends(self, value: _Value) -> Parsing[bool]:
        """At a marker. If the value ends there, it moves past any closing tag."""
        scanner = self._scanner
        start = scanner.position
        closing = yield from scanner.take(self._tags.closing, *self._misspelt_closings(value))
        if closing == self._tags.closing:
            ends = yield from self._ends_at_closing(value)
        elif closing:
            is_element = f"<{value.key}" in "".join(value.pieces)
            ends = not is_element and (yield from self._sees_continuation())
        elif (yield from scanner.sees(*self._tags.openings)):
            ends = yield from self._ends_at_header(value)
        else:
            is_closed = yield from scanner.sees(*self._form.closes)
            ends = bool(is_closed) and not (yield from self._has_spare_closing())
        if ends and closing != self._tags.closing:
            self._call.repairs.add("marker")
        if not (ends and closing):
            scanner.seek(start)
        return ends

    def _ends_at_closing(self, value: _Value) -> Parsing[bool]:
        if value.open_keys and (yield from self._has_spare_closing()):
            value.open_keys.pop()
            return False
        is_doubled = False
        if value.last == "\n" or not self._tags.after_value.startswith("\n"):
            is_doubled = bool((yield from self._scanner.take_run(self._tags.closing)))
        ends = yield from self._sees_continuation()
        if ends and is_doubled:
            self._call.repairs.add("marker")
        if not (ends or value.open_keys) and (
            yield from self._scanner.take_run(*self._tags.openings)
        ):
            raise Unclear  # the next key is garbled
        return ends

    def _ends_at_header(self, value: _Value) -> Parsing[bool]:
        header = yield from self._header()
        if header is None:
            return False
        is_bare = value.last not in _BEFORE_A_MENTION
        is_due = header.key in self._call.properties and header.key not in self._call.keys
        if is_bare and is_due and not value.has_markers:
            return True
        text = "".join(value.pieces)
        closed_at = text.find(self._form.close or "\0")
        if is_bare and closed_at >= 0 and not any(o in text[:closed_at] for o in self._form.opens):
            raise Unclear  # the value has run on into the next call
        value.has_bare_header |= is_bare
        value.open_keys.append(header.key)
        return False

    def _sees_continuation(self) -> Parsing[bool]:
        """Whether the call goes on as it would after a value."""
        scanner = self._scanner
        start = scanner.position
        is_last = not (yield from scanner.skip_blanks())
        is_tag = yield from scanner.sees(*self._form.call_tags, self._form.end_think)
        scanner.seek(start)
        return is_last or bool(is_tag) or (yield from self.sees_argument())

    def _has_spare_closing(self) -> Parsing[bool]:
        """Whether a closing tag is still to come for this value. Only the whole output tells."""
        rest = yield from self._scanner.rest()
        return rest.count(self._tags.closing) > sum(map(rest.count, self._tags.openings))
