"""The Inference service, through real processes."""

from contextlib import suppress
from itertools import pairwise
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from moesplit import ContextOverflow, InferenceClient, InvalidRequest, Overloaded
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.inference_pb2_grpc import InferenceStub
from tests.support.generating import complete, request_for
from tests.support.models.families import CONTEXT, VOCABULARY
from tests.support.models.tiny import CONTROLS, TEMPLATE
from tests.support.services import wait_until

Start = pb.GenerateManyRequest.Start


def test_tokens_text_logprobs_and_usage_agree_with_transformers(server, tiny):
    prompt = tiny.tokenizer.encode("the cat sat")

    answer = complete(server.client, "the cat sat", max_tokens=40, top_logprobs=3, cache_salt="own")

    expected = tiny.logprobs(prompt + answer.ids)[len(prompt) - 1 : -1]
    assert np.median(np.abs(expected[range(40), answer.ids] - answer.logprobs)) < 5e-3
    assert [c.id for c in answer.tokens[0].candidates] == np.argsort(-expected[0])[:3].tolist()
    assert answer.text == tiny.tokenizer.decode(answer.ids, skip_special_tokens=True)
    assert answer.finish_reason == pb.FINISH_REASON_LENGTH
    assert answer.usage == pb.Usage(prompt_tokens=len(prompt), completion_tokens=40)


def test_an_end_token_ends_generation_and_is_marked(server):
    endless = complete(server.client, "the", max_tokens=1000, temperature=50)

    answer = complete(server.client, "the", temperature=50, ignore_eos=False)

    assert answer.ids == endless.ids[: endless.ids.index(0) + 1]
    assert answer.finish_reason == pb.FINISH_REASON_END_TOKEN
    assert [token.control for token in answer.tokens] == [token < 3 for token in answer.ids]
    assert CONTROLS[0] not in answer.text


def test_a_stop_string_across_two_tokens_is_left_out(server):
    free = complete(server.client, "the", max_tokens=200)
    spelled = [
        t.spelling.decode() if t.spelling.isascii() and not t.control else "" for t in free.tokens
    ]
    stop = next(a[-1] + b[0] for a, b in pairwise(spelled[9:]) if a and b)

    stopped = complete(server.client, "the", max_tokens=200, stop=["never!", stop])
    half = complete(server.client, "the", max_tokens=200, stop=free.text[-2:] + "more")

    assert stopped.text == free.text.partition(stop)[0]
    assert stopped.finish_reason == pb.FINISH_REASON_STOP_STRING
    assert half.text == free.text


def test_generation_ends_when_the_context_is_full(server):
    answer = complete(server.client, [5] * (CONTEXT - 3), max_tokens=2**32 - 1)

    assert (len(answer.ids), answer.finish_reason) == (3, pb.FINISH_REASON_LENGTH)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ([1, VOCABULARY], {}, InvalidRequest, "token id 333 is out of range"),
        ([2**32 - 1], {}, InvalidRequest, "out of range"),
        ([-1], {}, InvalidRequest, "out of range"),
        (b"ab", {}, InvalidRequest, "cannot be bytes"),
        ("", {}, InvalidRequest, "the prompt is empty"),
        ([1] * CONTEXT, {}, ContextOverflow, "has 1024 tokens, .* context of 1024"),
        ("~" * 30_000_000, {}, ContextOverflow, "about 30000000 tokens"),
        ("a", {"max_tokens": 0}, InvalidRequest, "max_tokens"),
        ("a", {"temperature": float("nan")}, InvalidRequest, "temperature"),
        ("a", {"top_p": 1.5}, InvalidRequest, "top_p"),
        ("a", {"top_logprobs": 21}, InvalidRequest, "top_logprobs"),
        ("a", {"prompt_logprobs": 21}, InvalidRequest, "prompt_logprobs"),
        ("a", {"n": 0}, InvalidRequest, "n must be from 1 to 128"),
        ("a", {"logit_bias": {VOCABULARY: 1}}, InvalidRequest, "token id 333"),
        ("a", {"logit_bias": {5: 101}}, InvalidRequest, "logit_bias of token 5"),
        ("a", {"cache_salt": "x" * 1025}, InvalidRequest, "cache_salt"),
        ("a", {"stop": [""]}, InvalidRequest, "stop"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_fails_alone(prompt, options, error, message, server):
    bystander = server.client.generate("the", max_tokens=50, ignore_eos=True)
    next(bystander)

    with pytest.raises(error, match=message):
        complete(server.client, prompt, **options)

    assert list(bystander)[-1].usage.completion_tokens == 50


def test_generate_many_sends_one_message_for_each_step(server):
    starts = [Start(id=100 + i, request=request_for([i + 5], max_tokens=10)) for i in range(6)]
    for start in starts:
        start.request.sampling.temperature = 50  # so that nothing repeats, and nothing is drafted

    with grpc.insecure_channel(server.grpc) as channel:
        messages = list(
            InferenceStub(channel).GenerateMany(iter([pb.GenerateManyRequest(start=starts)]))
        )

    assert [[e.id for e in message.events] for message in messages] == [list(range(100, 106))] * 11
    tokens = [token for message in messages for token in message.events[2].response.tokens]
    assert tokens == complete(server.client, [7], max_tokens=10, temperature=50).tokens


def test_on_generate_many_one_failure_or_cancellation_leaves_the_rest(server):
    outgoing, last = SimpleQueue(), {}
    requests = [request_for([5]), request_for([9999]), request_for([6], max_tokens=30)]
    outgoing.put(
        pb.GenerateManyRequest(start=[Start(id=i, request=r) for i, r in enumerate(requests)])
    )
    outgoing.put(pb.GenerateManyRequest(cancel=[0, 77]))
    outgoing.put(None)

    with grpc.insecure_channel(server.grpc) as channel:
        for message in InferenceStub(channel).GenerateMany(iter(outgoing.get, None), timeout=60):
            last |= {event.id: event for event in message.events}

    assert [last[i].failure.code for i in range(3)] == [1, 3, 0]
    assert last[2].response.usage.completion_tokens == 30


def test_reusing_a_running_id_ends_the_call(server):
    twice = pb.GenerateManyRequest(start=[Start(id=4, request=request_for([5]))] * 2)

    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError, match="id 4"):
        list(InferenceStub(channel).GenerateMany(iter([twice]), timeout=60))


def test_a_full_queue_refuses_and_a_cancelled_call_empties_it(server):
    flood = server.client.generate_many([request_for([5] * 500)] * 1024)
    next(flood)

    with pytest.raises(Overloaded, match="1024 requests"):
        list(server.client.generate_many([request_for([5], max_tokens=1)] * 200))
    flood.close()

    def all_fit():
        with suppress(Overloaded):
            return list(server.client.generate_many([request_for([5], max_tokens=1)] * 1024))

    wait_until(all_fit, timeout_s=10)


def test_tokenize_detokenize_and_model_information(server, tiny):
    client, text = server.client, "<|role|>héllo 🙂"

    ids = client.tokenize([pb.Piece(markup=text)])
    info = client.model_info()

    assert ids == tiny.tokenizer.encode(text) != client.tokenize(text)
    assert client.detokenize(ids) == text
    assert client.detokenize(ids, skip_control_tokens=True) == "héllo 🙂"
    with pytest.raises(InvalidRequest, match="out of range"):
        client.detokenize([VOCABULARY])
    assert (info.name, info.context_tokens, info.vocabulary_size) == (
        "tiny-granitemoe",
        CONTEXT,
        VOCABULARY,
    )
    assert (info.chat_template, info.eos_token) == (TEMPLATE, CONTROLS[0])
    assert [token.spelling.decode() for token in info.control_tokens] == CONTROLS


def test_the_torch_backend_serves_too(services, tiny):
    flags = ["--backend", "torch", "--device", "cpu", "--kv-tokens", 256]
    attention = services.attention(tiny.gguf, [services.expert(tiny.gguf)], *flags)

    with InferenceClient(attention.address) as client:
        answer = complete(client, [5, 6], max_tokens=40)

    expected = tiny.logprobs([5, 6, *answer.ids])[1:-1]
    assert np.median(np.abs(answer.logprobs - expected[range(40), answer.ids])) < 5e-3  # f16 cache
    assert "the torch backend on cpu" in attention.log
