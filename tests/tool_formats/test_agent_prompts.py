"""All that an agent says reaches the model, in its place, with every template."""

import re
from itertools import pairwise

import pytest

from gateway.conversation import Call, Message, Tool, thinking_variables
from gateway.prompting.tool_turns import NO_RESULT
from tests.support.gateway.formats import source_of
from tests.support.gateway.templates import prompt_of

TOOLS = [Tool("north"), Tool("south")]
ASK = Message("user", "Ask")
# Like Gemma 4's interleaved template, it wants a call's results in the call's own message.
EMBEDDING = """{% for m in messages %}[{{ m.role }}]
{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ c.function.arguments }}
{% endfor %}
{% for r in m.tool_responses %}({{ r.name }}={{ r.response }}){% endfor %}{{ m.content }}
{% endfor %}"""
# Like Qwen3.8's.
PICKY = """{% set effort = reasoning_effort | default('unset') %}
{% if effort not in ['unset', 'low', 'medium', 'xhigh'] %}{{ raise_exception('no') }}{% endif %}
{{ effort }}"""


def calling(*ids, text=""):
    calls = [Call(TOOLS[i % 2].name, f'{{"at": "Call{each}"}}', each) for i, each in enumerate(ids)]
    return Message("assistant", text, f"Thought{ids[0]}", tuple(calls))


def result(call_id):
    return Message("tool", f"Result{call_id}", call_id=call_id)


def test_a_conversation_needs_no_user_message(source):
    prompt = prompt_of(source, [Message("system", "Rule"), calling("A"), result("A")], tools=TOOLS)
    orphaned = prompt_of(source, [Message("system", "Rule"), result("A")], tools=TOOLS)

    assert all("Rule" in each and "ResultA" in each for each in (prompt, orphaned))


@pytest.mark.parametrize(
    "reminder",
    [Message("system", "Note"), Message("user", "<system-reminder>\nNote\n</system-reminder>")],
    ids=["system", "user"],
)
def test_reminders_cost_a_tool_loop_neither_its_prefix_nor_its_thoughts(source, reminder):
    def prompts(*extra):
        steps = [[calling(each, text="So"), result(each), *extra] for each in "ABC"]
        turns = [[ASK, *(m for step in steps[:count] for m in step)] for count in (1, 2, 3)]
        return [prompt_of(source, each, tools=TOOLS, variables=thinking) for each in turns]

    def shared_length(then, now):
        return next(
            (i for i, (a, b) in enumerate(zip(then, now, strict=False)) if a != b), len(then)
        )

    thinking = thinking_variables(True)
    plain = prompts()
    reminded = prompts(reminder)

    assert reminded[-1].count("Note") == 3
    assert reminded[-1].count("Thought") == plain[-1].count("Thought")
    for then, now in pairwise(reminded):
        assert shared_length(then, now) >= then.rindex("Note") + len("Note")


def test_a_user_who_speaks_after_a_result_keeps_a_turn(shared):
    messages = [
        ASK,
        calling("A"),
        result("A"),
        Message("user", "<system-reminder></system-reminder>No"),
    ]

    assert "user\n<system-reminder>" in prompt_of(source_of("Qwen3.5-4B", shared), messages)


@pytest.mark.parametrize(
    "messages",
    [
        [calling("A", "B", "C"), result("C"), result("A"), result("B")],
        [calling("A", "B", "C"), result("B"), Message("system", "Note"), result("C"), result("A")],
        [calling("A"), calling("B", "C"), Message("user", "Go"), *map(result, "CBA")],
        [calling("A", "B", "C"), Message("assistant", "So"), *map(result, "BAC")],
    ],
)
def test_results_are_shown_in_the_order_of_their_calls(source, messages):
    prompt = prompt_of(source, [ASK, *messages], tools=TOOLS)

    assert re.findall("Call([ABC])", prompt) == re.findall("Result([ABC])", prompt) == [*"ABC"]


def test_a_missing_result_keeps_its_place_and_a_late_one_names_its_call(source):
    messages = [ASK, calling("A", "B"), result("B"), Message("assistant", "Waiting"), result("A")]

    prompt = prompt_of(source, messages, tools=TOOLS)

    assert re.search(
        rf"{re.escape(NO_RESULT)}.*ResultB.*Waiting.*north.*CallA.*ResultA", prompt, re.S
    )


def test_a_template_may_want_results_within_the_calling_message():
    prompt = prompt_of(EMBEDDING, [ASK, calling("A", "B", text="So"), result("B"), result("A")])

    assert re.search(r"So<\|tool_call>.*\(north=ResultA\)\(south=ResultB\)", prompt, re.S)


def test_calls_that_share_an_id_get_their_own_results(shared):
    calls = Message("assistant", calls=(Call("north", "{}"), Call("south", "{}")))
    messages = [ASK, calls, Message("tool", "One"), Message("tool", "Two")]

    prompt = prompt_of(source_of("google-gemma-4-31B-it", shared), messages)

    assert re.findall(r'response:(\w+)\{value:<\|"\|>(\w+)', prompt) == [
        ("north", "One"),
        ("south", "Two"),
    ]


LEAF = {"type": "string", "enum": ["Choice"], "description": "About"}
NESTED = {"type": "object", "properties": {"inner": LEAF}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "items": LEAF}, "Choice About"),
        ({"type": "array", "items": {"type": "array", "items": NESTED}}, "inner Choice About"),
        (NESTED, "inner Choice About"),
        ({"type": "object", "properties": {"type": LEAF}}, "Choice About"),
        ({"type": "object", "additionalProperties": LEAF}, "Choice About"),
        ({"type": "integer", "enum": [41, 42]}, "integer 41 42"),
        ({"type": ["string", "null"], "enum": ["Choice", None]}, "null Choice"),
        ({"const": "Choice"}, "Choice"),
        ({"type": "object", "if": {}, "then": NESTED}, "inner Choice About"),
        *[
            ({key: [NESTED, {"type": "boolean"}]}, "inner Choice About boolean")
            for key in ("anyOf", "oneOf")
        ],
        ({"type": "array", "prefixItems": [LEAF]}, "Choice About"),
        ({"$ref": "#/$defs/shared"}, "Defined"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_of_a_schema_is_lost(source, schema, words):
    parameters = {"type": "object", "properties": {"outer": schema}, "description": "Whole"}
    parameters["$defs"] = {"shared": {"description": "Defined"}}

    prompt = prompt_of(source, [ASK], tools=[Tool("f", "", parameters)]).lower()

    assert [word for word in f"outer whole {words}".lower().split() if word not in prompt] == []


def test_a_schema_that_a_template_shows_is_not_repeated(source):
    tool = Tool("f", "", {"type": "object", "properties": {"outer": LEAF}, "required": ["outer"]})

    prompt = prompt_of(source, [ASK], tools=[tool])

    assert (prompt.count("Choice"), prompt.count("About")) == (1, 1)


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        ("high", "xhigh"),
        ("max", "xhigh"),
        ("medium", "medium"),
        ("minimal", "low"),
        ("auto", "unset"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(wanted, given):
    assert prompt_of(PICKY, [ASK], variables={"reasoning_effort": wanted}).strip() == given
