"""A format's good output, with one slip each, and what a reader makes of it.

`python -m tests.support.gateway.mutations` prints the counts.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from itertools import product

from gateway import tool_formats
from gateway.conversation import Call, Text, Thought, Tool
from gateway.tool_formats.tags import Tags
from tests.support.gateway.formats import DSML, M3, THOUGHTS, WRITTEN, read

SEAT = {"city": {"type": "string"}, "seat": {"type": "string"}}
BOOKING = {"city": "Bergen", "seat": "aisle"}
RETURN = {"city": "Oslo", "seat": "window"}
MISSPELT = [
    *("Book_Seat", "BOOK_SEAT", "bookSeat", "book-seat", "bookseat", "book.seat", "book_seats"),
    *("functions.book_seat", "tools.book_seat", "default_api:book_seat", "book_seat:0"),
    *("bok_seat", "book_saet", "book_seet", "book__seat", " book_seat", "book_seat "),
]
# Written apart from the readers' own lists.
MARKER = re.compile(
    rf"""(<\|(?:open|close)\|>\w+(?:<\|sep\|>|\ \w+=) | {re.escape(M3)}(?:<invoke\ name=|</?\w+>)
    | <\|channel>thought | <\|"\|> | <\|\w+\|?> | <\w+\|> | \[TOOL_CALLS\] | ```(?:json)?
    | <(?:function|parameter)= | <(?:{DSML})?(?:invoke|parameter)\ name= | </?[^<>\s=]+>)""",
    re.VERBOSE,
)


def tools_with(required):
    parameters = {"type": "object", "properties": SEAT, "required": required}
    return [Tool("book_seat", "", parameters), Tool("cancel_seat", "", parameters)]


@dataclass(frozen=True)
class Mutant:
    kind: str
    output: str
    meant: list
    may_show_markers: bool = False


def _slips(pieces, at):
    """The marker at this index is dropped, doubled, quoted, or moved past other pieces."""
    marker = pieces[at]
    others = pieces[:at] + pieces[at + 1 :]
    yield "drop", others
    yield "double", [*pieces[:at], marker, *pieces[at:]]
    yield "quote", [*pieces[:at], f"`{marker}`", *pieces[at + 1 :]]
    for place in range(len(pieces)):
        yield "misplace", [*others[:place], marker, *others[place:]]


def _is_another_good_call(form, output, marker):
    """A marker or a newline that lands within a value, in a whole call, is part of that value."""
    for arguments, key in product([BOOKING, RETURN], SEAT):
        value = arguments[key]
        for changed in marker + value, value + marker, f"{value}\n{marker}":
            written = form.write_arguments(arguments | {key: changed})
            if written.replace("\n", "") in output.replace("\n", ""):
                return True
        closed = f"{value}\n{form.tags.after_value}"
        if isinstance(form.notation, Tags) and (
            closed in output or f"<arg_value>\n{value}" in output
        ):
            return True
    return False


def mutants(name):
    form = getattr(tool_formats, name)
    thought = THOUGHTS[name]
    seen = set()
    for meant in [[BOOKING], [BOOKING, RETURN]][: 1 if form.separator is None else 2]:
        good = thought + form.write([("book_seat", each) for each in meant])
        pieces = list(filter(None, MARKER.split(good)))
        seen.add(good)
        for at in (at for at, piece in enumerate(pieces) if MARKER.fullmatch(piece)):
            for kind, slipped in _slips(pieces, at):
                output = "".join(slipped)
                if output not in seen and not _is_another_good_call(form, output, pieces[at]):
                    seen.add(output)
                    yield Mutant(kind, output, meant, kind in ("quote", "misplace"))
    good = form.write([("book_seat", BOOKING)])
    for marker in sorted(set(MARKER.findall(thought + good)) - {"```", "```json"}):
        mention = f"I write `{marker}` here."
        yield Mutant("mention", thought.replace("hm", mention) + good, [BOOKING], True)
        if not form.has_channels:
            yield Mutant("mention", f"{thought}{mention}\n{good}", [BOOKING], True)
        if marker != '<|"|>':  # which Gemma cannot write within a string
            quoting = BOOKING | {"city": mention}
            yield Mutant("mention", thought + form.write([("book_seat", quoting)]), [quoting])
    for spelling in MISSPELT:
        yield Mutant("misspell", thought + good.replace("book_seat", spelling), [BOOKING])


def judge(name, mutant, tools):
    """Streamed by the character, it must give what it gives whole."""
    parts = read(name, [mutant.output], tools=tools)
    if read(name, mutant.output, tools=tools) != parts:
        return "wrong"
    calls = [(p.name, json.loads(p.arguments)) for p in parts if isinstance(p, Call)]
    shown = "".join(p.text for p in parts if isinstance(p, Text | Thought))
    meant = [("book_seat", each) for each in mutant.meant]
    if calls == meant:
        has_leaked = MARKER.search(shown) and not mutant.may_show_markers
        return "wrong" if has_leaked else "recovered"
    lost = [arguments for _, arguments in meant if ("book_seat", arguments) not in calls]
    is_shown = all(arguments["seat"] in shown for arguments in lost)
    return "text" if is_shown and all(call in meant for call in calls) else "wrong"


def outcomes(name):
    """Each mutant is read with its arguments required, and with them optional."""
    for tools in tools_with(["city", "seat"]), tools_with([]):
        for mutant in mutants(name):
            yield mutant, judge(name, mutant, tools)


if __name__ == "__main__":
    print("|Format|Recovered|Text|Wrong|\n|---|---|---|---|")
    by_kind = Counter()
    for format_name in WRITTEN:
        judged = [(mutant.kind, outcome) for mutant, outcome in outcomes(format_name)]
        by_kind.update(judged)
        counts = Counter(outcome for _, outcome in judged)
        print(f"|{format_name}|{counts['recovered']}|{counts['text']}|{counts['wrong']}|")
    for (kind, outcome), count in sorted(by_kind.items()):
        print(kind, outcome, count)
