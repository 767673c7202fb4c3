"""Reads Harmony: messages, each with a header that names its channel and perhaps a recipient."""

from dataclasses import dataclass, field

from gateway.conversation import Text, Thought
from gateway.metrics import TOOL_REPAIRS
from gateway.reading.call_parser import NAME, read_name
from gateway.reading.json_values import JsonParser
from gateway.reading.markdown import Markdown
from gateway.reading.partial_call import PartialCall, Unclear
from gateway.reading.reader import Reader, ReaderSettings
from gateway.reading.scanner import Parsing, ignore
from gateway.tool_formats.calls import CHANNEL, CONSTRAIN, END, MESSAGE, START

_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
_BOUNDARIES = (START, CHANNEL, END)
_CHANNELS = ("analysis", "commentary", "final")
_NAMESPACE = "functions."


@dataclass(slots=True)
class _Header:
    markers: list[str] = field(default_factory=list)
    channel: str = ""
    recipient: str = ""

    @property
    def is_exact(self) -> bool:
        essential = [marker for marker in self.markers if marker not in (START, CONSTRAIN)]
        return essential == [CHANNEL, MESSAGE]


class ChannelReader(Reader):
    def __init__(self, settings: ReaderSettings) -> None:
        super().__init__(settings, list(_MARKERS))

    def _parse(self) -> Parsing[None]:
        scanner = self._scanner
        if self._settings.stage == "answering":
            yield from self._body(Text)
        while (yield from scanner.peek()):
            yield from scanner.take_run(END)
            start = scanner.position
            header = yield from self._header()
            if header.recipient and self._settings.tools:
                yield from self._call(header, start)
                continue
            if header.markers and not header.is_exact:
                TOOL_REPAIRS.labels("stray_marker").inc()
            yield from self._body(Thought if header.channel == "analysis" else Text)

    def _header(self) -> Parsing[_Header]:
        scanner = self._scanner
        start = scanner.position
        header = _Header()
        while MESSAGE not in header.markers:
            yield from scanner.skip_blanks()
            word = yield from scanner.take(*self._next_words(header))
            if word in _MARKERS:
                header.markers.append(word)
            elif word in _CHANNELS:
                header.channel = word
            elif word in ("to=", _NAMESPACE):
                yield from scanner.take('"')
                name = yield from read_name(scanner)
                yield from scanner.take('"')
                header.recipient = name.removeprefix(_NAMESPACE) or header.recipient
            elif not word and not (yield from self._skip_odd_word(header)):
                break
        if header.recipient == "assistant":
            header.recipient = ""
        if not header.markers and not (header.recipient and (yield from scanner.peek()) == "{"):
            scanner.seek(start)
            return _Header()
        return header

    @staticmethod
    def _next_words(header: _Header) -> list[str]:
        """Where the last marker is missing, a second channel's name is the text's first word."""
        words = [START, CHANNEL, CONSTRAIN, MESSAGE, "to=", _NAMESPACE]
        if not header.channel or header.markers[-1:] == [CHANNEL]:
            words += ["assistant", *_CHANNELS]
        return [*words, "json"] if header.recipient else words

    def _skip_odd_word(self, header: _Header) -> Parsing[bool]:
        """Such as a content type, or a channel that does not exist."""
        scanner = self._scanner
        start = scanner.position
        may_have_one = header.recipient or header.markers[-1:] in ([CHANNEL], [CONSTRAIN])
        is_text = header.channel and not header.recipient and CONSTRAIN not in header.markers
        if may_have_one and not is_text and (yield from scanner.span(NAME)):
            yield from scanner.skip_blanks()
            if (yield from scanner.sees(CHANNEL, CONSTRAIN, MESSAGE, "to=")):
                return True
        scanner.seek(start)
        return False

    def _body(self, kind: type[Text | Thought]) -> Parsing[None]:
        def say(text: str) -> None:
            self._markdown.add(text)
            self._send(kind(text))

        scanner = self._scanner
        self._markdown = Markdown()
        is_verbatim = self._settings.is_constrained and kind is Text
        while marker := (yield from scanner.until((END,) if is_verbatim else _MARKERS, say)):
            is_code = kind is Text and self._markdown.is_fenced and marker != END
            if is_code or (yield from self._is_quoted(marker)):
                say((yield from scanner.take(marker)))
            elif marker in _BOUNDARIES:
                return
            else:
                TOOL_REPAIRS.labels("stray_marker").inc()
                yield from scanner.take(marker)

    def _call(self, header: _Header, start: int) -> Parsing[None]:
        scanner = self._scanner
        assert self._settings.tools
        call = PartialCall(self._settings.tools, self._send)
        try:
            call.set_name(header.recipient)
            call.announce()
            repeated = yield from scanner.take_run(MESSAGE, CONSTRAIN, "json")
            if repeated or not header.is_exact:
                call.repairs.add("marker")
            is_empty = not (yield from scanner.skip_blanks()) or (yield from scanner.sees(END))
            if call.properties or not is_empty or scanner.is_cut:
                yield from JsonParser(scanner, call).arguments()
            if (yield from scanner.take_run("}", MESSAGE, CONSTRAIN)):
                call.repairs.add("arguments")
            if (yield from scanner.skip_blanks()) and not (yield from scanner.sees(*_BOUNDARIES)):
                raise Unclear
            call.check()
        except Unclear:
            self._abort_call(call)
            yield from scanner.until((END,), ignore)
            self._send(Text(scanner.since(start).removeprefix(f"{START}assistant")))
        else:
            self._finish_call(call)
