"""Reads arguments that are nested elements, each named after its key."""

import re

from gateway.conversation import Json
from gateway.reading.partial_call import PartialCall, Unclear, dumps
from gateway.reading.scanner import Parsing, Scanner, ignore
from gateway.reading.tagged_values import TaggedValue
from gateway.tool_formats.calls import CallFormat
from gateway.tool_formats.elements import ITEM, Elements
from gateway.tool_formats.schemas import resolved, types_of

_KEY = re.compile(r"[^<>/\n]*")
_DEEPEST = 64
_BEFORE_MENTION = ("`", '"', "'", " ", "\n")


class ElementParser:
    """A value ends at its closing tag if a tag follows, or else at another of the tool's keys."""

    def __init__(
        self, scanner: Scanner, call: PartialCall, form: CallFormat, notation: Elements
    ) -> None:
        self._scanner = scanner
        self._call = call
        self._form = form
        self._notation = notation

    def sees_argument(self) -> Parsing[bool]:
        return bool((yield from self._next_key(self._call.properties)))

    def arguments(self) -> Parsing[None]:
        call = self._call
        while key := (yield from self._opening(call.properties)):
            call.start_argument(key)
            # An object may have a member of its own name.
            is_flat = types_of(call.properties.get(key), call.tool) - {"object"}
            if is_flat and (yield from self._scanner.take(self._notation.opening(key))):
                call.repairs.add("marker")
            yield from self._value(key, call.properties.get(key), 0)

    def _next_key(self, known: Json) -> Parsing[str]:
        start = self._scanner.position
        repairs = set(self._call.repairs)
        key = yield from self._opening(known)
        self._scanner.seek(start)
        self._call.repairs = repairs
        return key

    def _opening(self, known: Json) -> Parsing[str]:
        """Only the tag of a known key may lack the prefix."""
        scanner = self._scanner
        start = scanner.position
        yield from scanner.skip_blanks()
        if not (yield from scanner.sees(*self._form.call_tags)):
            prefixes = yield from scanner.take_run(self._notation.prefix)
            key = (yield from scanner.span(_KEY)) if (yield from scanner.take("<")) else ""
            if key and (prefixes or key in known) and (yield from scanner.take(">")):
                if len(prefixes) != 1:
                    self._call.repairs.add("marker")
                return key
        scanner.seek(start)
        return ""

    def _value(self, key: str, schema: object, depth: int) -> Parsing[None]:
        call = self._call
        own = resolved(schema, call.tool)
        types = types_of(schema, call.tool)
        properties = own["properties"] if isinstance(own.get("properties"), dict) else {}
        may_nest = not types or bool(types & {"array", "object"})
        known: Json = properties | ({ITEM: {}} if "array" in types else {})
        first = (yield from self._next_key(known)) if may_nest else ""
        if not first:
            yield from self._text(key, types, is_outermost=depth == 0)
            return
        if depth == _DEEPEST:
            raise Unclear
        is_array = first == ITEM and ("array" in types or "object" not in types)
        call.write("[" if is_array else "{")
        seen: list[str] = []
        while member := (yield from self._opening(known)):
            if member != ITEM if is_array else member in seen:
                raise Unclear
            call.write(", " * bool(seen) + ("" if is_array else f"{dumps(member)}: "))
            seen.append(member)
            inner = own.get("items") if is_array else properties.get(member)
            yield from self._value(member, inner, depth + 1)
        if not (yield from self._scanner.take_run(*self._closings(key))):
            raise Unclear
        call.write("]" if is_array else "}")

    def _closings(self, key: str) -> tuple[str, str]:
        return self._notation.closing(key), f"</{key}>"

    def _text(self, key: str, types: set[str], is_outermost: bool) -> Parsing[None]:
        scanner = self._scanner
        prefix = self._notation.prefix
        value = TaggedValue(self._call, key, types)
        while True:
            marker = yield from scanner.until((prefix, f"</{key}>"), value.add)
            if not marker:
                raise Unclear
            if (yield from self._ends(value, is_outermost)):
                break
            is_mention = value.has_markers or value.text.endswith(_BEFORE_MENTION)
            value.has_bare_header |= marker == prefix and not is_mention
            value.has_markers |= marker == prefix
            value.add((yield from scanner.take(marker)))
        if value.has_bare_header:
            raise Unclear
        if value.has_markers:
            self._call.marked_values += value.text
        empty = "[]" if "array" in types else "{}" if "object" in types else ""
        value.end(value.text or ("" if "string" in types else empty))

    def _ends(self, value: TaggedValue, is_outermost: bool) -> Parsing[bool]:
        """If it does, this moves past any closing tag."""
        scanner = self._scanner
        call = self._call
        start = scanner.position
        closing = self._notation.closing(value.key)
        if (yield from scanner.take(closing)):
            if is_outermost and (yield from scanner.take_run(closing)):
                call.repairs.add("marker")
            if (yield from self._sees_tag()):
                return True
            scanner.seek(start)
            return False
        if (yield from scanner.take(f"</{value.key}>")):
            end = scanner.position
            may_end = yield from self._sees_tag()
        else:
            end = start
            key = yield from self._next_key(call.properties)
            is_due = key in call.properties and key not in call.keys
            if closing in value.text and not value.text.count("`") % 2:
                raise Unclear  # a quoted closing tag may have been meant as one
            is_over = is_due or bool((yield from scanner.sees(*self._form.closes)))
            may_end = is_outermost and is_over and bool(value.text) and not value.has_markers
            may_end &= value.text[-1:] not in _BEFORE_MENTION
        # Anything else ends it only if its own tag does not come before the next call.
        ends = (
            may_end and (yield from scanner.until((closing, *self._form.opens), ignore)) != closing
        )
        scanner.seek(end if ends else start)
        if ends:
            call.repairs.add("marker")
        return ends

    def _sees_tag(self) -> Parsing[bool]:
        scanner = self._scanner
        start = scanner.position
        is_last = not (yield from scanner.skip_blanks())
        is_tag = yield from scanner.sees(
            self._notation.prefix, *self._form.call_tags, self._form.end_think
        )
        scanner.seek(start)
        return is_last or bool(is_tag) or (yield from self.sees_argument())
