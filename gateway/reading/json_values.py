"""Reads JSON as models write it, Gemma's notation included, and writes it as strict JSON."""

import json
import re
from collections.abc import Callable
from typing import Any

from gateway.reading.partial_call import PartialCall, Unclear, dumps, escaped
from gateway.reading.scanner import Parsing, Scanner, Sink
from gateway.tool_formats.braces import QUOTE
from gateway.tool_formats.schemas import types_of
from gateway.tool_formats.values import PYTHON_WORDS, parse_json

_MAX_DEPTH = 100
_CONSTANTS = ("true", "false", "null", *PYTHON_WORDS)
_QUOTES = ('"', "'", QUOTE)
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r'[^:,{}"<\n]*')
_BARE_STRING = re.compile(r"""[^:,{}\[\]"'`<\n]*""")
_ESCAPE = re.compile(r"\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\.", re.DOTALL)
_ESCAPE_CHARACTERS = 12  # of a surrogate pair


class JsonParser:
    """`closes` end the call. The last brace may be missing before one."""

    def __init__(self, scanner: Scanner, call: PartialCall, closes: tuple[str, ...] = ()) -> None:
        self._scanner = scanner
        self._call = call
        self._closes = closes
        self._depth = 0
        self._last_text = ""  # of the last string

    def arguments(self) -> Parsing[None]:
        """An object, or a string that holds one."""

        def argument(key: str) -> Parsing[None]:
            self._call.start_argument(key)
            if not (yield from self._bare_string(key)):
                yield from self.value(self._call.write)

        if (yield from self._scanner.skip_blanks()) == "{":
            yield from self.members(argument)
            return
        value = yield from self.whole_value()
        if value in (None, ""):
            return
        if not (isinstance(value, str) and value.lstrip().startswith("{")):
            raise Unclear
        inner = Scanner()
        inner.feed(value)
        inner.has_ended = True
        yield from JsonParser(inner, self._call).arguments()
        if (yield from inner.skip_blanks()):
            raise Unclear

    def members(self, on_key: Callable[[str], Parsing[None]]) -> Parsing[None]:
        """Of the object that comes next. `on_key` reads each value."""

        def member() -> Parsing[None]:
            key = yield from self._key()
            yield from on_key(key)

        yield from self._scanner.take("{")
        yield from self._items(member, "}")

    def whole_value(self) -> Parsing[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def value(self, write: Sink) -> Parsing[None]:
        yield from self._scanner.skip_blanks()
        opening = yield from self._scanner.sees("{", "[", *_QUOTES)
        if opening == "{":
            yield from self._object(write)
        elif opening == "[":
            yield from self._array(write)
        elif opening:
            write('"')
            yield from self._string(lambda text: write(escaped(text)))
            write('"')
        else:
            write((yield from self._scalar()))

    def _object(self, write: Sink) -> Parsing[None]:
        keys: set[str] = set()

        def member(key: str) -> Parsing[None]:
            if key in keys:
                raise Unclear
            write(f"{', ' if keys else ''}{dumps(key)}: ")
            keys.add(key)
            yield from self.value(write)

        write("{")
        yield from self.members(member)
        write("}")

    def _array(self, write: Sink) -> Parsing[None]:
        separator = ""

        def item() -> Parsing[None]:
            nonlocal separator
            write(separator)
            separator = ", "
            yield from self.value(write)

        write((yield from self._scanner.take("[")))
        yield from self._items(item, "]")
        write("]")

    def _items(self, item: Callable[[], Parsing[None]], bracket: str) -> Parsing[None]:
        scanner = self._scanner
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise Unclear
        comma = ""
        while (yield from scanner.skip_blanks()) != bracket:
            yield from item()
            yield from scanner.skip_blanks()
            comma = yield from scanner.take(",")
            if not comma:
                break
        if comma:
            self._call.repairs.add("arguments")
        if not (yield from scanner.take(bracket)):
            yield from self._miss_bracket()
        self._depth -= 1

    def _miss_bracket(self) -> Parsing[None]:
        scanner = self._scanner
        start = scanner.position
        may_be_in_string = self._last_text.endswith(("}", "]"))
        is_closed = yield from scanner.take_run(*self._closes)
        goes_on = (yield from scanner.skip_blanks()) in (",", "}")
        scanner.seek(start)
        if self._depth > 1 or may_be_in_string or goes_on or not is_closed:
            raise Unclear
        self._call.repairs.add("marker")

    def _key(self) -> Parsing[str]:
        scanner = self._scanner
        pieces: list[str] = []
        if (yield from scanner.sees(*_QUOTES)):
            yield from self._string(pieces.append)
            if not (yield from scanner.take_run(":")):
                raise Unclear
            return "".join(pieces)
        # A bare key may have colons, so it ends at the first one that a value follows.
        while True:
            pieces.append((yield from scanner.span(_BARE_KEY)))
            if not (yield from scanner.take(":")):
                raise Unclear
            key = ":".join(pieces).strip()
            if (self._depth == 1 and key in self._call.properties) or (
                yield from self._sees_value()
            ):
                return key

    def _sees_value(self) -> Parsing[bool]:
        scanner = self._scanner
        start = scanner.position
        yield from scanner.skip_blanks()
        is_value = bool((yield from scanner.sees("{", "[", *_QUOTES)))
        if not is_value and (yield from scanner.span(_WORD)):
            is_value = (yield from scanner.skip_blanks()) in (",", "}", "<")
        scanner.seek(start)
        return is_value

    def _bare_string(self, key: str) -> Parsing[bool]:
        """A few plain words, for an argument that can only be a string."""
        scanner = self._scanner
        call = self._call
        if types_of(call.properties.get(key), call.tool) != {"string"}:
            return False
        start = scanner.position
        words = (yield from scanner.span(_BARE_STRING)).strip()
        if not words[:1].isalpha() or words in _CONSTANTS:
            scanner.seek(start)
            return False
        yield from scanner.take(QUOTE)
        call.repairs.add("arguments")
        call.has_bare_strings = True
        call.write(dumps(words))
        return True

    def _scalar(self) -> Parsing[str]:
        word = yield from self._scanner.span(_WORD)
        try:
            return dumps(PYTHON_WORDS[word] if word in PYTHON_WORDS else parse_json(word))
        except ValueError:
            raise Unclear from None

    def _string(self, sink: Sink) -> Parsing[None]:
        def keep(text: str) -> None:
            self._last_text = text
            sink(text)

        self._last_text = ""
        quote = yield from self._scanner.take(*_QUOTES)
        if quote == "'":
            self._call.repairs.add("arguments")
        yield from self._raw_string(keep) if quote == QUOTE else self._quoted_string(quote, keep)

    def _raw_string(self, sink: Sink) -> Parsing[None]:
        scanner = self._scanner
        is_doubled = yield from scanner.take(QUOTE)
        if is_doubled and (yield from scanner.peek()) in (*",:]} \n", ""):
            return
        if not (yield from scanner.until((QUOTE,), sink)):
            raise Unclear
        ends = yield from scanner.take_run(QUOTE)
        if is_doubled or len(ends) > 1:
            self._call.repairs.add("marker")

    def _quoted_string(self, quote: str, sink: Sink) -> Parsing[None]:
        scanner = self._scanner
        has_escapes = False
        has_bare_backslashes = False
        while True:
            found = yield from scanner.until((quote, "\\"), sink)
            if not found:
                raise Unclear
            if found == quote:
                yield from scanner.take(quote)
                is_apostrophe = quote == "'" and self._last_text[-1:].isalpha()
                if not (is_apostrophe and (yield from scanner.peek()).isalpha()):
                    return
                sink(quote)
                continue
            character = yield from self._escape()
            has_escapes |= character not in ("", "'", '"', "/")
            has_bare_backslashes |= not character
            if has_escapes and has_bare_backslashes:  # as in C:\docs\new
                raise Unclear
            sink(character or "\\")

    def _escape(self) -> Parsing[str]:
        """If JSON has no such escape, it takes only the backslash."""
        scanner = self._scanner
        ahead = yield from scanner.peek(2)
        if ahead == "\\u":
            ahead = yield from scanner.peek(_ESCAPE_CHARACTERS)
        match = _ESCAPE.match(ahead)
        if not match:
            raise Unclear
        try:
            character: str = "'" if match[0] == "\\'" else parse_json(f'"{match[0]}"')
        except ValueError:
            if len(match[0]) > 2:
                raise Unclear from None
            self._call.repairs.add("arguments")
            yield from scanner.take("\\")
            return ""
        yield from scanner.take(match[0])
        return character
