"""Reads one call: its markers, of which any may be missing or doubled, its name and arguments."""

import re
from dataclasses import dataclass

from gateway.conversation import Json
from gateway.reading.element_values import ElementParser
from gateway.reading.json_values import JsonParser
from gateway.reading.partial_call import PartialCall, Unclear, dumps
from gateway.reading.scanner import Parsing, Scanner, ignore
from gateway.reading.tagged_values import TagParser
from gateway.tool_formats.calls import CallFormat
from gateway.tool_formats.elements import Elements

NAME = re.compile(r"[\w.:/-]*")
_QUOTES = ('"', "'", "`")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_IDLE_KEYS = ("id", "type", "index")


@dataclass(frozen=True, slots=True)
class CallEnd:
    is_marked: bool  # by any marker at all
    has_sibling: bool = False  # another object follows, within the same markers


def read_name(scanner: Scanner) -> Parsing[str]:
    """With its affixes, between which there may be a space."""
    yield from scanner.take(" ")
    name = yield from scanner.span(NAME)
    if name in ("call:", "functions.") or (yield from scanner.sees(" :")):
        yield from scanner.take(" ")
        name += yield from scanner.span(NAME)
    yield from scanner.take("()")
    return name


class CallParser:
    """Its methods raise Unclear."""

    def __init__(self, scanner: Scanner, call: PartialCall, form: CallFormat) -> None:
        self._scanner = scanner
        self._call = call
        self._form = form
        self._markers: list[str] = []

    def parse(self, is_sibling: bool = False) -> Parsing[CallEnd]:
        scanner = self._scanner
        form = self._form
        self._markers += yield from scanner.take_run(*form.opens, *form.inner_opens)
        is_opened = is_sibling or bool(self._markers)
        if (yield from scanner.skip_blanks()) in ("[", "{", "`"):
            end = yield from self._object_call(is_opened)
        else:
            end = yield from self._named_call(is_opened)
        self._judge_markers(is_opened, shares_markers=is_sibling or end.has_sibling)
        self._call.check()
        return end

    def _judge_markers(self, is_opened: bool, shares_markers: bool) -> None:
        """A marker that is missing here and stands in a value may have slipped there."""
        form = self._form
        call = self._call
        is_judged = is_opened and not shares_markers
        written = "".join(self._markers) + call.marked_values
        outer = [one for one in (form.opens[0], *form.strays[:1]) if one not in written]
        is_loose = is_judged and not form.is_marked_rightly([*self._markers, *outer])
        if call.marked_values and (is_loose or "marker" in call.repairs):
            raise Unclear
        if not is_opened or (is_judged and not form.is_marked_rightly(self._markers)):
            call.repairs.add("marker")

    def _object_call(self, is_opened: bool) -> Parsing[CallEnd]:
        """One whose name is within the JSON."""
        scanner = self._scanner
        fence = yield from scanner.take(*(("```json", "```") if is_opened else ()))
        yield from scanner.take_run("[")
        self._markers += yield from scanner.take_run(*self._form.opens)
        if (yield from scanner.skip_blanks()) != "{":
            raise Unclear
        yield from self._envelope(is_opened)
        brackets = yield from scanner.take_run("}", "]", ",", *(["```"] if fence else []))
        start = scanner.position
        has_sibling = (yield from scanner.skip_blanks()) == "{"
        scanner.seek(start)
        if has_sibling:
            return CallEnd(bool(self._markers), has_sibling=True)
        if "}" in brackets:
            self._call.repairs.add("arguments")
        is_whole = self._form.close is None and "," not in brackets
        return (yield from self._end(is_whole, needs_closing=False))

    def _envelope(self, is_opened: bool) -> Parsing[None]:
        scanner = self._scanner
        call = self._call
        parser = JsonParser(scanner, call, self._form.closes)
        beside: Json = {}
        has_arguments = False

        def member(key: str) -> Parsing[None]:
            nonlocal has_arguments
            is_object = (yield from scanner.skip_blanks()) == "{"
            if key == "function" and is_object and not call.has_name:
                yield from parser.members(member)
            elif key in ("name", "function") and not call.has_name:
                name = yield from parser.whole_value()
                self._set_name(name.strip() if isinstance(name, str) else "", is_opened)
                call.announce()
            elif key in _ARGUMENT_KEYS and (key == "arguments" or key not in call.properties):
                has_arguments = True
                yield from JsonParser(scanner, call, self._form.closes).arguments()
            elif key in beside or not (is_opened or call.has_name or key in _IDLE_KEYS):
                raise Unclear
            else:
                beside[key] = yield from parser.whole_value()

        yield from parser.members(member)
        for key, value in beside.items():
            if key in call.properties and not (has_arguments and key in _IDLE_KEYS):
                call.repairs.add("arguments")
                call.start_argument(key)
                call.write(dumps(value))
            elif not (has_arguments or key in _IDLE_KEYS):
                raise Unclear
        if not (is_opened or (has_arguments and call.fits)):  # it may be any other JSON
            raise Unclear

    def _named_call(self, is_opened: bool) -> Parsing[CallEnd]:
        scanner = self._scanner
        form = self._form
        call = self._call
        name = yield from self._name()
        if name == "function" and (yield from scanner.take_run(*form.links)):  # DeepSeek's type
            self._markers.append(form.links[0])
            name = yield from self._name()
        self._set_name(form.bare_name(name), is_opened)
        yield from self._skip_repeat(name)
        is_strong = any(marker in form.opens for marker in self._markers)
        openings = form.tags.openings
        tags: TagParser | ElementParser = TagParser(scanner, call, form)
        if isinstance(form.notation, Elements):
            openings = (f"{form.notation.prefix}<",)
            tags = ElementParser(scanner, call, form, form.notation)
        if is_strong and (yield from scanner.sees("\n", *form.links, *openings)):
            call.announce()
        self._markers += yield from scanner.take_run(*form.links)
        start = scanner.position
        if (yield from scanner.skip_blanks()) == "{":
            call.announce()
            yield from JsonParser(scanner, call, form.closes).arguments()
            if (yield from scanner.take_run("}")):
                call.repairs.add("arguments")
            return (yield from self._end(is_whole=form.close is None, needs_closing=False))
        if (yield from tags.sees_argument()):
            call.announce()
            yield from tags.arguments()
        elif call.tool and is_opened:
            scanner.seek(start)
        else:
            raise Unclear  # prose about the tags
        end = yield from self._end(is_whole=False, needs_closing=True)
        yield from self._refuse_leftovers()
        return end

    def _name(self) -> Parsing[str]:
        scanner = self._scanner
        yield from scanner.skip_blanks()
        quote = yield from scanner.take(*_QUOTES)
        name = yield from read_name(scanner)
        yield from scanner.take(quote or '"', ' "')
        if (yield from scanner.take(' index="')):
            yield from scanner.span(NAME)
            yield from scanner.take('"')
        yield from scanner.take(">", " >")
        return name

    def _skip_repeat(self, name: str) -> Parsing[None]:
        scanner = self._scanner
        start = scanner.position
        again = yield from scanner.take_run(*self._form.opens, *self._form.inner_opens)
        if again and (yield from self._name()) == name:
            self._markers += again
        else:
            scanner.seek(start)

    def _set_name(self, name: str, is_opened: bool) -> None:
        self._call.set_name(name)
        if not (is_opened or self._call.has_known_name):
            raise Unclear

    def _end(self, is_whole: bool, needs_closing: bool) -> Parsing[CallEnd]:
        """With `needs_closing`, arguments that were cut short would look complete."""
        scanner = self._scanner
        form = self._form
        closes = yield from scanner.take_run(*form.closes)
        self._markers += closes
        if not (closes or is_whole):
            start = scanner.position
            if (yield from scanner.skip_blanks()):
                is_over = yield from scanner.sees(*form.opens, *form.inner_opens, form.end_think)
                if not is_over:
                    raise Unclear
            elif needs_closing and (scanner.is_cut or not self._call.keys):
                raise Unclear
            scanner.seek(start)
        return CallEnd(any(marker.startswith(("<", "[")) for marker in self._markers))

    def _refuse_leftovers(self) -> Parsing[None]:
        """Arguments after a call show that it was not over."""
        scanner = self._scanner
        form = self._form
        start = scanner.position
        opens = (*form.opens, *form.inner_opens)
        is_next_call = self._call.names.find((yield from self._name()))
        scanner.seek(start)
        if is_next_call:
            return
        signs = form.argument_signs
        if self._call.properties and not self._call.keys:
            signs += ("{",)
        ahead = yield from scanner.until((*opens, form.end_think, *signs), ignore)
        if ahead in (*opens, form.end_think):
            yield from scanner.take_run(*opens, form.end_think, *form.links)
            yield from scanner.skip_blanks()
            ahead = yield from scanner.sees(*signs)
        if ahead in signs:
            raise Unclear
        scanner.seek(start)
