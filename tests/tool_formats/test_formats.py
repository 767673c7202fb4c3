"""Each family's tool calls and reasoning: read from a stream, and enforced by a grammar."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import tool_formats
from gateway.conversation import Call, Text, Thought, Tool
from gateway.dialects.common import MAX_TOOLS
from moesplit.errors import UnenforceableConstraint
from tests.support.gateway.formats import (
    ARGS,
    CALL,
    DSML,
    OBJECT,
    THOUGHTS,
    WRITTEN,
    allows,
    read,
    reader_of,
)

every_format = pytest.mark.parametrize("name", WRITTEN)


@every_format
def test_a_call_after_reasoning_is_read_and_written_as_the_model_has_it(name):
    thought, call = read(name, THOUGHTS[name] + WRITTEN[name])

    assert (thought, call.name, json.loads(call.arguments)) == (
        Thought("hm"),
        "say",
        json.loads(ARGS),
    )
    assert getattr(tool_formats, name).write([("say", json.loads(ARGS))]) == WRITTEN[name]


@every_format
def test_an_argument_may_spell_the_formats_own_markers(name):
    form = getattr(tool_formats, name)
    arguments = {"text": f' a"\\\n{form.close} {"".join(form.opens)} </think>\n', "count": 1}
    calls = [("say", arguments), ("wait", {})][: 1 if form.separator is None else 2]

    assert [(c.name, json.loads(c.arguments)) for c in read(name, [form.write(calls)])] == calls


@pytest.mark.parametrize("name", ["QWEN", "QWEN_CODER", "GEMMA"])
def test_a_value_may_be_full_of_closing_markers(name):
    form = getattr(tool_formats, name)
    arguments = {"text": f"a{form.close}" * 50, "count": 1}
    output = form.write([("say", arguments)] * 2)

    assert [json.loads(call.arguments) for call in read(name, [output])] == [arguments] * 2


@every_format
def test_a_call_to_a_tool_that_is_not_allowed_stays_text(name):
    assert [type(part) for part in read(name, WRITTEN[name], allowed={"wait"})] == [Text]
    assert [type(part) for part in read(name, WRITTEN[name], allowed={"say"})] == [Call]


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
        "<channel|>",
        '<|"|>',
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
    reader = reader_of("QWEN", "answering")

    assert [reader.feed(piece) for piece in ("a <to", "p")] == [[Text("a")], [Text(" <top")]]


@every_format
def test_the_grammar_allows_a_right_call_after_reasoning_and_nothing_else(name):
    form, right = getattr(tool_formats, name), WRITTEN[name]
    _, after_text, _ = form.frame
    twice = after_text + form.write([("wait", {}), ("wait", {})])
    mistyped = after_text + form.write([("say", {"text": "a", "count": "x"})])

    assert allows(name, after_text + right) and allows(name, THOUGHTS[name] + right)
    assert allows(name, twice) == (name != "HARMONY")
    assert not allows(name, twice, parallel_calls=False)
    assert not allows(name, after_text + right, forced_tool="wait")
    for wrong in (
        "hello",
        THOUGHTS[name],
        after_text + right.replace("3", '"x"'),
        mistyped,
        after_text + form.write([("say", {"text": "a"})]),
    ):
        assert not allows(name, wrong)
    assert allows(name, mistyped, loose=True)


@pytest.mark.parametrize(
    ("name", "stage", "before"),
    [
        ("QWEN", "thinking", "a {\n</think>\n"),
        ("QWEN", "answering", ""),
        ("GEMMA", "free", THOUGHTS["GEMMA"]),
        ("GEMMA", "thinking", "a<channel|>"),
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
            allows("QWEN_CODER", tool_formats.QWEN_CODER.write([("f", arguments)]), tools=tools)
            == allowed
        )


def tagged(parameters, arguments, name="QWEN_CODER", strict=False):
    """Whether the grammar allows the call, which must read back as it was written if so."""
    tools = [Tool("f", "", parameters, strict)]
    written = getattr(tool_formats, name).write([("f", arguments)])
    if is_allowed := allows(name, written, tools=tools):
        assert json.loads(read(name, written, tools=tools)[0].arguments) == arguments
    return is_allowed


@pytest.mark.parametrize("path", ["a/anyOf/0", "b~1c", "d", "e%20f"])
def test_a_tagged_string_stays_one_behind_any_local_reference(path):
    text = {"type": "string"}
    others = {"a": {"anyOf": [text]}, "b/c": text, "d": {"$ref": "#/properties/b~1c"}, "e f": text}

    assert tagged({"properties": {"x": {"$ref": f"#/properties/{path}"}, **others}}, {"x": "123"})


def test_a_tagged_object_may_refer_to_another_argument():
    place = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
    parameters = {"properties": {"from": place, "to": {"$ref": "#/properties/from"}}}

    assert tagged(parameters, {"to": {"x": 1}}, strict=True)
    assert not tagged(parameters, {"to": {"y": 1}}, strict=True)


@pytest.mark.parametrize("name", ["QWEN_CODER", "GLM", "DEEPSEEK_V3_2"])
def test_tagged_arguments_need_not_be_listed_at_the_top(name):
    either = {"anyOf": [{"properties": {key: {"type": "string"}}} for key in "ab"]}
    counts = {"additionalProperties": {"type": "integer"}}

    assert tagged(either, {"b": "1"}, name) and not tagged(either, {"c": "1"}, name)
    assert tagged(counts, {"a b": 1, "c": 2}, name) and not tagged(counts, {"a": "x"}, name)
    with pytest.raises(UnenforceableConstraint, match="anyOf"):
        tagged(either, {}, name, strict=True)


def test_dsml_says_itself_which_values_are_strings():
    tools = [Tool("f", "", {"properties": {"a": {"type": ["string", "integer"]}, "b": {}}})]

    for arguments in {"a": "1", "b": "[]"}, {"a": 1, "b": []}, {"a": f"</ <{DSML[1:]}"}:
        written = tool_formats.DEEPSEEK_V3_2.write([("f", arguments)])
        [call] = read("DEEPSEEK_V3_2", written, tools=tools)
        assert json.loads(call.arguments) == arguments
        assert allows("DEEPSEEK_V3_2", f"\n\n{written}", "answering", tools=tools)
    assert not allows(
        "DEEPSEEK_V3_2", tool_formats.DEEPSEEK_V3_2.write([("f", {"a": []})]), tools=tools
    )


@pytest.mark.parametrize("name", ["QWEN", "QWEN_CODER", "GEMMA", "HARMONY"])
def test_the_most_tools_that_a_request_can_have_are_held_to_their_schemas(name):
    def tool(index):
        kinds = ["string", "integer", "boolean", "array"] * 2
        about = {"description": "What it is for. " * 4}
        properties = {f"p{index}_{i}": {"type": kind} | about for i, kind in enumerate(kinds)}
        return Tool(f"f{index}", "", {"properties": properties, "required": [f"p{index}_1"]}, True)

    def written(arguments):
        return getattr(tool_formats, name).write([("f700", arguments)])

    tools = list(map(tool, range(MAX_TOOLS)))

    assert allows(name, written({"p700_0": "a", "p700_1": 1, "p700_3": [2]}), tools=tools)
    assert not allows(name, written({"p700_1": "a"}), tools=tools)
