"""When the prediction block drafts, and that nothing else changes."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from attention_service.batch import Limits
from attention_service.scheduling.block_drafts import BlockDrafter
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.drafts import Drafter
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.sequence import Sequence
from moesplit import ExpertClient, InferenceClient
from tests.support.fleets import NATIVE, PROMPT, settled
from tests.support.generating import complete
from tests.support.marks import long, mostly_long
from tests.support.models.families import LAYERS, VOCABULARY
from tests.support.models.prediction import PREDICTING
from tests.support.services import patched, run

COSTS = Costs(sparsity=0.03, expert_share=0.25)


def simulate(monkeypatch, text, rate, pass_cost, token_cost=0.25, states=0):
    """Decodes a text on a clock of its own. Returns tokens per unit of time, and the counts."""
    now, chance = [0.0], random.Random(0)
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def block(batch):
        now[0] += pass_cost
        [position], logits = batch.positions, np.zeros((1, 5000))
        logits[0, text[position + 1] + (chance.random() >= rate(position))] = 1
        return logits

    drafter = BlockDrafter(block, lambda: None, COSTS, 15)
    pool = PagePool(200, lambda *_: None)
    scheduler = Scheduler(Limits(200, states=states), pool, COSTS, 0.3, block=drafter)
    scheduler.add(sequence := Sequence(text[:4], len(text), drafter=Drafter(15)))
    while len(sequence.token_ids) < len(text):
        [(_, chunk)] = step = scheduler.next_step()
        length = len(sequence.token_ids)
        guesses = chunk.token_ids[length - chunk.start :]
        right = next(
            (n for n, token in enumerate(guesses) if token != text[length + n]), len(guesses)
        )
        sequence.token_ids += text[length : length + right + 1]
        scheduler.advance(sequence, chunk)
        if guesses:
            scheduler.drafting.score(sequence, len(guesses), right)
        seconds = 1 + token_cost * (len(chunk.token_ids) - 1)
        now[0] += seconds
        scheduler.observe(step, seconds)
    return len(text) / now[0], scheduler.drafting.drafted


NEW_TEXT = list(range(3000))


@pytest.mark.parametrize("states", [0, 12])
@pytest.mark.parametrize(
    ("rate", "pass_cost", "token_cost"),
    [
        (0.8, 0.1, 0.25),
        (0.95, 0.05, 0.1),
        (0.6, 0.1, 0.25),
        (0, 0.2, 0.25),
        (0.8, 0.9, 0.25),
        (0.7, 0.1, 0.9),
    ],
)
def test_the_length_is_near_the_best_for_the_real_acceptance_and_costs(
    rate, pass_cost, token_cost, states, monkeypatch
):
    best = max(
        sum(rate**n for n in range(length + 1)) / (1 + length * (pass_cost + token_cost))
        for length in range(5)
    )

    speed, _ = simulate(monkeypatch, NEW_TEXT, lambda _: rate, pass_cost, token_cost, states)

    assert speed > 0.96 * best


def test_a_block_that_was_given_up_is_tried_again(monkeypatch):
    speed, _ = simulate(monkeypatch, NEW_TEXT, lambda position: 0.9 * (position > 500), 0.05)

    assert speed > 1.35


def test_ngrams_take_over_where_the_text_repeats(monkeypatch):
    _, drafted = simulate(monkeypatch, NEW_TEXT[:300] * 4, lambda _: 0.8, 0.1)

    assert drafted["ngram"] > 700 and 150 < drafted["model"] < 500


@pytest.fixture
def start(services):
    """Gives an attention service with a client."""
    with ExitStack() as stack:

        def attention(path, nodes, *flags, **options):
            service = services.attention(path, nodes, *NATIVE, *flags, **options)
            service.client = stack.enter_context(InferenceClient(service.address))
            return service

        yield attention


def drafts_of(service):
    return {source.name: source for source in service.client.status().activity.drafts}


# Both the answers and the guesses are kept to a few tokens, so that some guesses are right.
FEW_TOKENS = {"logit_bias": {7: 24, 8: 23}, "max_tokens": 50, "top_logprobs": 2}
FEW_GUESSES = patched(
    "from attention_service.runner.graph_runner import GraphRunner",
    "draft = GraphRunner.draft",
    "def narrowed(*arguments):",
    "    logits = draft(*arguments)",
    "    logits[:, 7] += 24",
    "    return logits",
    "GraphRunner.draft = narrowed",
)


@pytest.mark.parametrize("variant", mostly_long(PREDICTING, "qwen4exp"))
def test_drafts_change_no_answer(variant, with_block, services, start, rng, tmp_path):
    path = with_block(variant)
    nodes = services.experts(path, [], [])
    stem = rng.integers(1, VOCABULARY, 90).tolist()
    requests = [
        (stem[: 10 * n + 1], FEW_TOKENS | {"temperature": n % 2, "seed": n}) for n in range(9)
    ]
    requests.append((stem, {"max_tokens": 20, "regex": "[a-c]{30}"}))

    def answers(service, workers):
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(lambda r: complete(service.client, r[0], **r[1]).tokens, requests))

    plain = start(path, nodes, "--draft", "off")
    flags = "--draft", "model", "--cache-dir", tmp_path, "--metrics-listen", ":0"
    drafting = start(path, nodes, *flags, "--kv-tokens", 500, wrapper=FEW_GUESSES)
    expected = answers(plain, 1)

    assert answers(drafting, 10) == expected
    assert answers(drafting, 1) == expected
    block = drafts_of(drafting)["model"]
    assert 50 < block.accepted_tokens < block.drafted_tokens
    assert drafting.metrics()["moesplit_accepted_tokens_total"] == block.accepted_tokens
    assert drafts_of(plain)["model"].problem == "--draft is off"
    printed = run("status", "--attention", drafting.address).stdout
    assert f"of {block.drafted_tokens:,} guesses were right" in printed


WITHOUT_BLOCK = patched(
    "from moesplit.weights import prediction_block", "prediction_block.FAMILIES = ()"
)


@pytest.mark.parametrize("split", ["experts", long("width")])
def test_drafts_follow_whether_the_nodes_hold_the_block(split, with_block, services, start):
    path = with_block("glm-4.5")
    flags = "--threads", 1, "--name", "only"
    node = services.expert(path, *flags)
    service = start(path, [node], "--draft", "model", "--split", split)
    expected = complete(service.client, PROMPT, max_tokens=200).tokens
    with_it = settled(service.client, 1).experts

    tokens = []
    for response in service.client.generate(
        PROMPT, max_tokens=200, seed=1, ignore_eos=True, top_logprobs=0
    ):
        tokens += response.tokens
        if node:
            node.process.send_signal(signal.SIGKILL)
            node.process.wait()
            services.expert(path, *flags, listen=node.address, wrapper=WITHOUT_BLOCK)
            node = None

    assert tokens == expected
    service.wait_for_log("gives no drafts, since the expert nodes lack the prediction block")
    assert "lack the prediction block" in drafts_of(service)["model"].problem
    assert complete(service.client, PROMPT, max_tokens=200).tokens == expected
    status = service.client.status()
    assert (status.problem, status.experts) == ("", with_it * 2 // 3)


def test_a_node_lists_the_block_only_to_clients_that_ask_and_keeps_it_with_the_last_layer(
    with_block, services
):
    nodes = services.experts(with_block("glm-4.5"), ["--layers", "0-1"], ["--layers", "2"])

    def listed(node, **options):
        with ExpertClient(node.address) as client:
            description = client.describe(**options)
        assert len(description.capacity.expert_bytes) == len(description.layers)
        return [layer.layer for layer in description.layers]

    assert [listed(node) for node in nodes] == [[1], [2]]
    assert [listed(node, with_prediction=True) for node in nodes] == [[1], [2, LAYERS]]


@pytest.mark.full
def test_the_blocks_experts_are_cached_on_the_device_and_fetched_by_nodes(
    with_block, services, tmp_path
):
    path, source = with_block("glm-4.5"), services.socket()
    flags = "--backend", "torch", "--device", "cpu", "--device-experts", "500K", "--draft", "model"
    attention = services.start("attention", path, "--listen", source, "--accept-nodes", *flags)
    services.start(
        "expert", "--from", source, "--listen", services.socket(), "--cache-dir", tmp_path
    )

    with InferenceClient(services.listening(attention).address) as client:
        settled(client, 1)
        complete(client, PROMPT, max_tokens=20)
        status = client.status(expert_load=True)

    counts = np.frombuffer(status.expert_load.tokens, "<u8").reshape(3, -1)
    assert status.activity.drafts[1].drafted_tokens >= 15
    assert 0 < counts[-1].sum() < 3 * status.activity.drafts[1].drafted_tokens
