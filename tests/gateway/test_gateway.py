"""The REST API, through the official `openai` package and as raw HTTP."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import httpx
import numpy as np
import openai
import pytest

from moesplit.host.process import printable
from tests.support.gateway.rest import MESSAGES, SEEDED, connect
from tests.support.generating import complete
from tests.support.services import health, run


@pytest.fixture(scope="module")
def api(server):
    with connect(server.url) as client:
        yield client


def post(server, route, body):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(f"{server.url}/v1/{route}", content=content, trust_env=False, timeout=60)


def test_choices_penalties_formats_and_cached_tokens_pass_through(api, server):
    knobs = {
        "frequency_penalty": 1.5,
        "presence_penalty": 0.5,
        "logit_bias": {40: 9},
        "max_tokens": 12,
    }
    expected = complete(server.client, [5] * 50, cache_salt="s", repetition_penalty=1.5, **knobs)
    options = (
        SEEDED
        | knobs
        | {"extra_body": {"ignore_eos": True, "cache_salt": "s", "repetition_penalty": 1.5}}
    )
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes", 4]}}}

    reply = api.completions.create(prompt=[5] * 50, n=3, **options)
    chunks = list(api.completions.create(prompt=[5] * 50, n=3, stream=True, **options))
    formed = api.chat.completions.create(messages=MESSAGES, model="", response_format=schema)

    assert reply.choices[0].text == expected.text != reply.choices[1].text
    for index, choice in enumerate(reply.choices):
        assert choice.text == "".join(c.text for k in chunks for c in k.choices if c.index == index)
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (
        36,
        49,
    )
    assert json.loads(formed.choices[0].message.content) in ("yes", 4)


def test_chat_answers_the_prompt_that_transformers_would_build(api, server, tiny):
    prompt = tiny.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = complete(server.client, prompt, max_tokens=30, temperature=0.9, top_p=0.95)
    options = {"max_completion_tokens": 30, "temperature": 0.9, "top_p": 0.95, **SEEDED}

    reply = api.chat.completions.create(messages=MESSAGES, logprobs=True, top_logprobs=2, **options)

    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, reply.model) == ("length", "tiny-granitemoe")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 30)
    assert [(bytes(e.bytes), e.logprob, len(e.top_logprobs)) for e in choice.logprobs.content] == [
        (token.spelling, token.logprob, 2) for token in expected.tokens if not token.control
    ]


def test_a_streamed_chat_equals_the_whole_one(api):
    options = {"messages": MESSAGES, "max_tokens": 60, "logprobs": True, **SEEDED}
    api.chat.completions.create(**options)  # so that both find the prompt cached
    whole = api.chat.completions.create(**options)

    *chunks, last = api.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **options
    )

    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert (
        "".join(choice.delta.content or "" for choice in choices)
        == whole.choices[0].message.content
    )
    assert [e for choice in choices for e in choice.logprobs.content] == whole.choices[
        0
    ].logprobs.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_completions_take_text_or_ids_streamed_or_not(api, server, tiny):
    text = "<|role|>the cat"
    expected = complete(server.client, tiny.tokenizer.encode(text), max_tokens=16)

    whole = api.completions.create(prompt=text, logprobs=2, **SEEDED).choices[0]
    chunks = list(api.completions.create(prompt=tiny.tokenizer.encode(text), stream=True, **SEEDED))

    assert whole.text == expected.text == "".join(chunk.choices[0].text for chunk in chunks)
    assert whole.logprobs.token_logprobs == [t.logprob for t in expected.tokens if not t.control]
    assert (
        len(whole.logprobs.text_offset)
        == len(whole.logprobs.top_logprobs)
        == len(whole.logprobs.tokens)
    )


def test_a_stop_string_ends_the_text(api):
    free = api.completions.create(prompt="the", max_tokens=50, **SEEDED).choices[0].text
    stop = next(character for character in free[10:] if character.isascii())

    [choice] = api.completions.create(prompt="the", max_tokens=50, stop=stop, **SEEDED).choices

    assert (choice.text, choice.finish_reason) == (free.partition(stop)[0], "stop")


def test_many_streams_at_once_each_get_their_own_answer(api):
    def ask(seed):
        chunks = api.completions.create(
            prompt="the", max_tokens=30, stream=True, **SEEDED | {"seed": seed}
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == [ask(seed) for seed in range(16)]


def test_models_and_health(api, server):
    assert [model.id for model in api.models.list()] == ["tiny-granitemoe"]
    assert api.models.retrieve("tiny-granitemoe").owned_by == "moesplit"
    assert health(server.url) == 200
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("other")


def test_the_ways_of_writing_one_request_give_one_answer(server):
    plain = {"messages": MESSAGES, "max_tokens": 8, "seed": 1}
    parts = [{"type": "text", "text": "the cat"}, {"type": "text", "text": ""}]
    harmless = {"tools": [], "stop": None, "n": 1, "frequency_penalty": 0.0, "top_k": -1, "new": 1}
    bodies = [
        plain,
        plain | harmless,
        plain
        | {"messages": [{**MESSAGES[0], "role": "developer"}, {"role": "user", "content": parts}]},
        b"\xef\xbb\xbf" + json.dumps(plain).encode(),
    ]

    replies = [post(server, "chat/completions", body).json() for body in bodies]

    assert (
        len({json.dumps([reply["choices"], reply["usage"]["total_tokens"]]) for reply in replies})
        == 1
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_before_any_output(stream, api):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 1024.* 2000 tokens"
    ) as caught:
        api.completions.create(model="any", prompt=[5] * 2000, stream=stream)

    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("chat/completions", b"{", 400, "Invalid JSON"),
        ("chat/completions", b"[" * 100_000, 400, "128 deep"),
        ("chat/completions", b"[]", 400, "object"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "<|role|>"}]}, 400, "messages.0.role"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "text only",
        ),
        ("chat/completions", {"messages": MESSAGES, "tools": [{}]}, 400, "tools.0.function"),
        ("chat/completions", {"messages": MESSAGES, "tool_choice": "required"}, 400, "no function"),
        ("chat/completions", b'{"x":' * 129 + b"1" + b"}" * 129, 400, "128 deep"),
        ("responses", {"input": "a", "previous_response_id": "r"}, 400, "was not found"),
        ("responses", b'{"x": [1e999]}', 400, "out of range"),
        ("messages", {"messages": [{"role": "user"}]}, 400, "messages.0.content"),
        ("completions", b'{"prompt": [' + b"1," * (1 << 21) + b"1]}", 413, "2097152 values"),
        ("completions", {"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"prompt": [9999]}, 400, "token id 9999"),
        ("completions", {"prompt": [5, -1]}, 400, "prompt.1: Input should be greater"),
        ("completions", {"prompt": ["a"] * 9, "n": 99}, 400, "at most 512"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", bytes(33 << 20), 413, "32 MiB"),
        ("nothing", {}, 404, "POST /v1/nothing is not supported"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_gets_an_error_that_names_the_cause(route, body, status, message, server):
    response = post(server, route, body)

    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_echo_scores_every_token_of_each_prompt_as_lm_eval_needs(api, tiny):
    prompts = [[5, 6, 7, 1, 9], list(range(40, 80))]
    options = {"model": "", "prompt": prompts, "echo": True, "logprobs": 1, "n": 2, "seed": 0}

    reply = api.completions.create(max_tokens=1, logit_bias={0: 100}, **options)
    bare = api.completions.create(max_tokens=0, **options)

    for index, choice in enumerate(reply.choices):
        ids, scored = prompts[index // 2], choice.logprobs
        assert (choice.index, choice.text) == (index, tiny.tokenizer.decode(ids))
        assert scored.token_logprobs[0] is scored.top_logprobs[0] is None
        expected = tiny.logprobs(ids)[range(len(ids)), [*ids[1:], 0]]
        assert np.median(np.abs(scored.token_logprobs[1:] - expected)) < 5e-3
        assert bare.choices[index].logprobs.token_logprobs == scored.token_logprobs[:-1]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (45, 4)


def test_the_tokenizers_routes(server, tiny):
    def call(path, **body):
        return httpx.request(
            "POST" if body else "GET", server.url + path, content=json.dumps(body), trust_env=False
        ).json()

    ids = call("/tokenize", prompt="<|role|>héllo \ud83d", add_special_tokens=False)["tokens"]

    assert ids == tiny.tokenizer.encode("<|role|>héllo \ufffd")
    assert call("/detokenize", tokens=ids) == {"prompt": "<|role|>héllo \ufffd"}
    assert call("/tokenizer_info")["eos_token"] == tiny.tokenizer.eos_token
    expected = tiny.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert call("/tokenize", messages=MESSAGES)["tokens"] == expected
    closed = tiny.tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    assert call("/tokenize", messages=MESSAGES, add_generation_prompt=False)["tokens"] == closed


def test_messages_that_differ_in_the_billing_block_share_their_prefix(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")

    def request(number):
        system = [f"x-anthropic-billing-header: cch={number};", "the mat " * 30]
        return {
            "model": "any",
            "system": [{"type": "text", "text": t} for t in system],
            "messages": MESSAGES[1:],
        }

    first, second = (client.messages.create(max_tokens=2, **request(n)).usage for n in (1, 2))

    total = client.messages.count_tokens(**request(3)).input_tokens
    assert first.input_tokens + first.cache_read_input_tokens == total > 60
    assert (second.input_tokens, second.cache_read_input_tokens) == (1, total - 1)


@pytest.mark.parametrize("stream", [False, True])
def test_the_other_dialects_word_an_overflow_in_their_own_way(stream, server, api):
    client, long = anthropic.Anthropic(base_url=server.url, api_key="none"), "~" * 1500

    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 15\d\d tokens > 1024 maximum"
    ):
        client.messages.create(
            model="any", max_tokens=9, messages=[{"role": "user", "content": long}], stream=stream
        )
    try:
        error = list(api.responses.create(model="any", input=long, stream=stream))[
            -1
        ].response.error
    except openai.BadRequestError as refusal:
        assert not stream
        error = refusal
    assert error.code == "context_length_exceeded"
    assert re.search(r"1024 tokens.* 15\d\d tokens", error.message)


def test_forced_calls_formats_and_stops_work_on_a_model_that_knows_nothing(server, api, tiny):
    extra = {"seed": 1, "logit_bias": {tiny.tokenizer.encode(c)[0]: -100 for c in "\r\n\t"}}
    client, unit = (
        anthropic.Anthropic(base_url=server.url, api_key="none"),
        {"unit": {"enum": ["c", "k"]}},
    )
    schema = {"properties": unit, "required": ["unit"], "additionalProperties": False}
    tools = [{"name": "a", "input_schema": schema}, {"name": "b", "input_schema": {"not": {}}}]
    ask = partial(
        client.messages.create,
        model="",
        messages=MESSAGES[1:],
        max_tokens=300,
        extra_body=extra,
    )
    form = {"format": {"type": "json_schema", "name": "x", "schema": {"const": 7}}}

    [use] = ask(tools=tools, tool_choice={"type": "tool", "name": "a"}).content
    loose = ask(tools=tools[1:], tool_choice={"type": "any"}, stop_sequences=['"arguments": {'])

    assert (use.name, use.input["unit"] in "ck") == ("a", True)
    assert (loose.stop_reason, loose.stop_sequence) == ("tool_use", None)  # it is not in the answer
    with pytest.raises(anthropic.BadRequestError, match="cannot be enforced"):
        ask(tools=[tools[1] | {"strict": True}], tool_choice={"type": "any"})
    assert json.loads(api.responses.create(model="", input="a", text=form).output_text) == 7


def test_a_limit_beyond_the_context_is_clamped(api):
    messages = [{"role": "user", "content": "~" * 990}]

    reply = api.chat.completions.create(messages=messages, max_tokens=32000, **SEEDED)

    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


def test_the_terminal_chat_streams_answers_and_starts_afresh(api, server):
    def answer(*turns):
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)
        ]
        reply = api.chat.completions.create(model="any", messages=messages, temperature=0)
        return reply.choices[0].message.content

    result = run(
        "chat",
        "--url",
        server.url,
        "--temperature",
        0,
        input="the cat\n\n/new\nthe mat\n/exit\nno\n",
    )

    assert result.stdout == printable(f"{answer('the cat')}\n{answer('the mat')}\n")
