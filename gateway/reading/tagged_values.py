"""Reads arguments that stand between tags, where a value is not escaped and may hold any tag."""

import re
from dataclasses import dataclass
from typing import Any

from gateway.reading.json_values import JsonParser
from gateway.reading.partial_call import PartialCall, Unclear, dumps, escaped
from gateway.reading.scanner import Parsing, Scanner, ignore
from gateway.tool_formats.calls import CallFormat
from gateway.tool_formats.schemas import type_of, types_of
from gateway.tool_formats.values import PYTHON_WORDS, parse_json
from moesplit.text.special_tokens import any_of

_KEY = re.compile(r'[^<>"\n]*')
_WORD = re.compile(r"[\w.-]+")
_LAST_TAG = re.compile(r"</[\w:-]*>?$")
_LONGEST_KEY = 64  # that is looked for within values
_CONTAINERS = {"array", "object"}
_LONGEST_SCALAR = 64  # characters
_QUOTES = ("`", '"', "'")
_JSON_STARTS = (*"\"'[]{-0123456789", "true", "false", "null", *PYTHON_WORDS)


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


class TaggedValue:
    """Its text goes out as a string as soon as it can be nothing else."""

    def __init__(self, call: PartialCall, key: str, types: set[str]) -> None:
        self.key = key
        self.text = ""
        self.depth = 0  # of elements within it that have the name of the tags
        self.has_markers = False
        self.has_bare_header = False  # one that does not look like a mention
        self.may_hide_keys = False  # its tags are not those of a well-formed document
        self._call = call
        self._types = types
        self._sent = 0
        self._is_string = False

    @property
    def is_at_line_start(self) -> bool:
        return not self.text[self.text.rfind("\n") + 1 :].strip()

    def add(self, text: str) -> None:
        self.text += text
        if not self._is_string and self._must_be_string():
            self._is_string = True
            self._call.write('"')
        if self._is_string:  # the last blanks may belong to the tags
            certain = self.text[self._sent :].rstrip()
            self._sent += len(certain)
            self._call.write(escaped(certain))

    def end(self, text: str) -> None:
        """With its text, less the blanks that are the tags'."""
        if self._is_string:
            self._call.write(escaped(text[self._sent :]))
            self._call.write('"')
        else:
            self._call.write(dumps(_typed(text, self._types)))

    def _must_be_string(self) -> bool:
        if self._types == {"string"}:
            return True
        visible = self.text.strip()
        may_be_json = "string" not in self._types or bool(self._types & _CONTAINERS)
        return len(visible) > _LONGEST_SCALAR and not (may_be_json and visible[0] in '[{"')


class TagParser:
    """A value ends at its closing tag if the call goes on from there, and no more is to come.

    Without one, it ends at another of the tool's keys, or at the end of the call.
    """

    def __init__(self, scanner: Scanner, call: PartialCall, form: CallFormat) -> None:
        self._scanner = scanner
        self._call = call
        self._form = form
        self._tags = form.tags
        self._newline = "\n"
        self._hidden_keys: set[str] = set()  # within values. If the call lacks one, it is lost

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
        if self._hidden_keys & self._call.properties.keys() - self._call.keys:
            raise Unclear

    def _header(self) -> Parsing[_Header | None]:
        """Only one for a key of the tool may lack a tag, or have another family's."""
        scanner = self._scanner
        tags = self._tags
        start = scanner.position
        opened = yield from scanner.take_run(*tags.openings)
        yield from scanner.skip_blanks()
        yield from scanner.take('"', *(() if opened else ("<", f"{tags.element}>")))
        key = (yield from scanner.span(_KEY)).strip(" '\r")
        ending = yield from scanner.take(*tags.key_endings)
        linked = yield from scanner.take_run(*tags.links)
        is_ended = tuple(linked) == tags.links if linked else bool(ending)
        is_exact = is_ended and opened == [tags.openings[0]]
        is_tagged = bool(ending or linked or (opened and (yield from scanner.peek()) == "\n"))
        if not (key and (is_exact or (is_tagged and key in self._call.properties))):
            scanner.seek(start)
            return None
        if tags.after_key.endswith("\n") or not (ending or tags.links[-1:] == tuple(linked[-1:])):
            self._newline = (yield from scanner.take("\n", "\r\n")) or "\n"
        return _Header(key, is_exact, ending == tags.before_string)

    def _skip_repeat(self, header: _Header) -> Parsing[None]:
        start = self._scanner.position
        opening = self._tags.openings[0]
        if (yield from self._scanner.sees(opening, f"\n{opening}")):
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
        value = TaggedValue(call, header.key, types)
        if types & _CONTAINERS and "string" not in types and (yield from self._sees_json()):
            yield from JsonParser(scanner, call).value(call.write)
            yield from scanner.skip_blanks()
            if not (yield from self._ends(value)):
                raise Unclear
        else:
            yield from self._text(value)

    def _sees_json(self) -> Parsing[bool]:
        scanner = self._scanner
        start = scanner.position
        first = yield from scanner.skip_blanks()
        yield from scanner.take("[")
        yield from scanner.skip_blanks()
        is_json = first in ("[", "{") and bool((yield from scanner.sees(*_JSON_STARTS)))
        scanner.seek(start)
        return is_json

    def _text(self, value: TaggedValue) -> Parsing[None]:
        scanner = self._scanner
        tags = self._tags
        newline = self._newline
        own_markers = (*self._form.call_tags, *tags.spellings)
        markers = (*own_markers, tags.element, *self._misspelt_closings(value))
        while True:
            marker = yield from scanner.until(markers, value.add)
            if not marker:
                raise Unclear
            if (yield from self._ends(value)):
                break
            value.has_markers |= marker in own_markers
            value.may_hide_keys |= marker in tags.links or value.text.endswith(tags.openings[0])
            value.depth += marker.startswith(tags.element)
            value.add((yield from scanner.take(marker)))
        if value.depth and value.has_bare_header:
            raise Unclear
        if value.may_hide_keys:
            self._hidden_keys |= self._keys_beside_tags(value.text)
        if value.has_markers:
            self._call.marked_values += value.text
        if marker in (tags.closing, *self._misspelt_closings(value)):
            value.end(value.text.removesuffix(newline * tags.after_value.count("\n")))
        else:
            value.end(self._unclosed(value.text, newline))

    def _unclosed(self, text: str, newline: str) -> str:
        visible = text.rstrip()
        if not visible or (visible.count("\n") <= 1 and _LAST_TAG.search(visible)):
            raise Unclear  # the value is missing, or ends in a garbled closing tag
        return text.removesuffix(newline * bool(self._tags.gap)) if "\n" in visible else visible

    def _keys_beside_tags(self, text: str) -> set[str]:
        tags = self._tags
        stretches = any_of((*tags.openings, *(tags.links or [tags.closing]))).split(text)[::2]
        after = [_WORD.findall(stretch[:_LONGEST_KEY])[:1] for stretch in stretches[1:]]
        before = [_WORD.findall(stretch[-_LONGEST_KEY:])[-1:] for stretch in stretches[:-1]]
        return set().union(*after, *(before if tags.links else []))

    def _misspelt_closings(self, value: TaggedValue) -> tuple[str, ...]:
        unended = self._tags.closing[:-1]
        without_slash = f"{self._tags.element}>" * (not self._tags.links)
        return (
            *filter(None, [without_slash]),
            unended,
            f"{unended}s>",
            "</param>",
            f"</{value.key}>",
        )

    def _ends(self, value: TaggedValue) -> Parsing[bool]:
        """At a marker. If the value ends there, it moves past any closing tag."""
        scanner = self._scanner
        start = scanner.position
        closing = yield from scanner.take(self._tags.closing, *self._misspelt_closings(value))
        if closing == self._tags.closing:
            ends = yield from self._ends_at_closing(value)
        elif closing:
            is_element = f"<{closing.strip('</>')}" in value.text
            ends = not is_element and (yield from self._sees_continuation())
        elif (yield from scanner.sees(*self._tags.openings)):
            ends = yield from self._ends_at_header(value)
        else:
            ends = yield from self._ends_with_call()
        if ends and closing != self._tags.closing:
            self._call.repairs.add("marker")
        if not (ends and closing):
            scanner.seek(start)
        return ends

    def _ends_at_closing(self, value: TaggedValue) -> Parsing[bool]:
        scanner = self._scanner
        start = scanner.position
        may_be_doubled = value.is_at_line_start or not self._tags.after_value.startswith("\n")
        is_doubled = may_be_doubled and bool((yield from scanner.take_run(self._tags.closing)))
        ends = yield from self._sees_continuation()
        if value.depth:
            end = scanner.position
            scanner.seek(start)
            if not ends or (yield from self._has_spare_closing()):
                value.depth -= 1
                return False
            scanner.seek(end)
        if ends and is_doubled:
            self._call.repairs.add("marker")
        if not ends and (yield from scanner.take_run(self._tags.openings[0])):
            raise Unclear  # the next key is garbled
        value.may_hide_keys |= not ends
        return ends

    def _ends_at_header(self, value: TaggedValue) -> Parsing[bool]:
        call = self._call
        start = self._scanner.position
        is_own = bool((yield from self._scanner.sees(self._tags.openings[0])))
        header = yield from self._header()
        is_quoted = value.text[-1:] in _QUOTES
        if header is None or is_quoted:
            value.may_hide_keys |= is_own and not is_quoted
            return False
        is_bare = value.is_at_line_start or value.text[-1:] != " "
        is_due = header.key in call.properties and header.key not in call.keys
        if is_bare and is_due and not value.has_markers:
            self._scanner.seek(start)
            if "<" not in value.text or not (yield from self._has_spare_closing()):
                return True
        closed_at = value.text.find(self._form.close or "\0")
        if (
            is_bare
            and closed_at >= 0
            and not any(map(value.text[:closed_at].count, self._form.opens))
        ):
            raise Unclear  # the value has run on into the next call
        value.has_bare_header |= is_bare
        value.may_hide_keys |= not is_bare
        return False

    def _ends_with_call(self) -> Parsing[bool]:
        closes = yield from self._scanner.take_run(*self._form.closes)
        is_over = closes and (self._form.close in closes or (yield from self._sees_continuation()))
        return bool(is_over) and not (yield from self._has_spare_closing())

    def _sees_continuation(self) -> Parsing[bool]:
        """Whether the call goes on as it would after a value."""
        scanner = self._scanner
        start = scanner.position
        is_last = not (yield from scanner.skip_blanks())
        is_tag = yield from scanner.sees(*self._form.call_tags, self._form.end_think)
        scanner.seek(start)
        return is_last or bool(is_tag) or (yield from self.sees_argument())

    def _has_spare_closing(self) -> Parsing[bool]:
        """Whether a closing tag is still to come for this value. It does not move."""
        scanner = self._scanner
        tags = self._tags
        start = scanner.position
        depth = 0
        while depth >= 0 and (
            tag := (yield from scanner.until((tags.element, tags.closing), ignore))
        ):
            depth += -1 if tag == tags.closing else 1
            yield from scanner.take(tag)
        scanner.seek(start)
        return depth < 0
