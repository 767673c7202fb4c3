"""Chat templates: against transformers, on awkward conversations, and within their limits."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from attention_service.text.tokenizer import Tokenizer
from gateway import tool_formats
from gateway.conversation import Call, Conversation, Message, Tool
from gateway.prompting.template import ChatTemplate
from moesplit import InvalidRequest
from moesplit.weights.checkpoint import Checkpoint
from tests.support.gateway.formats import read, source_of
from tests.support.gateway.look_alikes import LOOK_ALIKES
from tests.support.gateway.scripted import info_for, text_of
from tests.support.gateway.templates import FORMATS, prompt_of
from tests.support.models.tiny import CONTROLS, TEMPLATE

TOOL = Tool("lookup", "Finds it.", {"type": "object", "properties": {"term": {"type": "string"}}})
STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd"
    " or m.role in 'system tool' %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
)


@pytest.mark.parametrize("thinking", [False, True])
def test_a_prompt_is_exactly_what_transformers_renders(source, thinking):
    turns = [("system", "rules"), ("user", "a <b> é"), ("assistant", "c"), ("user", " d\n")]
    has_tools = ChatTemplate(info_for(source))._capabilities.keeps_tools
    variables = {"enable_thinking": thinking, "thinking": thinking}
    variables["thinking_mode"] = "enabled" if thinking else "disabled"

    actual = prompt_of(
        source, [Message(*turn) for turn in turns], tools=[TOOL] * has_tools, variables=variables
    )

    [expected], _ = render_jinja_template(
        [[{"role": role, "content": text} for role, text in turns]],
        tools=[TOOL.to_json()] if has_tools else None,
        chat_template=source,
        add_generation_prompt=True,
        eos_token="",
        **variables,
    )
    assert actual == expected


def check_nothing_is_dropped(source):
    calls = Call("lookup", '{"term": "alpha"}', "one"), Call("lookup", '{"term": "beta', "two")
    messages = [
        Message("system", "first rule"),
        Message("system", "second rule"),
        Message("user", "riddle"),
        Message("assistant", calls=calls, reasoning="hm"),
        Message("tool", "gamma", call_id="one"),
        Message("tool", "delta", call_id="two"),
        Message("system", "late rule"),
        Message("user", "further"),
        Message("tool", "orphan", call_id="none"),
        Message("assistant", calls=(Call("lookup", '{"term": "epsilon"}', "three"),)),
        Message("tool", "zeta", call_id="three"),
        Message("assistant", "remark", calls=(Call("lookup", "{}", "interrupted"),)),
        Message("user", "never mind"),
    ]

    prompt = prompt_of(source, messages, tools=[TOOL])

    words = [m.content for m in messages if m.content] + ["Finds it.", "alpha", "beta", "epsilon"]
    assert {word: prompt.count(word) for word in words} == dict.fromkeys(words, 1)
    assert prompt.index("delta") < prompt.index("late rule") < prompt.index("further")
    assert "None" not in prompt


def test_results_without_ids_answer_the_calls_in_order(shared):
    calls = tuple(Call(name, "{}", "") for name in ("first", "second"))
    results = [Message("tool", text) for text in ("one", "two")]
    messages = [Message("user", "a"), Message("assistant", calls=calls), *results]

    prompt = prompt_of(source_of("mistralai-Mistral-Nemo-Instruct-2407", shared), messages)

    first, second, *answered = re.findall(r'id": "(\w{9})"', prompt)
    assert first != second and answered == [first, second]


def test_a_schema_that_the_template_cannot_write_still_reaches_the_prompt(source):
    tool = Tool(
        "f", "", {"properties": {"depth": {"type": "integer", "enum": [1, 2], "default": 1}}}
    )

    assert "depth" in prompt_of(source, [Message("user", "a")], tools=[tool])


def test_tools_calls_and_every_text_reach_the_prompt(source):
    check_nothing_is_dropped(source)


@pytest.mark.parametrize("plain", [TEMPLATE, STRICT])
def test_they_also_do_where_a_template_knows_nothing_of_them(plain):
    check_nothing_is_dropped(plain)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_a_template_writes_is_read_back(name, shared):
    nested = {"a": [1.5, None, {"b:c": 'é "d",\n}'}], "e": {}}
    arguments = {"term": "7", "u": nested, "v": [True, "x"], "w": False, "x": None, "y": -2}
    if name == "MiniMax-M3":  # whose elements have no types of their own
        arguments = {"term": "7", "u": {"a": [1.5, {"b": 'é "d",\n}'}]}, "v": [True, "x"]}
    source, call = (
        source_of(name, shared),
        Call("lookup", json.dumps(arguments, ensure_ascii=False)),
    )
    messages = [
        Message("user", "question"),
        Message("assistant", calls=(call,)),
        Message("tool", "@@"),
    ]
    form = tool_formats.recognise(source)

    written = prompt_of(source, messages, tools=[TOOL]).partition("question")[2].partition("@@")[0]

    assert form == getattr(tool_formats, FORMATS[name])
    parts = read(FORMATS[name], [written.partition("<|call|>")[0]], tools=[TOOL])
    assert [part for part in parts if isinstance(part, Call)] == [call]


@pytest.mark.parametrize(
    ("name", "variables", "shown", "stage"),
    [
        ("Kimi-K3", {"reasoning_effort": "low"}, "at effort low", "thinking"),
        ("Kimi-K3", {"reasoning_effort": "xhigh"}, "at effort (high|max)", "thinking"),
        ("Kimi-K3", {"thinking": False}, "response", "answering"),
        ("MiniMax-M3", {"enable_thinking": True}, "<mm:think>", "thinking"),
        ("MiniMax-M3", {"enable_thinking": False}, "</mm:think>", "answering"),
        ("MiniMax-M3", {}, "assistant]$", "free"),
    ],
)
def test_the_usual_switches_of_reasoning_reach_a_template_that_has_its_own(
    name, variables, shown, stage
):
    conversation = Conversation([Message("user", "a")], variables=variables)

    prompt = ChatTemplate(info_for(LOOK_ALIKES[name])).render(conversation)

    assert re.search(shown, text_of(prompt.pieces)) and prompt.stage == stage


fragments = st.lists(
    st.sampled_from([*CONTROLS, "<|role", "|>", "<", "|role|", " ", "é", "<think>"])
).map("".join)


@given(texts=st.lists(fragments, min_size=6, max_size=6))
def test_nothing_that_a_user_sends_can_open_a_turn(texts, tiny):
    tokenizer = Tokenizer(Checkpoint(tiny.gguf))
    escaped = json.dumps({texts[2]: texts[3]}).replace("<", "\\u003c")
    messages = [
        Message("user", texts[0]),
        Message("user", texts[1]),
        Message("assistant", calls=(Call("f", escaped),)),
    ]
    conversation = Conversation(
        [*messages, Message("tool", texts[4])], [Tool("f", texts[5])], variables={"tag": texts[5]}
    )
    joining = "<|role|>{% for m in messages %}{{ m.content | trim }}{% endfor %}<{{ tag }}><|body|>"

    ids = tokenizer.encode(ChatTemplate(info_for(joining)).render(conversation).pieces)

    assert [token for token in ids if token < 3] == [1, 2]
    assert all(text.strip() in tokenizer.decode(ids) for text in texts)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ("", "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "line 1"),
        ("{{ 'a' * 10**10 }}", "1 GiB"),
        ("{{ 'a' * messages | length * 10**8 }}", "too long"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "too much time",
        ),
    ],
)
def test_a_template_that_fails_is_the_requests_error(broken, message):
    with pytest.raises(InvalidRequest, match=message):
        prompt_of(broken, [Message("user", "hi")])

    assert prompt_of("{% generation %}ok{% endgeneration %}", [Message("user")]) == "ok"
