"""Granite itself: downloaded, converted, served, and compared with transformers."""

import json
from functools import partial

import anthropic
import openai
import pytest
from transformers import AutoTokenizer

from benchmarks.accuracy import GRANITE, PROSE, mean_kl, our_logits, reference_logits
from moesplit import InferenceClient
from moesplit.hub.resolve import resolve_model
from moesplit.v1.inference_pb2 import Piece
from tests.support.generating import complete
from tests.support.services import Services

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(3600)]  # the first run downloads


@pytest.fixture(scope="module")
def granite():
    path = resolve_model(GRANITE)
    with Services() as services:
        serve, address = services.serve(path, "--device", "cpu")
        with InferenceClient(address) as client:
            yield serve.address, client


@pytest.mark.full
def test_logits_are_close_to_those_of_fp32_transformers():
    ids, reference = reference_logits(GRANITE, PROSE[:1200])

    logits = our_logits(resolve_model(GRANITE), ids)

    assert mean_kl(reference, logits) < 0.006  # Q8_0 itself costs about half of that
    assert (logits.argmax(1) == reference.argmax(1)).mean() > 0.9


def test_the_tokenizer_matches_transformers(granite):
    text = f"{PROSE}<|start_of_role|>  x =  1234;\r\n\tnaïve 日本語 🙂"

    assert granite[1].tokenize([Piece(markup=text)]) == AutoTokenizer.from_pretrained(
        GRANITE
    ).encode(text)


def test_it_chats(granite):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]

    with openai.OpenAI(base_url=f"{granite[0]}/v1", api_key="none") as api:
        [choice] = api.chat.completions.create(model="", messages=messages, temperature=0).choices

    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


@pytest.mark.full
def test_a_request_gets_the_same_bits_beside_others(granite):
    client = granite[1]
    alone = complete(client, PROSE[:2500], max_tokens=12)

    other = client.generate("Once upon a time", ignore_eos=True)
    next(other)
    crowded = complete(client, PROSE[:2500], max_tokens=12)
    other.close()

    assert crowded.tokens == alone.tokens


def test_a_tool_round_trip_in_two_dialects(granite):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Gives the current weather in a city."}
    question = {"role": "user", "content": "What is the weather in Oslo?"}
    report = '{"celsius": 17, "sky": "cloudy"}'

    with openai.OpenAI(base_url=f"{granite[0]}/v1", api_key="none") as api:
        tools = [{"type": "function", "function": tool | {"parameters": city}}]
        ask = partial(
            api.chat.completions.create, model="", tools=tools, temperature=0, max_tokens=80
        )
        [choice] = ask(messages=[question]).choices
        [call] = choice.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": report}
        said = ask(messages=[question, choice.message, result]).choices[0].message.content
    with anthropic.Anthropic(base_url=granite[0], api_key="none") as api:
        ask = partial(
            api.messages.create,
            model="",
            tools=[tool | {"input_schema": city}],
            max_tokens=80,
            extra_body={"temperature": 0},
        )
        [use] = ask(
            messages=[question], tool_choice={"type": "any", "disable_parallel_tool_use": True}
        ).content
        result = {"type": "tool_result", "tool_use_id": use.id, "content": report}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        [block] = ask(messages=[question, *turns]).content

    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == use.input == {"city": "Oslo"}
    assert "17" in said
    assert block.text == said
