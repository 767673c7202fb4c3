"""Gemma 4, whose arguments are not JSON and whose template has ways of its own."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.conversation import Call, Conversation, Message, Text, Thought, Tool
from gateway.prompting.template import ChatTemplate
from gateway.tool_formats import GEMMA
from moesplit.errors import UnenforceableConstraint
from moesplit.text.special_tokens import any_of
from tests.support.gateway.formats import GEMMA_CONTROLS, TOOLS, allows, read, source_of
from tests.support.gateway.scripted import info_for

WAIT = "<|tool_call>call:wait{}<tool_call|>"


@pytest.fixture(scope="module")
def template(shared):
    return ChatTemplate(info_for(source_of("google-gemma-4-31B-it", shared), GEMMA_CONTROLS))


def text_of(prompt):
    return "".join(piece.text or piece.markup for piece in prompt.pieces)


def calling(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("'", '<|"|>')


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.lists(st.sampled_from([*'a1 \n\\"{}[],:é', "<tool_call|>"])).map("".join),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("aB1:-é", min_size=1), inner),
    max_leaves=8,
)


@given(value=values)
def test_any_arguments_that_the_template_writes_are_read_back(value, template):
    call = Call("say", json.dumps({"key": value}))
    messages = [Message("user"), Message("assistant", calls=(call,)), Message("tool")]

    prompt = text_of(template.render(Conversation(messages)))

    [back] = read("GEMMA", [prompt.partition("model\n")[2].partition("<|tool_response>")[0]])
    assert json.loads(back.arguments) == {"key": value}


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{ 'a' : 'b' , c: [ null ] }", {"a": "b", "c": [None]}),
        ('{"a": "b\\n", c:"d"}', {"a": "b\n", "c": "d"}),
        *[
            (wrong, None)
            for wrong in ("{a:b,c:1}", "{a:[1 2]}", "{a:1},b:2}", "{a:'b}", "{a:1e999}")
        ],
        ("{a:" + "[" * 5000 + "]" * 5000 + "}", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_loose_arguments_are_read_and_broken_ones_stay_text(written, arguments):
    output = calling(written)

    assert read("GEMMA", [output]) == [
        Call("f", json.dumps(arguments)) if arguments else Text(output)
    ]


@pytest.mark.parametrize(
    ("stage", "output", "parts"),
    [
        ("answering", "<|channel>thought\n<channel|>a", [Text("a")]),
        ("free", f"<|channel>thought\na{WAIT}", [Thought("a"), Call("wait", "{}")]),
        ("thinking", "a<channel|>b<think>", [Thought("a"), Text("b<think>")]),
    ],
)
def test_reasoning_may_start_again_or_end_in_a_call(stage, output, parts):
    assert read("GEMMA", output, stage) == parts


@pytest.mark.parametrize(("thinks", "stage"), [(True, "free"), (False, "answering")])
def test_thinking_is_switched(thinks, stage, template):
    prompt = template.render(Conversation([Message("user")], variables={"enable_thinking": thinks}))

    assert (prompt.stage, "<|think|>" in text_of(prompt)) == (stage, thinks)


def test_a_tool_loop_shows_each_turn_as_the_model_wrote_it(template):
    def step(text, count):
        calls = tuple(Call("wait", "{}", f"{text}{i}") for i in range(count))
        results = [Message("tool", call.id, call_id=call.id) for call in calls]
        return [Message("assistant", text, "hm", calls), *results]

    def result(text):
        return f'<|tool_response>response:wait{{value:<|"|>{text}<|"|>}}<tool_response|>'

    prompt = template.render(Conversation([Message("user"), *step("A", 2), *step("B", 1)], TOOLS))

    thought = "<|channel>thought\nhm\n<channel|>"
    assert text_of(prompt).partition("<|turn>model\n")[2] == (
        f"{thought}A{WAIT * 2}{result('A0')}{result('A1')}{thought}B{WAIT}{result('B0')}"
    )
    assert prompt.stage == "free"


@given(text=st.lists(st.sampled_from([*GEMMA_CONTROLS, "<|", '"|>', '|"|', "<", " "])).map("".join))
def test_nothing_that_a_user_sends_gives_a_marker(text, template):
    def markers(text):
        text = f"a{text}"
        shape = {"type": "string", "description": text, "enum": [text]}
        tool = Tool("f", text, {"type": "object", "properties": {text: shape}, "required": [text]})
        call = Call("f", json.dumps({text: [{text: text}]}))
        messages = [
            Message("user", text),
            Message("assistant", text, text, (call,)),
            Message("tool", text),
        ]
        pieces = template.render(Conversation([Message("system", text), *messages], [tool])).pieces
        return [found for p in pieces for found in any_of(GEMMA_CONTROLS).findall(p.markup)]

    assert markers(text) == markers("")


NODE = {"properties": {"next": {"$ref": "#/$defs/node"}}, "type": ["object", "null"]}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string"}, ["", '"}'], [1]),
        ({"enum": ["c", "", 1, {"a": "b"}]}, ["c", "", 1, {"a": "b"}], ["d", {}]),
        ({"type": "integer", "maximum": 9}, [9, -1], [10, 1.5, "1"]),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, [True, None], [0]),
        ({"type": "array", "items": {"type": "number"}}, [[], [1, 2.5, 3]], [["a"]]),
        ({"type": "array", "minItems": 2, "maxItems": 3}, [[1, "a"], [[]] * 3], [[1], [1] * 4]),
        ({"type": "array", "maxItems": 1}, [[], [1]], [[1, 1]]),
        (
            {"properties": {"c": {}, "B": {}, "a": {}}, "required": ["B"]},
            [{"B": 1}, {"a": 1, "B": 1}, {"a": 1, "B": 1, "c": {"d": [None]}}],
            [{}, {"a": 1, "c": 1}, {"B": 1, "d": 1}],
        ),
        ({"type": "object", "additionalProperties": {"const": 1}}, [{"é": 1, "b": 1}], [{"a": 2}]),
        ({"$ref": "#/$defs/node"}, [{"next": {"next": None}}, {}], [{"next": 1}]),
    ],
)
def test_a_forced_call_is_held_to_its_schema(schema, right, wrong):
    tool = Tool("f", "", {"properties": {"x": schema}, "$defs": {"node": NODE}}, strict=True)

    allowed = [
        v for v in right + wrong if allows("GEMMA", GEMMA.write([("f", {"x": v})]), tools=[tool])
    ]

    assert allowed == right


@pytest.mark.parametrize(
    "schema",
    [{"not": {}}, {"$ref": "other.json"}, {"allOf": [{}, {}]}, {"anyOf": [{}], "items": {}}],
)
def test_a_keyword_that_cannot_be_held_is_refused_only_if_the_tool_is_strict(schema):
    parameters = {"properties": {"x": schema}}

    assert allows("GEMMA", calling("{x:1}"), tools=[Tool("f", "", parameters)])
    with pytest.raises(UnenforceableConstraint, match=next(reversed(schema)).lstrip("$")):
        allows("GEMMA", "", tools=[Tool("f", "", parameters, strict=True)])
