"""The SDKs' tool types, items and fields, and the habits of other servers' clients."""

import json

import pytest

from gateway.tool_formats import QWEN_CODER
from moesplit.v1 import inference_pb2 as pb
from tests.support.gateway.rest import post

ASK = {"role": "user", "content": "hi"}
SEAT = {"type": "object", "properties": {"city": {"type": "string", "description": "Where to"}}}


def text(words):
    return {"type": "text", "text": words}


def prompt_for(model, route, **body):
    reply = post(model.url, f"/v1/{route}", {"messages": [ASK], "input": "hi"} | body)
    assert reply.status_code == 200, reply.text
    return model.prompt


def saying(model, name, arguments):
    model.say("</think>" + QWEN_CODER.write([(name, arguments)]))


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_text_parts_have_a_newline_between_them(route, agent_model):
    turns = [{"role": "user", "content": [text("Gate 4"), text("2 bags")]}]

    assert "Gate 4\n2 bags" in prompt_for(agent_model, route, messages=turns, input=turns)


def test_a_tool_that_a_search_loads_is_called_and_leaves_the_prefix_alone(agent_model):
    book = {"type": "function", "name": "book", "parameters": SEAT, "defer_loading": True}
    space = {"type": "namespace", "name": "rail", "description": "Trains", "tools": [book]}
    request = {"model": "", "tools": [{"type": "tool_search", "execution": "client"}, space]}
    create = agent_model.openai.responses.create

    saying(agent_model, "tool_search", {"query": "seat"})
    first = create(**request, input="hi")
    before = agent_model.prompt
    [search] = first.output
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [space]}
    saying(agent_model, "rail__book", {"city": "7"})
    [call] = create(**request, input=[found], previous_response_id=first.id).output

    assert (search.type, search.arguments) == ("tool_search_call", {"query": "seat"})
    assert (call.namespace, call.name, json.loads(call.arguments)) == (
        "rail",
        "book",
        {"city": "7"},
    )
    assert agent_model.prompt.startswith(before.removesuffix("<think>"))
    assert "Where to" not in before and "Where to" in agent_model.prompt
    assert "Trains" in agent_model.prompt


@pytest.mark.parametrize(
    ("tool", "field", "arguments", "output"),
    [
        ("shell", "action", {"commands": ["ls"]}, [{"stdout": "Result", "outcome": {}}]),
        ("local_shell", "action", {"command": ["ls"]}, "Result"),
        ("apply_patch", "operation", {"type": "delete_file", "path": "a"}, "Result"),
    ],
)
def test_openais_own_client_tools_make_a_round_trip(tool, field, arguments, output, agent_model):
    request = {"model": "", "tools": [{"type": tool}], "tool_choice": {"type": tool}}
    saying(agent_model, tool, arguments)

    [call] = agent_model.openai.responses.create(**request, input="hi").output
    result = {"type": f"{tool}_call_output", "call_id": call.call_id, "output": output}
    agent_model.openai.responses.create(**request, input=[ASK, call.to_dict(), result])

    type(call).model_validate(call.to_dict())
    assert call.type == f"{tool}_call" and arguments.items() <= call.to_dict()[field].items()
    assert "Result" in agent_model.prompt.partition(f"<function={tool}>")[2]


def test_anthropics_own_client_tools_get_their_schemas(agent_model):
    tools = [
        {"type": "text_editor_20250728", "name": "edit"},
        {"type": "bash_20250124", "name": "bash"},
    ]
    arguments = {"command": "insert", "path": "7", "insert_line": 7}
    saying(agent_model, "edit", arguments)

    reply = agent_model.anthropic.messages.create(
        model="", max_tokens=99, messages=[ASK], tools=tools
    )

    assert (reply.content[0].name, reply.content[0].input) == ("edit", arguments)
    assert "restart" in agent_model.prompt


def test_messages_load_and_remove_tools_where_they_stand(agent_model):
    def called(*turns):
        body = {"messages": [ASK, *turns], "tools": tools}
        return post(agent_model.url, "/v1/messages", body).json()["stop_reason"] == "tool_use"

    def change(kind):
        return {"role": "system", "content": [{"type": kind, "tool": {"name": "book"}}]}

    tools = [
        {"name": "find", "input_schema": {}},
        {"name": "book", "input_schema": SEAT, "defer_loading": True},
    ]
    found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "book"}]}
    saying(agent_model, "book", {})

    assert not called(change("tool_removal")) and "Where to" not in agent_model.prompt
    for turn in change("tool_addition"), {"role": "user", "content": [found]}:
        assert called(change("tool_removal"), turn)
        assert "Where to" in agent_model.prompt.partition("hi")[2]


def test_max_tokens_0_fills_the_cache_and_a_full_context_is_named(server):
    def ask(max_tokens):
        turns = [{"role": "user", "content": "the mat " * 99}]
        body = {"messages": turns, "max_tokens": max_tokens, "ignore_eos": True}
        return post(server.url, "/v1/messages", body).json()

    warming, limited, full = map(ask, [0, 2, 9999])

    assert (warming["content"], warming["usage"]["output_tokens"]) == ([], 0)
    assert limited["usage"]["cache_read_input_tokens"] >= warming["usage"]["input_tokens"] - 1 > 99
    reasons = [reply["stop_reason"] for reply in (warming, limited, full)]
    assert reasons == ["max_tokens", "max_tokens", "model_context_window_exceeded"]


def test_a_stop_that_the_gateway_finds_has_the_engines_usage_and_logprobs_work(server):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": [ASK], "tools": tools, "max_tokens": 9, "seed": 1, "ignore_eos": True}
    whole = post(server.url, "/v1/chat/completions", body).json()
    content = whole["choices"][0]["message"]["content"]

    cut = post(server.url, "/v1/chat/completions", body | {"stop": content[3:5]}).json()
    scored = post(
        server.url,
        "/v1/responses",
        {"input": "hi", "top_logprobs": 2, "max_output_tokens": 3, "seed": 1},
    )

    assert cut["choices"][0]["message"]["content"] == content.partition(content[3:5])[0]
    assert cut["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert cut["usage"]["completion_tokens"] < 9
    assert len(scored.json()["output"][0]["content"][0]["logprobs"][0]["top_logprobs"]) == 2


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat/completions", {"messages": [{"role": "user", "content": ["Plain"]}]}, "Plain"),
        (
            "chat/completions",
            {"messages": [{"role": "tool", "content": {"a": 1}, "tool_call_id": 1}]},
            '{"a": 1}',
        ),
        ("chat/completions", {"messages": [{"role": "tool", "content": [{"a": 1}]}]}, '[{"a": 1}]'),
        *[
            ("chat/completions", {"messages": [{"role": "assistant"} | said, ASK]}, "Earlier<|end")
            for said in (
                {"refusal": "Earlier"},
                {"thinking": "Earlier"},
                {"reasoning_details": [{"text": "Earlier"}]},
                {"content": [{"type": "thinking", "thinking": "Earlier"}]},
            )
        ],
        (
            "chat/completions",
            {"tools": [{"name": "flat"}], "tool_choice": {"type": "auto"}},
            "flat",
        ),
        ("chat/completions", {"reasoning": {"effort": "medium"}}, "medium"),
        (
            "chat/completions",
            {
                "messages": [
                    {
                        "role": "tool",
                        "content": [{"type": "file", "name": "a.py"}, {"id": 7, "text": "b"}],
                    }
                ]
            },
            '"a.py"}, {"id": 7',
        ),
        (
            "responses",
            {"input": [{"type": "function_call_output", "output": [{"price": 5}]}]},
            '"price": 5',
        ),
        ("responses", {"tools": [{"type": "function", "function": {"name": "nested"}}]}, "nested"),
        (
            "responses",
            {"input": [ASK, {"type": "additional_tools", "tools": [{"name": "more"}]}]},
            "more",
        ),
        (
            "responses",
            {"input": [ASK, {"type": "configuration_update", "reasoning": {"effort": "max"}}]},
            "max",
        ),
        (
            "responses",
            {"input": [{"type": "current_time_reminder", "current_time": "noon"}]},
            "noon",
        ),
        (
            "responses",
            {"input": [{"type": "mcp_list_tools", "tools": [{"name": "a b"}]}, ASK]},
            "hi",
        ),
        (
            "messages",
            {
                "messages": [
                    {"role": "user", "content": [{"type": "compaction", "content": "Summary"}]}
                ]
            },
            "Summary",
        ),
        (
            "messages",
            {"messages": [ASK, {"role": "system", "output_config": {"effort": "max"}}]},
            "max",
        ),
        (
            "messages",
            {"tools": [{"name": "f", "input_schema": {}, "input_examples": [{"a": "Sample"}]}]},
            "Sample",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_client_says_reaches_the_prompt(route, body, words, agent_model):
    assert words in prompt_for(agent_model, route, **body)


@pytest.mark.parametrize(
    "switch",
    [
        {"think": False},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
    ],
)
def test_other_servers_switches_turn_thinking_off(switch, agent_model):
    assert not prompt_for(agent_model, "chat/completions", **switch).endswith("<think>")


def test_empty_and_unlimited_values_change_nothing(agent_model):
    prompt_for(agent_model, "chat/completions")
    plain = agent_model.requests[-1]
    habits = {"max_tokens": -1, "logit_bias": [], "response_format": {}, "tool_choice": ""}

    prompt_for(agent_model, "chat/completions", **habits)

    plain.request_id = agent_model.requests[-1].request_id
    assert agent_model.requests[-1] == plain != pb.GenerateRequest()


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("chat/completions", {"moderation": {"model": "a"}}, "moderation"),
        ("chat/completions", {"stop": ["a"] * 65}, "stop"),
        ("responses", {"prompt": {"id": "a"}}, "prompt"),
        ("responses", {"conversation": "a"}, "conversation"),
        ("responses", {"background": True}, "background"),
        ("responses", {"tools": [{"type": "computer"}]}, "computer"),
        ("responses", {"tool_choice": {"type": "web_search_preview"}}, "web_search_preview"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "a"}]}, "compaction"),
        (
            "responses",
            {"input": [{"type": "configuration_update", "tools": {"add": []}}]},
            "configuration_update",
        ),
        (
            "responses",
            {"input": [{"type": "reasoning", "encrypted_content": "moesplit.v1.!"}]},
            "encrypted_content",
        ),
        (
            "messages",
            {"tools": [{"type": "computer_20251124", "name": "computer"}]},
            "computer_20251124",
        ),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "a"}}, "thread"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_by_name(route, body, name, agent_model):
    reply = post(agent_model.url, f"/v1/{route}", {"messages": [ASK], "input": "hi"} | body)

    assert (reply.status_code, name in reply.json()["error"]["message"]) == (400, True)
