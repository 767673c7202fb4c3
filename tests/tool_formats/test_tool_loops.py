"""The newer families' reasoning and calls, from control tokens to each dialect and back."""

import json

import anthropic
import openai
import pytest

from gateway import tool_formats
from moesplit.text.special_tokens import any_of
from tests.support.gateway.formats import ARGS, CONTROLS, SCHEMA, THOUGHTS, WRITTEN, k3, source_of
from tests.support.gateway.scripted import info_for, scripted
from tests.support.services import Services

FAMILIES = {
    "GEMMA": "google-gemma-4-31B-it",
    "QWEN_CODER": "Qwen3.5-4B",
    "GLM_4_7": "GLM-5.2",
    "DEEPSEEK_V3_2": "DSML",
    "DEEPSEEK_V4": "DeepSeek-V4",
    "MINIMAX_M3": "MiniMax-M3",
    "KIMI_K3": "Kimi-K3",
}
ASK = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, shared):
    name = request.param
    thought = THOUGHTS[name] if name == "GEMMA" else f"hm{getattr(tool_formats, name).end_think}"
    text = k3("[response|On it./response|") if name == "KIMI_K3" else "On it."
    output = thought + text + WRITTEN[name]
    parts = any_of(CONTROLS).split(output)
    script = [
        token for i, part in enumerate(parts) for token in ([part.encode()] if i % 2 else part)
    ]
    info = info_for(source_of(FAMILIES[name], shared), CONTROLS)
    with Services() as services, scripted(services, [*script, ""], info=info) as service:
        service.url, service.written = services.gateway(service.address).address, WRITTEN[name]
        yield service


def chat(url, history, stream):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    tools = [{"type": "function", "function": {"name": "say", "parameters": SCHEMA}}]
    request = {
        "model": "",
        "messages": history,
        "reasoning_effort": "high",
        "extra_body": {"tools": tools},
    }
    if stream:
        with create.stream(**request) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = create.create(**request).choices[0].message
    [call] = message.tool_calls
    said = message.reasoning_content, message.content, json.loads(call.function.arguments)
    return said, [message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "done"}]


def responses(url, history, stream):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses.create
    tools = [{"type": "function", "name": "say", "parameters": SCHEMA}]
    reply = create(
        model="", input=history, tools=tools, reasoning={"effort": "high"}, stream=stream
    )
    thought, text, call = output = (list(reply)[-1].response if stream else reply).output
    said = thought.content[0].text, text.content[0].text, json.loads(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    return said, [*(item.to_dict() for item in output), result]


def messages(url, history, stream):
    api = anthropic.Anthropic(base_url=url, api_key="none").messages
    request = {"model": "", "max_tokens": 99, "messages": history, "thinking": {"type": "adaptive"}}
    request["tools"] = [{"name": "say", "input_schema": SCHEMA}]
    if stream:
        with api.stream(**request) as events:
            blocks = events.get_final_message().content
    else:
        blocks = api.create(**request).content
    thought, text, use = blocks
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "done"}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    return (thought.thinking, text.text, use.input), turns


@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_a_call_is_made_and_its_result_reaches_the_next_prompt(ask, model):
    whole, turns = ask(model.url, [ASK], stream=False)
    streamed, _ = ask(model.url, [ASK, *turns], stream=True)

    assert whole == streamed == ("hm", "On it.", json.loads(ARGS))
    assert "done" in model.prompt.partition("On it.")[2].partition(model.written)[2]
