"""Steps in two halves, and the choice among ways to run a step."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from attention_service.batch import Limits
from attention_service.runner.tactics import Tactic, Trial
from moesplit import InferenceClient
from tests.support.fleets import NATIVE, connected
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.models.backends import LocalExperts, all_logits, make_runner
from tests.support.models.blocks import ISAS
from tests.support.models.families import LAYERS, ONE_OF_EACH, VOCABULARY

LIMITS = Limits(pages=48, step_tokens=101)
WHOLE, HALVES = Tactic(False, False), Tactic(True, False)


def in_halves(runner, **hooks):
    def step(batch):
        return (
            runner.step_in_halves(batch, 16, **hooks)
            if runner.can_halve(batch)
            else runner.step(batch)
        )

    return SimpleNamespace(step=step)


def logits_of(runner):
    """Cuts fall within sequences and between them."""
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, VOCABULARY, length).tolist() for length in (150, 90, 7)]
    return np.concatenate(all_logits(runner, sequences, [33, 1, 20, 20, 2], rng))


@pytest.mark.parametrize("backend", [ISAS[0], "torch"])
@pytest.mark.parametrize(
    "family", [f if f in ("qwen35moe", "gemma4", "glm-5.2") else long(f) for f in ONE_OF_EACH]
)
def test_halves_give_the_logits_of_a_whole_step(family, backend, tiny_model):
    path = tiny_model(family).gguf
    whole, halved = (make_runner(path, LocalExperts(path), backend, LIMITS) for _ in range(2))

    actual = logits_of(in_halves(halved))

    # torch sums in an order that depends on the shapes.
    np.testing.assert_allclose(actual, logits_of(whole), 0, 2e-4 * (backend == "torch"))


@pytest.mark.parametrize("backend", [ISAS[0], "torch"])
def test_one_half_is_at_the_nodes_whenever_the_other_computes(backend, tiny, rng):
    events = []

    def send(layer, hidden, *_):
        events.append(("send", layer, len(hidden)))
        return SimpleNamespace(receive=lambda sums: events.append(("receive", layer, len(sums))))

    runner = make_runner(tiny.gguf, SimpleNamespace(send=send), backend, LIMITS)

    all_logits(in_halves(runner), [[5] * 21], [21], rng)

    expected = [("send", 0, 11), ("send", 0, 10)]
    for layer in range(LAYERS):
        for rows in 11, 10:
            expected += [("receive", layer, rows), ("send", layer + 1, rows)][
                : 1 + (layer + 1 < LAYERS)
            ]
    assert events == expected


def test_a_node_dies_with_two_exchanges_in_flight_and_a_dropped_step_leaves_none(tiny, services):
    nodes = services.experts(tiny.gguf, [], [], [])
    expected = logits_of(make_runner(tiny.gguf, LocalExperts(tiny.gguf), ISAS[0], LIMITS))
    with connected(tiny.gguf, nodes) as fleet:
        sends = []

        def send(*arguments):
            sends.append(None)
            if len(sends) == 3:
                nodes[0].freeze()
            pending = fleet.send(*arguments)
            if len(sends) == 4:
                nodes[0].process.kill()
            return pending

        def drop():
            raise InterruptedError

        runner = make_runner(tiny.gguf, SimpleNamespace(send=send), ISAS[0], LIMITS)
        np.testing.assert_array_equal(logits_of(in_halves(runner)), expected)
        assert fleet.nodes[0].problem

        runner.use_fleet(fleet)
        runner.interrupt()
        with pytest.raises(InterruptedError):
            logits_of(in_halves(runner, between_layers=drop))
        assert not any(node.link.waited_s for node in fleet.nodes[1:])
        np.testing.assert_array_equal(logits_of(in_halves(runner)), expected)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_prompts_are_halved_unasked_only_where_cores_are_not_shared(tiny, services):
    first, second = (["taskset", "-c", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[:2])
    node = services.expert(tiny.gguf, wrapper=first)
    answers = []
    halved = []
    for core in first, second:
        service = services.attention(
            tiny.gguf, [node], *NATIVE, "--metrics-listen", ":0", wrapper=core
        )
        with InferenceClient(service.address) as client:
            answers.append(complete(client, list(range(200)), max_tokens=5).tokens)
        halved.append(service.metrics()["moesplit_halved_steps_total"])

    assert halved == [0, 1]
    assert answers[0] == answers[1]


def run(trial, costs, steps):
    chosen = []
    for _ in range(steps):
        chosen.append(trial.tactic)
        trial.observe(costs[trial.tactic])
    return chosen


def test_a_trial_keeps_to_the_faster_way_and_notices_a_change():
    trial = Trial([WHOLE, HALVES])

    assert run(trial, {WHOLE: 1.0, HALVES: 0.8}, 2000).count(WHOLE) <= 32
    assert run(trial, {WHOLE: 1.0, HALVES: 1.2}, 6000)[-1000:].count(HALVES) <= 8


def test_a_gain_within_the_noise_changes_nothing():
    assert run(Trial([WHOLE, HALVES]), {WHOLE: 1.0, HALVES: 0.99}, 100)[-1] == WHOLE
