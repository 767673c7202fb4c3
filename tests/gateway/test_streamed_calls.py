"""Calls, stops and endings as they stream, in each dialect."""

import json
import threading

import httpx
import pytest

from gateway.tool_formats import QWEN_CODER
from moesplit.v1 import inference_pb2 as pb
from tests.support.gateway.mutations import SEAT

ASK = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": SEAT}
ARGUMENTS = {"city": 'Bergen, "é"\n' * 9 + "END", "seat": "aisle"}
WRITTEN = "</think>" + QWEN_CODER.write([("book_seat", ARGUMENTS)])
CHAT = {
    "model": "",
    "messages": ASK,
    "tools": [{"type": "function", "function": {"name": "book_seat", "parameters": SCHEMA}}],
}
RESPONSES = {
    "model": "",
    "input": "hi",
    "tools": [{"type": "function", "name": "book_seat", "parameters": SCHEMA}],
}
MESSAGES = {
    "model": "",
    "messages": ASK,
    "max_tokens": 999,
    "tools": [{"name": "book_seat", "input_schema": SCHEMA}],
}


def chat(model):
    """Each gives the call's name, and then the pieces of its arguments."""
    for chunk in model.openai.chat.completions.create(**CHAT, stream=True):
        for call in chunk.choices[0].delta.tool_calls or []:
            assert (call.index, bool(call.id)) == (0, bool(call.function.name))
            yield from filter(None, [call.function.name, call.function.arguments])


def responses(model):
    for event in model.openai.responses.create(**RESPONSES, stream=True):
        if event.type == "response.output_item.added" and event.item.type == "function_call":
            yield event.item.name
        elif event.type == "response.function_call_arguments.delta":
            yield event.delta


def messages(model):
    for event in model.anthropic.messages.create(**MESSAGES, stream=True):
        if event.type == "content_block_start" and event.content_block.type == "tool_use":
            yield event.content_block.name
        elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
            yield event.delta.partial_json


every_dialect = pytest.mark.parametrize("dialect", [chat, responses, messages])


@every_dialect
def test_arguments_arrive_while_the_model_still_writes_them(dialect, agent_model):
    head, end, tail = WRITTEN.partition("END")
    gate = threading.Event()
    agent_model.say(head, gate, end, tail)

    pieces = dialect(agent_model)
    name = next(pieces)
    sent = ""
    while sent.count("Bergen") < 9:
        sent += next(pieces)
    assert not gate.is_set() and "END" not in sent
    gate.set()
    sent += "".join(pieces)

    [whole] = agent_model.openai.chat.completions.create(**CHAT).choices[0].message.tool_calls
    assert (name, sent, json.loads(sent)) == ("book_seat", whole.function.arguments, ARGUMENTS)


@every_dialect
def test_a_call_that_is_cut_never_becomes_valid(dialect, agent_model):
    agent_model.say(WRITTEN.partition("<parameter=seat")[0], finish=pb.FINISH_REASON_LENGTH)

    _, *pieces = dialect(agent_model)

    with pytest.raises(ValueError, match="Unterminated"):
        json.loads("".join(pieces))


def test_a_cut_call_is_text_when_whole_and_incomplete_when_streamed(agent_model):
    agent_model.say(WRITTEN[:70], finish=pb.FINISH_REASON_LENGTH)

    whole = agent_model.openai.responses.create(**RESPONSES)
    *_, last = agent_model.openai.responses.create(**RESPONSES, stream=True)

    assert [item.type for item in whole.output] == ["message"]
    assert last.response.output[0].status == "incomplete"
    assert whole.output_text == last.response.output_text == WRITTEN[8:70]


@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tool_gets_plain_text_in_both_dialects(key, agent_model):
    text = ARGUMENTS["city"]
    agent_model.say("</think>" + QWEN_CODER.write([("patch", {key: text})]))
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: X"}}
    tool = {"type": "custom", "custom": {"name": "patch", "format": grammar}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool]}}
    request = {"model": "", "messages": ASK, "tools": [tool]}
    create = agent_model.openai.chat.completions.create

    message = create(**request, tool_choice=allowed).choices[0].message
    chunks = list(create(**request, tool_choice=tool, stream=True))
    events = list(
        agent_model.openai.responses.create(
            model="", input="hi", tools=[{"type": "custom", "name": "patch"}], stream=True
        )
    )
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Patched"}
    create(**request | {"messages": [*ASK, message.to_dict(), result]})

    calls = [call.to_dict() for c in chunks for call in c.choices[0].delta.tool_calls or []]
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(call["custom"]["input"] for call in calls) == "".join(deltas) == text
    assert (message.tool_calls[0].custom.input, len(deltas) > 9) == (text, key == "input")
    assert all(words in agent_model.prompt for words in (text, "Patched", "start: X"))


def test_stops_count_only_in_the_answer(agent_model):
    agent_model.say("a STOP b</think>", "c ST", "x STOP d", 0.01, " e")
    stops = ["STOP", "<|role|>"]

    [choice] = agent_model.openai.chat.completions.create(
        model="", messages=ASK, stop=stops
    ).choices
    message = agent_model.anthropic.messages.create(**MESSAGES, stop_sequences=stops)

    assert (choice.message.reasoning_content, choice.message.content) == ("a STOP b", "c STx ")
    assert (choice.finish_reason, message.stop_sequence) == ("stop", "STOP")
    assert (message.usage.output_tokens, message.usage.cache_read_input_tokens) == (10, 4)
    assert agent_model.requests[-1].stop == ["<|role|>"]
    assert agent_model.cancelled.wait(30)


def test_thinking_gets_a_signature_before_it_ends(agent_model):
    agent_model.say("hm</think>ok")

    events = list(agent_model.anthropic.messages.create(**MESSAGES, stream=True))
    whole = agent_model.anthropic.messages.create(**MESSAGES)

    stop = [event.type for event in events].index("content_block_stop")
    assert events[stop - 1].delta.signature == whole.content[0].signature != ""


@pytest.mark.full
def test_a_keep_alive_has_the_output_so_far(agent_model):
    gate = threading.Event()
    agent_model.say("</think>Gate 4", gate, ".")

    for event in agent_model.openai.responses.create(**RESPONSES, stream=True):
        if event.type == "response.in_progress" and event.sequence_number > 1:
            gate.set()
            so_far = event.response.output_text

    assert so_far == "Gate 4"


def test_repairs_are_counted(agent_model):
    def counts():
        text = httpx.get(f"{agent_model.url}/metrics", trust_env=False).text
        lines = [line.split() for line in text.splitlines() if line.startswith("moesplit_tool")]
        return {name.split('"')[1]: float(n) for name, n in lines if "_total" in name}

    before = counts()
    for output in WRITTEN, WRITTEN.replace("<tool_call>", ""), WRITTEN[8:], WRITTEN[:70]:
        agent_model.say(output)
        agent_model.openai.chat.completions.create(**CHAT)

    grown = {name: n - before.get(name, 0) for name, n in counts().items() if n != before.get(name)}
    assert grown == {"exact": 1, "repaired": 2, "text": 1, "marker": 1, "in_reasoning": 1}


def test_no_helper_completes_a_broken_call_into_one_that_could_run(agent_model):
    agent_model.say(WRITTEN.replace("</function>", "OK\n</function>"))

    with pytest.raises(ValueError), agent_model.anthropic.messages.stream(**MESSAGES) as stream:
        stream.get_final_message()
