"""Bodies that would cost much to parse."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway import json_shape
from gateway.json_shape import Shape, mend_surrogates
from tests.support.gateway.rest import MESSAGES, post
from tests.support.gateway.scripted import scripted
from tests.support.services import patched

TEXTS = st.lists(st.sampled_from([*'\\"[{,ua', "\ud83d", "\ude42", "é", "\\ud83d"])).map("".join)
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)
)


def shape_of(value):
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        inner = [shape_of(item) for item in items]
        return Shape(
            1 + sum(each.containers for each in inner),
            sum(each.quotes for each in inner),
            max(0, len(value) - 1) + sum(each.commas for each in inner),
        )
    return Shape(quotes=2 * isinstance(value, str))


@given(VALUES, st.integers(13, 40))
def test_the_shape_is_that_of_the_parsed_value_wherever_the_slices_end(value, slice_bytes):
    shape = Shape()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_shape, "_SLICE_BYTES", slice_bytes)
        shape.add(json.dumps(value).encode())

    assert shape == shape_of(value)


@given(TEXTS, st.integers(13, 40))
@example("a\ud83d\ude42" * 9, 13)
@example("\ud83d\ude42" * 9, 20)
def test_lone_halves_are_mended_as_utf_16_would(text, slice_bytes):
    body = bytearray(json.dumps(text).encode())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_shape, "_SLICE_BYTES", slice_bytes)
        mend_surrogates(body)

    assert json.loads(body) == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def chat(content, **rest):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 3, "seed": 1, **rest}


def with_arguments(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("make", "status", "message"),
    [
        (lambda: b'"' + b"\\" * (30 << 20), 400, "Invalid JSON"),
        (lambda: chat([{"text": "a"}] * 600_000), 413, "131072 objects and arrays"),
        (lambda: chat("a", stop=[""] * 600_000), 413, "524288 strings"),
        (lambda: chat("a", unknown=[0.5] * 300_000), 413, "262144 numbers"),
        (lambda: chat("a" * (5 << 20)), 400, "maximum context length is 1024"),
        (lambda: chat("a" * (2 << 20), temperature=-1), 400, "temperature: Input should be"),
        (lambda: with_arguments(json.dumps([[]] * 200_000)), 400, "arguments of the tool calls"),
    ],
)
def test_a_costly_body_is_refused_with_its_cause(make, status, message, server):
    response = post(server.url, "/v1/chat/completions", make())

    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize("prompt", [[5] * 400_000, [[5], [5] * 400_000]], ids=["one", "several"])
def test_ids_may_be_more_than_other_numbers(prompt, server):
    error = post(server.url, "/v1/completions", {"prompt": prompt}).json()["error"]

    assert error["code"] == "context_length_exceeded"
    assert "has 400000 tokens" in error["message"]


def test_brackets_within_text_are_not_counted(server):
    response = post(server.url, "/tokenize", {"prompt": "[{a, " * 140_000})

    assert response.json()["count"] == len(response.json()["tokens"]) > 140_000


def test_a_large_image_changes_nothing_and_a_lost_helper_is_replaced(server):
    def answer(image_bytes):
        image = {"type": "image", "source": {"type": "base64", "data": "A" * image_bytes}}
        turns = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "a"}]
        body = {"messages": [*turns, MESSAGES[1]], "max_tokens": 5, "seed": 1}
        return post(server.url, "/v1/messages", body).json()["content"]

    assert answer(10) == answer(20 << 20)

    helpers = [server.process.descendants(name) for name in ("parsing.py", "sandbox_worker.py")]
    assert all(helpers)
    for helper in helpers[0] + helpers[1]:
        helper.kill()
    assert answer(2 << 20) == answer(10)


@pytest.mark.full
def test_costly_requests_take_one_thread_and_leave_the_rest_to_others(server, services, tmp_path):
    gate = tmp_path / "gate"
    hindered = patched(
        "import os, time",
        "from gateway.prompting.template import ChatTemplate",
        "def render(self, conversation, render=ChatTemplate.render):",
        "    if len(conversation.messages) > 1:",
        "        print('held', flush=True)",
        f"        while not os.path.exists({str(gate)!r}): time.sleep(0.01)",
        "    return render(self, conversation)",
        "ChatTemplate.render = render",
    )
    gateway = services.gateway(server.grpc, wrapper=hindered)
    costly = {"messages": [{"role": "user"}] * 4500}

    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(post, gateway.address, "/tokenize", costly) for _ in range(8)]
        try:
            gateway.wait_for_log("held")
            time.sleep(0.5)  # for the others to get as far as they can

            assert post(gateway.address, "/v1/chat/completions", chat("a")).status_code == 200
            assert gateway.log.count("held") == 1
        finally:
            gate.touch()
        assert {future.result().status_code for future in waiting} == {200}


def test_a_schema_that_is_too_complex_is_named_over_http_too(server):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(3000)}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}

    reply = post(
        server.url, "/v1/chat/completions", chat("a", response_format=wanted, max_tokens=99)
    )

    assert re.search("json_schema .*fewer optional properties", reply.json()["error"]["message"])


def test_prompts_that_take_several_messages_all_arrive_in_order(services):
    prompts = [f"{number}" * 900_000 for number in range(6)]
    with scripted(services, ["well"]) as service:
        reply = post(
            services.gateway(service.address).address, "/v1/completions", {"prompt": prompts}
        )

    assert len(reply.json()["choices"]) == 6
    assert [request.prompt[0].markup for request in service.requests] == prompts
