"""Reasoning, calls and history in the three dialects, through the official packages."""

import json

import anthropic
import openai
import pytest

from gateway.conversation import MEDIA_NOTE
from tests.support.gateway.scripted import scripted
from tests.support.marks import long
from tests.support.models.tiny import TEMPLATE
from tests.support.services import Services, run

OUTPUT = (
    "why not</think>\n\nOn it."
    '\n<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>'
    '\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
)
SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
ASK = {"role": "user", "content": "hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "http://images.invalid/a.png"}}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Its template ends in <think>, and was saved with a BOM and CRLF."""
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    source = TEMPLATE + "{% if enable_thinking is not false %}<think>{% endif %}{{ extra }}\n"
    path.write_text(source, "utf-8-sig", newline="\r\n")
    with Services() as services, scripted(services, []) as service:
        service.gateway = services.gateway(service.address, "--chat-template", path)
        url = service.gateway.address
        service.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        service.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        yield service
        assert "why not" not in service.gateway.log


@pytest.fixture
def model(running):
    running.script = [OUTPUT[at : at + 3] for at in range(0, len(OUTPUT), 3)]
    return running


def test_chat(model):
    request = {"model": "", "messages": [ASK], "tools": CHAT_TOOLS}

    whole = model.openai.chat.completions.create(**request)
    with model.openai.chat.completions.stream(
        **request | {"tools": openai.omit, "extra_body": {"tools": CHAT_TOOLS}}
    ) as stream:
        streamed = stream.get_final_completion()

    for [choice] in (whole.choices, streamed.choices):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("why not", "On it.")
        assert [json.loads(c.function.arguments) for c in message.tool_calls] == [{"at": "é"}, {}]
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
    assert model.prompt.startswith("<|role|>system<|body|># Tools")
    assert model.prompt.endswith("hi<|end_of_text|>\n<|role|>assistant<|body|><think>")


def test_markers_can_be_control_tokens_and_calls_can_be_limited_to_one(model):
    call = [b"<tool_call>", '{"name": "look"}', b"</tool_call>"]
    model.script = [b"</think>", b"<|role|>", *call, *call, ""]

    reply = model.openai.chat.completions.create(
        model="", messages=[ASK], tools=CHAT_TOOLS, parallel_tool_calls=False
    )

    assert (reply.choices[0].message.content, len(reply.choices[0].message.tool_calls)) == (None, 1)


def test_messages(model):
    tools = [
        {"name": "look", "input_schema": SCHEMA},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    request = {"model": "claude", "max_tokens": 99, "messages": [ASK], "tools": tools}

    whole = model.anthropic.messages.create(**request)
    with model.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()

    for message in (whole, streamed):
        thinking, text, *uses = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == (
            "why not",
            "On it.",
            "tool_use",
        )
        assert [(use.name, use.input) for use in uses] == [("look", {"at": "é"}), ("look", {})]
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (6, 4)
    assert "web_search" not in model.prompt


def test_responses_with_a_hosted_tool_beside_a_function(model):
    tools = [{"type": "web_search"}, {"type": "function", "name": "look", "parameters": SCHEMA}]
    request = {"model": "", "input": "hi", "tools": tools, "store": False}

    whole = model.openai.responses.create(**request)
    with model.openai.responses.stream(**request) as stream:
        events = list(stream)

    done = [event.item for event in events if event.type == "response.output_item.done"]
    for reasoning, message, *calls in (whole.output, events[-1].response.output, done):
        assert (reasoning.content[0].text, message.content[0].text) == ("why not", "On it.")
        assert [(c.name, json.loads(c.arguments)) for c in calls] == [
            ("look", {"at": "é"}),
            ("look", {}),
        ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, whole.usage.total_tokens) == (
        "response.completed",
        10 + len(model.script),
    )


def test_responses_translates_custom_tools_and_namespaces(model):
    space = {"type": "namespace", "name": "fs", "tools": [{"type": "function", "name": "read"}]}
    calls = [
        {"name": "patch", "arguments": {"input": "*** x"}},
        {"name": "fs__read", "arguments": {}},
    ]
    model.script = ["</think>", *(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)]

    tools = [{"type": "custom", "name": "patch"}, space]

    patch, read = model.openai.responses.create(
        model="", input=[], tools=tools, tool_choice={"type": "allowed_tools", "tools": tools}
    ).output

    assert (patch.type, patch.input) == ("custom_tool_call", "*** x")
    assert (read.name, read.namespace) == ("read", "fs")
    with pytest.raises(openai.BadRequestError, match="with its namespace"):
        model.openai.responses.create(model="", input=[], tools=[space | {"name": "x" * 125}])


def test_one_history_gives_one_prompt_in_every_dialect(model):
    picture = {"type": "image", "source": {"type": "url", "url": "http://images.invalid/a.png"}}
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at":"x"}'}}
    prompts = []

    model.openai.chat.completions.create(
        model="",
        messages=[
            {"role": "developer", "content": "rules"},
            {"role": "user", "content": [{"type": "text", "text": "hi"}, IMAGE]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": [IMAGE]},
            {"role": "system", "content": "late"},
        ],
    )
    prompts.append(model.prompt)
    model.anthropic.messages.create(
        model="",
        max_tokens=9,
        system="rules",
        messages=[
            {
                "role": "user",
                "content": [{"type": "text", "text": "hi", "cache_control": {}}, picture],
            },
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {"at": "x"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [picture]}],
            },
            {"role": "system", "content": "late"},
        ],
    )
    prompts.append(model.prompt)
    model.openai.responses.create(
        model="",
        instructions="rules",
        input=[
            {
                "role": "user",
                "content": [{"type": "input_text", "text": "hi"}, {"type": "input_image"}],
            },
            {"type": "function_call", "call_id": "c1", **call["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_image"}]},
            {"role": "developer", "content": "late"},
        ],
    )

    assert prompts == [model.prompt] * 2
    assert model.prompt.count(MEDIA_NOTE) == 2
    assert all(word in model.prompt for word in ("rules", '{"at": "x"}', "late"))
    assert "None" not in model.prompt


def test_an_image_in_the_last_user_message_is_refused_in_every_dialect(model):
    messages = [{"role": "user", "content": [IMAGE]}]

    with pytest.raises(anthropic.BadRequestError, match="takes text only"):
        model.anthropic.messages.create(model="", max_tokens=9, messages=messages)
    with pytest.raises(openai.BadRequestError, match="takes text only"):
        model.openai.responses.create(model="", input=messages)


def test_switches_reach_the_template_and_none_leaves_calls_as_text(model):
    model.script = [OUTPUT.partition("\n\n")[2]]
    extra = {"chat_template_kwargs": {"extra": "!"}}

    reply = model.openai.chat.completions.create(
        model="",
        messages=[ASK],
        tools=CHAT_TOOLS,
        tool_choice="none",
        reasoning_effort="none",
        extra_body=extra,
    )

    assert model.prompt.endswith("assistant<|body|>!")
    assert reply.choices[0].message.content == model.script[0]


@pytest.mark.parametrize("dialect", ["chat", "responses"])
def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(dialect, model):
    def called(mode, *names):
        if dialect == "chat":
            tools = [{"type": "function", "function": {"name": name}} for name in ("look", "other")]
            allowed = {"mode": mode, "tools": [{"function": {"name": name}} for name in names]}
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
            reply = model.openai.chat.completions.create(
                model="", messages=[ASK], tools=tools, tool_choice=choice
            )
            return [call.function.name for call in reply.choices[0].message.tool_calls or []]
        tools = [{"type": "function", "name": name} for name in ("look", "other")]
        allowed = [{"type": "web_search"}, *({"name": name} for name in names)]
        choice = {"type": "allowed_tools", "mode": mode, "tools": allowed}
        reply = model.openai.responses.create(model="", input="hi", tools=tools, tool_choice=choice)
        return [item.name for item in reply.output if item.type == "function_call"]

    assert called("auto", "other") == []
    prompt = model.prompt
    assert called("auto", "look") == called("required", "look") == ["look", "look"]
    grammar = model.requests[-1].constraint.grammar
    assert (model.prompt, "look" in grammar, "other" in grammar) == (prompt, True, False)
    with pytest.raises(openai.BadRequestError, match="'absent', which is not in tools"):
        called("auto", "absent")
    with pytest.raises(openai.BadRequestError, match="requires a call"):
        called("required")


def test_a_last_assistant_message_is_continued(model):
    model.script = [" b"]

    reply = model.anthropic.messages.create(
        model="", max_tokens=9, messages=[ASK, {"role": "assistant", "content": "a"}]
    )

    assert model.prompt.endswith("<|role|>assistant<|body|><think></think>a")
    assert reply.content[0].text == " b"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b"\n{% if %}", "line 2"), long(b"\xe9", "UTF-8"), long(b" ", "empty")],
)
def test_a_template_file_that_cannot_be_used_stops_the_start(content, cause, tmp_path):
    if content:
        (tmp_path / "t").write_bytes(content)

    done = run("gateway", "--attention", ":1", "--port", 0, "--chat-template", tmp_path / "t")

    assert (done.returncode, cause in done.stderr) == (1, True)
