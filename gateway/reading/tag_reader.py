"""Reads the formats that have reasoning between tags, and then text and calls."""

from gateway.conversation import Text, Thought
from gateway.metrics import TOOL_REPAIRS
from gateway.reading.call_parser import CallParser
from gateway.reading.markdown import Markdown
from gateway.reading.partial_call import PartialCall, Unclear
from gateway.reading.reader import Reader, ReaderSettings
from gateway.reading.scanner import Parsing, ignore

_SENTENCE_ENDS = (".", "!", "?", "\N{IDEOGRAPHIC FULL STOP}")


class TagReader(Reader):
    def __init__(self, settings: ReaderSettings) -> None:
        form = settings.form
        calling = form.spellings if settings.tools else ()
        super().__init__(settings, [form.think, form.end_think, *form.silent, *calling])
        self._form = form
        self._opens = (*form.opens, *form.inner_opens) if settings.tools else ()
        self._kind: type[Text | Thought] = Text
        self._blanks = ""  # held back, since they are dropped before a marker
        self._trims = False  # they are dropped after one too
        self._has_answered = False
        self._has_shown_marker = False  # in the answer, so its partners are text too
        self._no_bare_call_until = 0  # a position, up to which one has been looked for
        self._has_broken_call = False  # whose remains must not pass for another

    def _parse(self) -> Parsing[None]:
        settings = self._settings
        may_open = settings.stage == "free" or (settings.can_think and not settings.is_constrained)
        opened = (yield from self._scanner.take_run(*self._form.thinks)) if may_open else []
        if opened or settings.stage == "thinking":
            yield from self._reasoning()
        yield from self._answer()
        self._send(self._kind(self._blanks))

    def _say(self, text: str) -> None:
        text = text.lstrip() if self._trims else text
        visible = text.rstrip()
        if visible:
            self._send(self._kind(self._blanks + visible))
            self._blanks = ""
            self._trims = False
            self._has_answered |= self._kind is Text
        self._blanks += text[len(visible) :]
        self._markdown.add(text)

    def _begin(self, kind: type[Text | Thought]) -> None:
        self._kind = kind
        self._blanks = ""
        self._trims = True
        self._markdown = Markdown()

    def _drop(self, marker: str) -> Parsing[None]:
        TOOL_REPAIRS.labels("stray_marker").inc()
        yield from self._scanner.take(marker)
        self._trims |= not self._has_answered and not self._markdown.last.strip()

    def _is_mentioned(self, marker: str) -> Parsing[bool]:
        is_in_prose = self._markdown.is_in_code or self._markdown.is_after_word
        return is_in_prose or (yield from self._is_quoted(marker))

    def _reasoning(self) -> Parsing[None]:
        scanner = self._scanner
        form = self._form
        markers = (form.end_think, *form.thinks, *form.silent, *self._opens)
        self._begin(Thought)
        while self._kind is Thought:
            marker = yield from scanner.until(markers, self._say)
            if not marker:
                return
            is_mentioned = marker in form.thinks and (yield from self._is_mentioned(marker))
            if is_mentioned or (yield from self._is_quoted(marker)):
                self._say((yield from scanner.take(marker)))
            elif marker == form.end_think or marker in form.silent[:1]:
                yield from scanner.take(marker)
                self._begin(Text)
            elif marker in (*form.thinks, *form.silent):
                yield from self._drop(marker)
            elif form.interleaves and not self._markdown.is_in_code:
                yield from self._calls()
            else:
                yield from self._last_calls()

    def _answer(self) -> Parsing[None]:
        scanner = self._scanner
        form = self._form
        settings = self._settings
        thinks = (*form.thinks, form.end_think) if settings.can_think else ()
        calling = (*self._opens, *form.strays, *form.argument_signs, "\n") if self._opens else ()
        tags = form.answer_tags if self._trims else ()
        markers = (*thinks, *calling, *tags, *form.silent)
        while True:
            if self._may_have_bare_call() and (yield from self._bare_calls()):
                continue
            marker = yield from scanner.until(markers, self._say)
            if not marker:
                return
            if marker == "\n":
                self._say((yield from scanner.take(marker)))
            elif marker in self._opens and (yield from self._may_open_call(marker)):
                is_inline = marker in form.inner_opens and self._markdown.is_after_word
                is_doubtful = is_inline or self._markdown.is_in_code
                yield from self._last_calls() if is_doubtful else self._calls()
            elif marker in form.silent and not (yield from self._is_quoted(marker)):
                yield from scanner.take(marker)
            elif marker in tags:
                yield from self._answer_tag(marker)
            else:
                yield from self._other_marker(marker)

    def _may_open_call(self, marker: str) -> Parsing[bool]:
        is_remainder = self._has_broken_call and marker not in self._form.opens
        return not (is_remainder or (yield from self._is_quoted(marker)))

    def _may_have_bare_call(self) -> bool:
        is_free = not (self._settings.is_constrained or self._has_broken_call)
        is_at_start = self._markdown.is_at_line_start and not self._markdown.is_in_code
        is_new = self._scanner.position >= self._no_bare_call_until
        return bool(self._opens) and is_free and is_at_start and is_new

    def _other_marker(self, marker: str) -> Parsing[None]:
        form = self._form
        is_mentioned = yield from self._is_mentioned(marker)
        self._has_broken_call |= marker in form.argument_signs and not is_mentioned
        is_text = is_mentioned or self._has_shown_marker or self._settings.is_constrained
        may_think = form.interleaves or not self._has_answered or self._trims
        counts = not is_text and (yield from self._stands_apart(marker))
        if counts and marker in form.thinks and may_think:
            yield from self._scanner.take_run(*form.thinks)
            yield from self._reasoning()
        elif counts and marker in (*form.strays, *form.thinks, form.end_think):
            yield from self._drop(marker)
        else:
            self._has_shown_marker = True
            self._say((yield from self._scanner.take(marker)))

    def _stands_apart(self, marker: str) -> Parsing[bool]:
        """Rather than within a sentence. One with a bar is a control token, which no text has."""
        after = (yield from self._scanner.peek(len(marker) + 1))[len(marker) :]
        is_first = self._markdown.is_line_blank and not (
            marker in self._form.thinks and after == " "
        )
        is_before_tag = after in ("<", self._form.opens[0][0])
        is_last = after in ("", "\n") or is_before_tag or self._markdown.last in _SENTENCE_ENDS
        return is_first or is_last or "|" in marker

    def _answer_tag(self, marker: str) -> Parsing[None]:
        """They count only around the whole answer."""
        scanner = self._scanner
        opening, _ = self._form.answer_tags
        start = scanner.position
        yield from scanner.take_run(marker)
        if marker == opening and not self._has_answered:
            return
        self._has_shown_marker |= marker == opening
        if self._has_shown_marker or (yield from scanner.skip_blanks()):
            self._say(scanner.since(start))
        else:
            self._blanks = ""

    def _new_call(self, streams: bool) -> PartialCall:
        assert self._settings.tools
        return PartialCall(self._settings.tools, self._send if streams else None)

    def _accept(self, calls: list[PartialCall]) -> None:
        for call in calls:
            self._finish_call(call)
        self._begin(Text)
        self._has_broken_call = False

    def _calls(self) -> Parsing[None]:
        """Those that certainly are meant as calls, and so are streamed."""
        scanner = self._scanner
        if (yield from self._skip_empty_call()):
            return
        has_sibling = False
        while True:
            start = scanner.position
            call = self._new_call(streams=True)
            try:
                end = yield from CallParser(scanner, call, self._form).parse(has_sibling)
            except Unclear:
                self._abort_call(call)
                yield from self._return_text(start, call)
                return
            self._accept([call])
            has_sibling = end.has_sibling
            if not has_sibling:
                return

    def _skip_empty_call(self) -> Parsing[bool]:
        scanner = self._scanner
        start = scanner.position
        if self._markdown.is_after_word or self._has_shown_marker or self._settings.is_constrained:
            return False
        yield from scanner.take_run(*self._opens)
        is_closed = yield from scanner.take_run(*self._form.strays)
        if is_closed or not (yield from scanner.skip_blanks()):
            TOOL_REPAIRS.labels("stray_marker").inc()
            return True
        scanner.seek(start)
        return False

    def _return_text(self, start: int, call: PartialCall) -> Parsing[None]:
        """Arguments are not read again, since a value may hold an example of a call."""
        scanner = self._scanner
        self._has_shown_marker = True
        if not call.keys and not call.is_announced and not call.has_name:
            scanner.seek(start)
            yield from scanner.take_run(*self._opens)
        elif self._kind is Thought and self._form.end_think in scanner.since(start):
            scanner.seek(start + scanner.since(start).index(self._form.end_think))
        elif self._kind is Text and (call.keys or call.is_announced):
            self._has_broken_call = True
            close = self._form.close
            if close and close not in scanner.since(start):
                yield from scanner.until((close,), ignore)
        self._say(scanner.since(start))

    def _last_calls(self) -> Parsing[None]:
        """Those in reasoning or in code, which are drafts or examples unless nothing follows."""
        scanner = self._scanner
        form = self._form
        start = scanner.position
        calls: list[PartialCall] = []
        try:
            yield from self._hold_calls(calls)
            end = scanner.position
            yield from scanner.take_run(form.end_think, *form.strays, *form.silent)
            is_last = not (yield from scanner.skip_blanks()) and not scanner.is_cut
            scanner.seek(end)
            is_across = self._kind is Thought and form.end_think in scanner.since(start)
            if is_across or not is_last:
                raise Unclear
            for call in calls:
                call.repairs.add("in_reasoning" if self._kind is Thought else "marker")
                call.check()
        except Unclear:
            has_shown_marker = self._has_shown_marker or self._kind is Text
            yield from self._return_text(start, calls[0])
            self._has_shown_marker = has_shown_marker
            self._has_broken_call = False
            return
        yield from scanner.until((), ignore)
        self._accept(calls)

    def _bare_calls(self) -> Parsing[bool]:
        """Those whose first marker is missing. With no marker at all, they must be the answer."""
        scanner = self._scanner
        first = yield from scanner.peek()
        may_start = (first.isascii() and first.isalpha()) or first in ("{", "[", '"')
        if not may_start or (yield from scanner.sees(*self._opens)):
            return False
        start = scanner.position
        calls: list[PartialCall] = []
        try:
            is_marked = yield from self._hold_calls(calls, whole_run=False)
            if not is_marked and (self._has_answered or (yield from scanner.skip_blanks())):
                raise Unclear
        except Unclear:
            self._has_broken_call |= bool(calls[0].keys)
            self._no_bare_call_until = scanner.position
            scanner.seek(start)
            return False
        self._accept(calls)
        return True

    def _hold_calls(self, calls: list[PartialCall], whole_run: bool = True) -> Parsing[bool]:
        """Adds them to the list, and sends nothing. Returns whether the last had any marker."""
        scanner = self._scanner
        has_sibling = False
        while True:
            calls.append(self._new_call(streams=False))
            end = yield from CallParser(scanner, calls[-1], self._form).parse(has_sibling)
            has_sibling = end.has_sibling
            after = scanner.position
            has_next = whole_run and (yield from scanner.take_run(*self._opens))
            scanner.seek(after)
            if not (has_sibling or has_next):
                return end.is_marked
