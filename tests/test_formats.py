"""Each family's tool calls and reasoning: read from a stream, and enforced by a grammar."""

import json
from itertools import groupby
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from gateway import formats
from gateway.conversation import Call, Conversation, Message, Text, Thought, Tool
from gateway.formats.grammars import grammar_for
from gateway.formats.readers import reader_for
from moesplit.spellings import any_of

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"$ref": "#/$defs/n"},
    "flags": {"type": "array"},
}
SCHEMA = {
    "properties": PROPERTIES,
    "required": ["text", "count"],
    "$defs": {"n": {"type": "integer"}},
}
TOOLS = [Tool("say", "", SCHEMA), Tool("wait")]
ARGS = '{"text": "12", "count": 3, "flags": [true]}'
CALL = Call("say", ARGS)
OBJECT = f'{{"name": "say", "arguments": {ARGS}}}'


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


# As the models write them.
WRITTEN = {
    "QWEN": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "GRANITE": f"<|tool_call|>[{OBJECT}]",
    "MISTRAL": f"[TOOL_CALLS][{OBJECT}]",
    "QWEN_CODER": "<tool_call>\n<function=say>\n<parameter=text>\n12\n</parameter>\n"
    "<parameter=count>\n3\n</parameter>\n"
    "<parameter=flags>\n[true]\n</parameter>\n</function>\n</tool_call>",
    "GLM": "<tool_call>say\n<arg_key>text</arg_key>\n<arg_value>12</arg_value>\n"
    "<arg_key>count</arg_key>\n"
    "<arg_value>3</arg_value>\n<arg_key>flags</arg_key>\n<arg_value>[true]</arg_value>\n</tool_call>",
    "MINIMAX": '<minimax:tool_call>\n<invoke name="say">\n<parameter name="text">12</parameter>\n'
    '<parameter name="count">3</parameter>\n<parameter name="flags">[true]</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    "DEEPSEEK": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>say<|tool_sep|>{ARGS}<|tool_call_end|><|tool_calls_end|>"
    ),
    "DEEPSEEK_R1": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>say\n```json\n{ARGS}\n```"
        "<|tool_call_end|><|tool_calls_end|>"
    ),
    "KIMI": "<|tool_calls_section_begin|><|tool_call_begin|>functions.say:0"
    f"<|tool_call_argument_begin|>{ARGS}<|tool_call_end|><|tool_calls_section_end|>",
    "HARMONY": f"<|channel|>commentary to=functions.say <|constrain|>json<|message|>{ARGS}",
}
WRITTEN["GLM_4_7"] = WRITTEN["GLM"].replace("\n", "")
THOUGHTS = dict.fromkeys(WRITTEN, "<think>\nhm\n</think>\n\n")
THOUGHTS["HARMONY"] = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
every_format = pytest.mark.parametrize("name", WRITTEN)


def read(name, pieces, stage="free", tools=TOOLS):
    reader = reader_for(getattr(formats, name), tools, stage)
    parts = [part for piece in pieces for part in reader.feed(piece)] + reader.feed("", True)
    merged = []
    for kind, group in groupby(parts, type):
        run = list(group)
        merged += run if kind is Call else [kind("".join(part.text for part in run))]
    return merged


@every_format
def test_a_call_after_reasoning_is_read_and_written_as_the_model_has_it(name):
    assert read(name, THOUGHTS[name] + WRITTEN[name]) == [Thought("hm"), CALL]
    assert getattr(formats, name).write([("say", json.loads(ARGS))]) == WRITTEN[name]


@every_format
def test_an_argument_may_spell_the_formats_own_markers(name):
    form = getattr(formats, name)
    arguments = {"text": f' a"\\\n{form.close} {"".join(form.opens)} </think>\n', "count": 1}
    calls = [("say", arguments), ("wait", {})][: 1 if form.separator is None else 2]

    assert [(c.name, json.loads(c.arguments)) for c in read(name, [form.write(calls)])] == calls


@every_format
@settings(max_examples=60)
@given(data=st.data())
def test_however_the_output_is_cut_the_parts_are_the_same(name, data):
    whole = WRITTEN[name]
    scraps = [
        whole,
        whole[:30],
        whole[-30:],
        THOUGHTS[name],
        "<think>",
        "</think>",
        "<|end|>",
        "<response>",
        "</response>",
        *"a <\n",
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(scraps), max_size=7)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    stage = data.draw(st.sampled_from(["free", "thinking", "answering"]))

    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    assert read(name, pieces, stage) == read(name, [text], stage) == read(name, text, stage)


@pytest.mark.parametrize(
    ("name", "stage", "output", "parts"),
    [
        ("QWEN", "thinking", "a</think>b", [Thought("a"), Text("b")]),
        ("QWEN", "thinking", "a </thi", [Thought("a </thi")]),
        ("QWEN", "free", " a <think>b</think> <tool_ \n", [Text(" a <think>b</think> <tool_ \n")]),
        (
            "QWEN",
            "free",
            'x <tool_call>{"name":</tool_call> y',
            [Text('x <tool_call>{"name":</tool_call> y')],
        ),
        ("QWEN", "free", f"<tool_call>{OBJECT}", [CALL]),
        ("GLM", "free", "<tool_call>x</tool_call>", [Text("<tool_call>x</tool_call>")]),
        (
            "GRANITE",
            "free",
            f"<tool_call>{OBJECT}</tool_call>\n<|tool_call|>[{OBJECT}]",
            [CALL, CALL],
        ),
        ("GRANITE", "thinking", "</think>a<response></response>", [Text("a<response></response>")]),
        (
            "GRANITE",
            "thinking",
            "</think><response>a</response>b</response>",
            [Text("a</response>b")],
        ),
        ("HARMONY", "free", "<|channel|>final use <|x", [Text("use <|x")]),
        ("HARMONY", "free", "a<|channel|>final<|message|>b", [Text("ab")]),
        ("GLM", "free", "<tool_call>say\n", [Text("<tool_call>say\n")]),
        (
            "GRANITE",
            "free",
            f'<tool_call>[{{"arguments": {ARGS}, "name": "say"}}] ok',
            [CALL, Text("ok")],
        ),
        ("GRANITE", "free", "<think>a</think><response>b</response>", [Thought("a"), Text("b")]),
        (
            "HARMONY",
            "free",
            f" to=functions.say<|channel|>commentary json<|message|>{ARGS}",
            [CALL],
        ),
        (
            "HARMONY",
            "free",
            THOUGHTS["HARMONY"] + "<|channel|>final<|message|>b",
            [Thought("hm"), Text("b")],
        ),
        (
            "HARMONY",
            "free",
            " to=functions.say<|message|>{",
            [Text(" to=functions.say<|message|>{")],
        ),
    ],
)
def test_odd_output_loses_nothing(name, stage, output, parts):
    assert read(name, output, stage) == parts


def test_text_is_given_as_soon_as_it_cannot_be_a_marker():
    reader = reader_for(formats.QWEN, TOOLS, "answering")

    assert [reader.feed(piece) for piece in ("a <to", "p")] == [[Text("a")], [Text(" <top")]]


CONTROLS = [
    *(
        "<|tool_call|>",
        "[TOOL_CALLS]",
        "</arg_value>",
        "<|end|>",
        "<|start|>",
        "<|channel|>",
        "<|message|>",
        "<|constrain|>",
    ),
    *("<|tool_call_begin|>", "<|tool_call_end|>", deepseek("<|tool_sep|>"), "<eos>"),
]


def allows(name, text, stage="free", loose=False, **options):
    ids = {control: 256 + index for index, control in enumerate(CONTROLS)}

    class Vocabulary(SimpleNamespace):
        def __call__(self, text):
            return list(text)

    tokens = [bytes([byte]) for byte in range(256)] + [control.encode() for control in CONTROLS]
    outline = Vocabulary(
        tokens=tokens,
        special_token_ids=[*ids.values()],
        eos_token_id=ids["<eos>"],
        bos_token_id=None,
    )
    conversation = Conversation(
        [Message("user")], **{"tools": TOOLS, "tool_choice": "required"} | options
    )
    grammar = grammar_for(conversation, getattr(formats, name), ids, stage, loose)
    matcher = LLMatcher(LLTokenizer(TokenizerWrapper(outline)), grammar, log_level=0)
    assert not matcher.get_error()
    parts = any_of(CONTROLS).split(text + "<eos>")
    for token in (
        t for i, part in enumerate(parts) for t in ([ids[part]] if i % 2 else part.encode())
    ):
        if not (
            matcher.compute_bitmask()[token // 8] >> token % 8 & 1 and matcher.consume_token(token)
        ):
            return False
    return True


@every_format
def test_the_grammar_allows_a_right_call_after_reasoning_and_nothing_else(name):
    form, right = getattr(formats, name), WRITTEN[name]
    twice = form.write([("wait", {}), ("wait", {})])

    assert allows(name, right) and allows(name, THOUGHTS[name] + right)
    assert allows(name, twice) == (name != "HARMONY")
    assert not allows(name, twice, parallel_calls=False)
    assert not allows(name, right, forced_tool="wait")
    for wrong in (
        "hello",
        THOUGHTS[name],
        right.replace("3", '"x"'),
        form.write([("say", {"text": "a"})]),
    ):
        assert not allows(name, wrong)
    assert allows(name, right.replace("3", '"x"'), loose=True)


@pytest.mark.parametrize(
    ("name", "stage", "before"),
    [
        ("QWEN", "thinking", "a {\n</think>\n"),
        ("QWEN", "answering", ""),
        ("HARMONY", "free", THOUGHTS["HARMONY"] + "<|channel|>final<|message|>"),
    ],
)
def test_a_schema_is_enforced_after_the_reasoning(name, stage, before):
    options = {"tool_choice": "none", "schema": {"enum": [[1], 2]}}

    assert allows(name, f"{before}[1]", stage, **options)
    assert not allows(name, f"{before}3", stage, **options)


def test_tagged_arguments_follow_references():
    shape = {"properties": {"unit": {"$ref": "#/$defs/u"}}, "required": ["unit"]}
    tools = [Tool("f", "", {"$ref": "#/$defs/s", "$defs": {"s": shape, "u": {"enum": ["c", "k"]}}})]

    for arguments, allowed in ({"unit": "k"}, True), ({"unit": "x"}, False), ({}, False):
        assert (
            allows("QWEN_CODER", formats.QWEN_CODER.write([("f", arguments)]), tools=tools)
            == allowed
        )
