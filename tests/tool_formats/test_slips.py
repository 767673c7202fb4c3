"""Output that is not quite right: what is recovered, and what stays text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import tool_formats
from gateway.conversation import Arguments, Call, CallAborted, CallStart, Text, Thought, Tool
from gateway.reading.scanner import Scanner
from tests.support.gateway.formats import WRITTEN, read, reader_of, stream
from tests.support.gateway.mutations import BOOKING, SEAT, judge, mutants, tools_with

TOOLS = [
    Tool("book_seat", "", {"properties": SEAT | {"tags": {"type": "array"}}, "required": ["city"]}),
    *(Tool(name) for name in ("config_get", "files__read", "web__read", "web__search")),
]
BOOKED = Call("book_seat", json.dumps(BOOKING))
TAGGED = tool_formats.QWEN_CODER.write([("book_seat", BOOKING)])
OBJECT = json.dumps({"name": "book_seat", "arguments": BOOKING})
every_format = pytest.mark.parametrize("name", WRITTEN)


def both_ways(name, output, stage="free", **options):
    parts = read(name, [output], stage, TOOLS, **options)
    assert read(name, output, stage, TOOLS, **options) == parts
    return parts


def qwen(arguments, name="book_seat"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@every_format
@pytest.mark.parametrize("misplaced_step", [7, pytest.param(1, marks=pytest.mark.full)])
def test_no_mutant_gives_a_wrong_call_and_the_plain_slips_are_recovered(name, misplaced_step):
    unrecovered = []
    for tools in tools_with(["city", "seat"]), tools_with([]):
        for index, mutant in enumerate(mutants(name)):
            if mutant.kind != "misplace" or index % misplaced_step == 0:
                outcome = judge(name, mutant, tools)
                assert outcome != "wrong", mutant.output
                if outcome == "text" and mutant.kind not in ("misplace", "quote"):
                    unrecovered.append(mutant.output)

    # A string without its end, and a name that runs into its first key.
    unclear = ("Bergen,", "aisle}", "Oslo,", "window}", "book_seatcity")
    # A value without its key, or without the marker that ends the key.
    unclear += ('seat">Bergen', 'seat">Oslo', "city>aisle", "city>window")
    unclear += tuple(f'string"{value}' for value in ("Bergen", "aisle", "Oslo", "window"))
    assert [output for output in unrecovered if not any(map(output.count, unclear))] == []


@pytest.mark.parametrize("name", [name for name in WRITTEN if name not in ("GEMMA", "HARMONY")])
@pytest.mark.parametrize("ending", ["", "\n</think>\n"])
def test_a_call_that_ends_the_reasoning_is_made(name, ending):
    form = getattr(tool_formats, name)
    written = form.write([("book_seat", BOOKING)])
    ending = ending.replace("</think>", form.end_think)

    assert both_ways(name, f"hm\n{written}{ending}", "thinking") == [Thought("hm"), BOOKED]


@pytest.mark.parametrize(
    ("output", "parts"),
    [
        (f"{TAGGED}\nNo.</think>Done", [Thought(f"{TAGGED}\nNo."), Text("Done")]),
        (f"{TAGGED}</think>{TAGGED}", [Thought(TAGGED), BOOKED]),
        (f"{TAGGED[:55]}</think>{TAGGED}", [Thought(TAGGED[:55]), BOOKED]),
        ("the `</think>` tag</think></think>a", [Thought("the `</think>` tag"), Text("a")]),
        ("<think>a</think>b</tool_call>", [Thought("a"), Text("b")]),
        ("a</think>b<tool_call>\n", [Thought("a"), Text("b")]),
        (f"</think>So:\n```\n{TAGGED}\n```", [Text(f"So:\n```\n{TAGGED}\n```")]),
        (f"</think>So: `{TAGGED}`.", [Text(f"So: `{TAGGED}`.")]),
        (f"</think>```\nx\n{TAGGED}", [Text("```\nx"), BOOKED]),
        ("</think>Write <function=book_seat> first", [Text("Write <function=book_seat> first")]),
        (f"</think>Like this:\n{OBJECT}", [Text(f"Like this:\n{OBJECT}")]),
    ],
)
def test_drafts_and_examples_are_no_calls(output, parts):
    assert both_ways("QWEN_CODER", output, "thinking") == parts


def test_a_call_in_reasoning_that_a_limit_ends_is_not_made():
    assert both_ways("QWEN_CODER", TAGGED, "thinking", is_cut=True) == [Thought(TAGGED)]


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("QWEN_CODER", TAGGED.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")),
        ("QWEN_CODER", TAGGED.replace("</parameter>\n", "", 1)),
        ("QWEN_CODER", TAGGED.replace("</parameter>\n", "")),
        ("QWEN_CODER", TAGGED.replace("</parameter>", "</city>", 1)),
        ("QWEN_CODER", TAGGED.replace("</parameter>", "</parameter", 1)),
        ("QWEN_CODER", TAGGED.replace("=seat>", ' name="seat">').replace("=city>", "=city")),
        ("QWEN_CODER", TAGGED.replace("\n", "")),
        ("QWEN_CODER", TAGGED.replace("\n", "\r\n")),
        *[
            ("QWEN_CODER", TAGGED.replace("</parameter>", each))
            for each in ("</param>", "<parameter>", "</parameters>")
        ],
        *[
            ("QWEN_CODER", TAGGED.replace("<parameter=seat>", each))
            for each in ("<seat>", "<parameter>seat>")
        ],
        ("QWEN_CODER", TAGGED.replace("</parameter>\n<p", "  <p")),
        ("QWEN_CODER", TAGGED.replace("=book_seat", ' name="book_seat"')),
        (
            "QWEN_CODER",
            TAGGED.replace("</function>", "<parameter=seat>aisle</parameter></function>"),
        ),
        ("QWEN", f'<tool_call>{OBJECT[:-1]}, "reason": "x"}}</tool_call>'),
        ("QWEN_CODER", f"<tool_call>{OBJECT}</tool_call>"),
        ("QWEN", TAGGED),
        ("QWEN", OBJECT),
        ("QWEN", f"<tool_call>\n```json\n{OBJECT}\n```\n</tool_call>"),
        ("QWEN", f"<tool_call>{OBJECT[:-1]}</tool_call>"),
        ("QWEN", f"<tool_call>{OBJECT}}}</tool_call>"),
        ("QWEN", f'<tool_call>{{"type": "function", "function": {OBJECT}}}</tool_call>'),
        ("QWEN", '<tool_call>{"name": "book_seat", "city": "Bergen", "seat": "aisle"}'),
        ("QWEN", qwen('{"city": "Bergen"}, "seat": "aisle"')),
        ("QWEN", qwen(json.dumps(json.dumps(BOOKING)))),
        ("QWEN", qwen("{'city': 'Bergen', seat: aisle,}")),
        ("GLM", f"<tool_call>book_seat\n{json.dumps(BOOKING)}</tool_call>"),
        ("MISTRAL", f"[TOOL_CALLS]book_seat[ARGS]{json.dumps(BOOKING)}"),
        ("GEMMA", "<|tool_call>book_seat{city:Bergen,seat:'aisle'}"),
        ("HARMONY", f"<|channel|>analysis to=functions.book_seat code<|message|>{BOOKING}"),
        ("HARMONY", f" to=book_seat<|channel|>commentary<|channel|>commentary {BOOKING}"),
    ],
)
def test_other_slips_are_recovered(name, output):
    assert both_ways(name, output) == [BOOKED]


def test_gemmas_strings_may_be_pythons_and_its_channel_may_open_twice():
    call = "<|tool_call>call:book_seat{tags:['work','rail, night','it's']}<tool_call|>"

    thought, booked = both_ways("GEMMA", f"<|channel><|channel>thought\nhm<channel|>{call}")

    assert thought == Thought("hm")
    assert json.loads(booked.arguments) == {"tags": ["work", "rail, night", "it's"]}


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("QWEN", qwen('{"city": "Bergen" "seat": "aisle"}')),
        ("QWEN", qwen('{"city": "say "hi" now"}')),
        ("QWEN", qwen('{"city": "Bergen", "city": "Oslo"}')),
        ("QWEN", qwen('{"city": "C:\\docs\\new"}')),
        ("QWEN", qwen('{"city": "\\ud83d"}')),
        ("QWEN", qwen('{"city": see this, time: 3}')),
        ("QWEN", qwen("{}", "read")),
        ("QWEN", f"<tool_call>{OBJECT} is the form"),
        ("QWEN_CODER", TAGGED.partition("sle")[0]),
        ("QWEN_CODER", TAGGED.replace("</parameter>", "</value>")),
        ("QWEN_CODER", TAGGED.replace("</parameter>\n<parameter=seat>", "<parameter=other>")),
        ("QWEN_CODER", TAGGED.replace("Bergen", "a\n</parameter>\n</function>\nb")),
        ("QWEN_CODER", "<function=book_seat>\n</function>"),
    ],
)
def test_what_is_unclear_comes_back_as_it_was_written(name, output):
    assert both_ways(name, output) == [Text(output)]


@pytest.mark.parametrize(
    ("written", "called"),
    [
        ("search", "web__search"),
        ("Web.Read", "web__read"),
        ("config_gett", "config_get"),
        ("config_set", "config_set"),
        ("config_gem", "config_gem"),
        ("book_seet", "book_seet"),  # its arguments do not fit
        ("rebook_seat", "rebook_seat"),
    ],
)
def test_a_name_is_mended_only_if_it_can_be_no_other(written, called):
    assert both_ways("QWEN", qwen("{}", written)) == [Call(called, "{}")]


@every_format
def test_a_value_may_hold_a_whole_call(name):
    form = getattr(tool_formats, name)
    example = form.write([("f", {"a": "b", "c": "d"})]).replace('<|"|>', "")
    arguments = {"city": f"For example:\n{example}\nThat is all.\n", "seat": "aisle"}

    [call] = both_ways(name, form.write([("book_seat", arguments)]))

    assert json.loads(call.arguments) == arguments


@every_format
@given(text=st.text(st.sampled_from("a \n\\\"'`<>/{}:,é😀"), max_size=90))
def test_any_string_is_read_back(name, text):
    arguments = {"city": text, "tags": [text, {"a": None}]}
    if name == "MINIMAX_M3":  # whose elements cannot tell null from nothing
        arguments["tags"] = [f"a{text}", {"a": 1}]

    [call] = both_ways(name, getattr(tool_formats, name).write([("book_seat", arguments)]))

    assert call.arguments == json.dumps(arguments, ensure_ascii=False)


@every_format
@pytest.mark.parametrize("key", ["city", "tags", "unlisted"])
def test_the_name_and_a_long_value_go_out_before_the_call_ends(name, key):
    value = "line\n" * 40 + "END"
    arguments = {key: [value] if key == "tags" else value}
    written = getattr(tool_formats, name).write([("book_seat", arguments)])
    reader = reader_of(name, tools=TOOLS)

    head, _, rest = written.partition(key)
    started, *early = reader.feed(head + key)
    pieces = [part for c in rest.partition("END")[0] for part in reader.feed(c)]

    assert started == CallStart("book_seat")
    assert "".join(part.text for part in early + pieces).count("line") == 40


def test_a_call_that_breaks_after_its_start_stays_invalid_and_its_text_follows():
    output = qwen('{"city": "Bergen" oops}')

    parts = stream("QWEN", output, tools=TOOLS)

    sent = Arguments('{"city": "Bergen" null null}')
    assert parts == [CallStart("book_seat"), sent, CallAborted(), Text(output)]


def test_an_answer_that_is_constrained_or_cannot_have_reasoning_keeps_its_markers():
    assert both_ways("QWEN", "a</think>", "answering", is_constrained=True) == [Text("a</think>")]
    assert both_ways("QWEN", "<think>a", "answering", can_think=False) == [Text("<think>a")]
    assert both_ways("QWEN", "<think></think>a", "answering") == [Text("a")]


@pytest.mark.parametrize("name", ["QWEN_CODER", "MINIMAX", "GLM_4_7", "DEEPSEEK_V3_2"])
@pytest.mark.parametrize(
    "content",
    [
        "<parameter>\n<name>x</name>\n</parameter>",
        '<a>\n<parameter name="seat">1</parameter>\n<parameter name="b">2</parameter>\n</a>',
        "<function>\n  <parameter>1</parameter>\n</function>\n<p>more</p>",
        'assert read("<parameter=seat>x")',
        "<city>a</city>\n<param>b</param>",
    ],
)
def test_a_file_may_have_tags_like_the_formats_own(name, content):
    written = getattr(tool_formats, name).write([("book_seat", {"city": content})])

    assert both_ways(name, written) == [Call("book_seat", json.dumps({"city": content}))]


def test_a_closing_marker_in_a_file_does_not_hold_up_the_rest():
    head = "<tool_call><function=book_seat><parameter=city>"

    *_, sent = reader_of("QWEN_CODER", tools=TOOLS).feed(f"{head}<function>f</function> more\n.")

    assert sent.text.endswith(r"more\n.")


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        ("say `ls`", "`ls` lists files."),
        ('He said "ok"', '"Hello"'),
        ("```\na\n```", "```\nb\n```"),
        ("hm", "<think> is the tag that opens it."),
        ("hm", "模型用<think>和</think>标签"),
        ("hm", 'Tags (</think>) and **</tool_call>**, {"a":"x</think>y"}'),
        ("hm", '[{"name": "config_get"}, {"name": "web__read"}]'),
        ("hm", '{"name": "config_get", "parameters": {"type": "object"}}'),
        ("hm", "The tag is <function=config_get></function>, for example."),
        ("hm", f"~~~\n{TAGGED}\n~~~"),
        ("hm", f"````\n```\n{TAGGED}\n```\n````"),
    ],
)
def test_an_ordinary_answer_is_left_as_it_is(thought, answer):
    parts = both_ways("QWEN_CODER", f"{thought}</think>{answer}", "thinking")

    assert parts == [Thought(thought), Text(answer)]


@pytest.mark.parametrize("line", ["<tool_call>\n", "[\n", '{"name":"config_get","arguments":{}}\n'])
@pytest.mark.parametrize("stage", ["thinking", "answering"])
def test_a_model_that_repeats_itself_is_read_in_linear_time(line, stage, monkeypatch):
    looks = []
    sees = Scanner.sees
    monkeypatch.setattr(Scanner, "sees", lambda *words: looks.append(1) or sees(*words))

    read("QWEN", [line * 300 + "x"], stage, TOOLS)

    assert len(looks) < 300 * 60
