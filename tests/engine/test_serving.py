"""The prefix cache, scheduling and speculation, through real processes."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice, takewhile

import numpy as np
import psutil
import pytest

from moesplit import InferenceClient, Overloaded, Unavailable
from moesplit.cli import convert
from moesplit.config.tools import ConvertConfig
from moesplit.v1 import inference_pb2 as pb
from tests.support.engines import local_engine
from tests.support.generating import complete, request_for
from tests.support.marks import long
from tests.support.models.families import VOCABULARY
from tests.support.services import wait_until

LONG = {"max_position_embeddings": 1 << 16}


@pytest.fixture
def start(services):
    """Starts an attention service, with its client. Those of one model share a node."""
    nodes = {}
    with ExitStack() as cleanup:

        def start(model, *flags):
            if model.gguf not in nodes:
                nodes[model.gguf] = services.expert(model.gguf, "--threads", 1)
            flags = "--device", "cpu", "--threads", 1, "--metrics-listen", ":0", *flags
            service = services.attention(model.gguf, [nodes[model.gguf]], *flags)
            service.client = cleanup.enter_context(InferenceClient(service.address))
            return service

        yield start


def ids_of(rng, count):
    return rng.integers(3, VOCABULARY, count).tolist()


@pytest.mark.parametrize(
    ("family", "kv_type"),
    [
        ("qwen35moe", "f16"),
        long("granitemoe", "f16"),
        long("deepseek-v3", "q8"),
        long("glm-5.2", "q8"),
        long("gemma4", "f16"),
    ],
)
def test_logprobs_are_the_same_bits_however_a_request_is_served(
    family, kv_type, tiny_model, start, rng
):
    model, stem = tiny_model(family), ids_of(rng, 150)
    prompts = [stem[: rng.integers(1, 150)] + ids_of(rng, i) for i in range(32)]
    # The bias keeps answers to a few tokens, so that drafts are made, and some of them fail.
    options = {
        "max_tokens": 70,
        "top_logprobs": 2,
        "logit_bias": {7: 24, 8: 20},
        "frequency_penalty": 0.5,
    }

    def answers(service, workers, salted=False):
        def answer(index):
            salt = str(index) * salted
            return complete(service.client, prompts[index], cache_salt=salt, **options).tokens

        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(answer, range(32)))

    plain = start(model, "--kv-type", kv_type, "--draft-tokens", 0)
    roomy = start(model, "--kv-type", kv_type, "--threads", 2)
    cramped = start(
        model,
        "--kv-type",
        kv_type,
        "--kv-tokens",
        400,
        "--chunk-tokens",
        13,
        "--state-memory",
        "1500K",
    )
    alone_and_cold = answers(plain, 1, salted=True)

    assert answers(roomy, 32) == alone_and_cold
    assert answers(roomy, 1) == alone_and_cold
    assert answers(cramped, 32) == alone_and_cold
    plain, roomy, cramped = (service.metrics() for service in (plain, roomy, cramped))
    assert plain["moesplit_cached_tokens_total"] == plain["moesplit_drafted_tokens_total"] == 0
    assert roomy["moesplit_cached_tokens_total"] > sum(map(len, prompts))
    assert 0 < roomy["moesplit_accepted_tokens_total"] < roomy["moesplit_drafted_tokens_total"]
    assert cramped["moesplit_preemptions_total"] > 0


def test_usage_reports_cached_tokens_which_cover_the_answer_and_stay_within_a_salt(server, rng):
    prompt = ids_of(rng, 100)
    first = complete(server.client, prompt, max_tokens=30, cache_salt="a")
    second = [*prompt, *first.ids, 5, 6]

    cached = [
        complete(server.client, second, max_tokens=1, cache_salt=salt).usage.cached_tokens
        for salt in ("a", "b", "b")
    ]

    assert [first.usage.cached_tokens, *cached] == [0, 129, 0, 131]


@pytest.mark.parametrize("family", ["granitemoe", "qwen35moe"])
def test_choices_share_their_prompt_and_the_first_is_the_lone_answer(
    family, tiny_model, start, rng
):
    tiny = tiny_model(family)
    service, prompt, answers = start(tiny, "--draft-tokens", 0), ids_of(rng, 300), [[], [], [], []]

    for response in service.client.generate(prompt, n=4, max_tokens=9, seed=1, ignore_eos=True):
        answers[response.choice] += [token.id for token in response.tokens]

    assert service.metrics()["moesplit_computed_tokens_total"] == 299 + 4 * 9
    assert len(set(map(tuple, answers))) == 4
    assert answers[0] == complete(service.client, prompt, max_tokens=9).ids


@pytest.mark.parametrize("length", [1, 2, 257, 600])
def test_prompt_logprobs_match_transformers_also_when_the_prompt_is_cached(
    length, server, tiny, rng
):
    prompt, runs = ids_of(rng, length), []

    for _ in range(2):
        responses = server.client.generate(prompt, prompt_logprobs=2, max_tokens=1, n=2)
        runs.append([token for response in responses for token in response.prompt_tokens])

    expected = tiny.logprobs(prompt)
    assert runs[0] == runs[1]
    assert [token.id for token in runs[0]] == prompt
    assert not runs[0][0].HasField("logprob")
    errors = [abs(t.logprob - row[t.id]) for t, row in zip(runs[0][1:], expected, strict=False)]
    errors += [
        abs(t.candidates[1].logprob - np.sort(row)[-2])
        for t, row in zip(runs[0][1:], expected, strict=False)
    ]
    assert np.quantile([0, *errors], 0.9) < 0.02  # the cache is f16, and can tip a router's tie


def test_a_deadline_stops_a_large_chunk_between_layers(tiny_model, start, rng):
    service = start(tiny_model(num_hidden_layers=24, **LONG), "--chunk-tokens", 4096)

    with pytest.raises(Unavailable, match="in time"):
        list(service.client.generate(ids_of(rng, 4096), timeout_s=0.1))

    complete(service.client, [5], max_tokens=1)
    assert service.metrics()["moesplit_computed_tokens_total"] == 1


@pytest.mark.full
def test_a_cancelled_prefill_is_resumed(tiny_model, start, rng):
    service, prompt = start(tiny_model(**LONG), "--chunk-tokens", 64), ids_of(rng, 12_000)

    with closing(service.client.generate(prompt)) as responses:
        next(responses)
        wait_until(lambda: service.metrics()["moesplit_computed_tokens_total"])

    assert complete(service.client, prompt, max_tokens=1).usage.cached_tokens >= 64
    assert service.metrics()["moesplit_computed_tokens_total"] < 12_000 + 2 * 64


def test_one_request_can_fill_the_whole_cache(tiny, start):
    service = start(tiny, "--kv-tokens", 256)

    answer = complete(service.client, [5] * 100)

    assert (len(answer.ids), answer.finish_reason) == (156, pb.FINISH_REASON_LENGTH)


@pytest.mark.full
def test_a_client_that_does_not_read_holds_nobody_up_and_loses_nothing(tiny, start):
    service = start(tiny)
    idle = service.client.generate([5], n=32, top_logprobs=20, max_tokens=200, ignore_eos=True)
    next(idle)

    assert len(complete(service.client, [6], max_tokens=500).ids) == 500
    wait_until(lambda: not service.metrics()["moesplit_requests"])
    assert sum(len(response.tokens) for response in idle) == 32 * 200


def test_a_call_that_leaves_too_much_unread_is_told_so(tiny, monkeypatch):
    monkeypatch.setattr("attention_service.engine.outbox.MAX_UNREAD_TOKENS", 50)
    with local_engine(tiny.gguf) as (engine, submit):
        outbox = submit(request_for([5], max_tokens=500)).outbox
        wait_until(lambda: not engine.requests)
        results = []
        while not (results and results[-1].is_last):
            results += outbox.get()

    assert isinstance(results[-1].outcome, Overloaded)
    assert 50 < len(results) < 90


def test_the_queue_counts_each_choice(tiny):
    with local_engine(tiny.gguf) as (_, submit):
        for _ in range(8):
            submit(request_for([5] * 500, n=127))

        with pytest.raises(Overloaded):
            submit(request_for([5], n=127))


def test_prompts_beside_a_stream_grow_to_the_step_time(tiny_model, start, rng):
    service = start(tiny_model(**LONG), "--step-time", 1000, "--draft-tokens", 0)

    requests = [request_for([5]), request_for(ids_of(rng, 3000), max_tokens=1)]
    with closing(service.client.generate_many(requests)) as responses:
        steps = [n for n, _ in takewhile(lambda item: not item[1].finish_reason, responses)].count(
            0
        )

    assert steps < 12  # at the least size, there would be 60


def test_sampling_defaults_come_from_flags_and_then_from_the_file(tiny, start, tmp_path):
    advised = with_advice(tiny, tmp_path, temperature=0.5, top_k=1, top_p=0.75)
    service = start(advised, "--top-p", 0.25, "--presence-penalty", 1)

    defaults = service.client.model_info().default_sampling

    assert (defaults.temperature, defaults.top_p, defaults.presence_penalty) == (0.5, 0.25, 1)
    answers = [complete(service.client, [5], max_tokens=9, seed=seed).ids for seed in (1, 2)]
    assert (
        answers[0]
        == answers[1]
        != complete(service.client, [5], max_tokens=9, top_k=0, top_p=1, temperature=2).ids
    )


def with_advice(tiny, folder, **advice):
    checkpoint = shutil.copytree(tiny.folder, folder / "checkpoint")
    (checkpoint / "generation_config.json").write_text(json.dumps(advice))
    convert.run(ConvertConfig(source=str(checkpoint), out=str(folder / "advised.gguf"), type="F32"))
    return replace(tiny, gguf=folder / "advised.gguf")


def resident_mib(service):
    return psutil.Process(service.process.pid).memory_info().rss / 2**20


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "count"), [("qwen35moe", 200), long("qwen35moe", 2000), long("granitemoe", 2000)]
)
def test_mixed_requests_with_a_third_cancelled_leave_nothing_behind(
    family, count, tiny_model, start
):
    service = start(tiny_model(family), "--kv-tokens", 2048, "--state-memory", "8M")
    stems = [[s] * 40 * s for s in range(3, 9)]

    def ask(number):
        chance = random.Random(number)
        prompt = chance.choice(stems) + chance.choices(range(VOCABULARY), k=chance.randint(0, 90))
        wanted, n = chance.randint(1, 40), chance.choice([1, 1, 3])
        extras = chance.choice(
            [{}, {"prompt_logprobs": 1}, {"regex": "[a-z ]{900}"}, {"temperature": 0}]
        )
        responses = service.client.generate(
            prompt, max_tokens=wanted, n=n, ignore_eos=True, timeout_s=200, **extras
        )
        with closing(responses):
            if number % 3 == 0:
                return bool(list(islice(responses, chance.randint(1, 4))))
            return sum(len(response.tokens) for response in responses) == n * wanted

    with ThreadPoolExecutor(64) as pool:
        assert all(pool.map(ask, range(count // 2)))
        halfway = resident_mib(service)
        assert all(pool.map(ask, range(count // 2, count)))

    wait_until(lambda: not service.metrics()["moesplit_requests"])
    metrics = service.metrics()
    assert metrics["moesplit_kv_pages_used"] == metrics["moesplit_requests_failed_total"] == 0
    assert not metrics.get("moesplit_states_used")
    assert metrics["moesplit_preemptions_total"] > 0
    assert resident_mib(service) < halfway + 12
