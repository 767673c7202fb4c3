import gc
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attention_service.backends.base import CaptureError
from attention_service.backends.start_check.arguments import find
from attention_service.batch import Chunk, Limits, StepBatch
from moesplit.weights.checkpoint import Checkpoint
from tests.support.gpu.recording import HostRead, RecordingCapture
from tests.support.marks import long
from tests.support.models.backends import LocalExperts, all_logits, make_runner
from tests.support.models.families import LAYERS, ONE_OF_EACH, VOCABULARY

LIMITS = Limits(pages=48, step_tokens=64, sequences=8)


class CountingFleet:
    def __init__(self, fleet):
        self.rows, self._fleet = [], fleet

    def send(self, layer, hidden, ids, weights):
        self.rows.append(len(hidden))
        return self._fleet.send(layer, hidden, ids, weights)


def uneven_sequences(rng):
    """As they end, steps shrink through every bucket, with and without padding."""
    return [rng.integers(0, VOCABULARY, length).tolist() for length in (70, 40, 36, 9, 5, 3)]


@pytest.mark.parametrize(
    "family",
    [f if f in ("qwen35moe", "gpt-oss-whole-bounds") else long(f) for f in ONE_OF_EACH],
)
def test_replay_equals_eager_as_sequences_grow(family, tiny_model, rng):
    path, capture = tiny_model(family).gguf, RecordingCapture()
    fleet, sequences = CountingFleet(LocalExperts(path)), uneven_sequences(rng)
    eager = all_logits(make_runner(path, LocalExperts(path), "torch", LIMITS), sequences, [1], rng)
    runner = make_runner(path, fleet, "torch", LIMITS, capture=capture)

    replayed = all_logits(runner, sequences, [1], rng)

    for actual, expected in zip(replayed, eager, strict=True):
        # Padding changes the shapes, and with them the order in which torch sums.
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert runner.replays == max(map(len, sequences))  # every step
    assert capture.captures == 4  # one for each of 8, 4, 2 and 1 tokens, and none later
    layers = len(Checkpoint(path).moe_layers)
    assert sum(fleet.rows) == layers * sum(map(len, sequences))  # padding reached no expert


def test_the_shared_expert_is_computed_while_the_exchange_is_in_flight(tiny_model):
    path, events = tiny_model("qwen2moe").gguf, []
    pending = SimpleNamespace(receive=lambda _: events.append("receive"))
    fleet = SimpleNamespace(send=lambda *_: events.append("send") or pending)
    runner = make_runner(path, fleet, "torch", LIMITS)
    activate = runner._backend.ops.activate
    runner._backend.ops.activate = lambda *x: events.append("shared") or activate(*x)

    runner.step(StepBatch.pack([Chunk([1, 2], 0, [0], 1)]))

    assert events == ["send", "shared", "receive"] * LAYERS


def test_replayed_decode_and_eager_prefill_share_the_cache(tiny, fleet_for, rng):
    runner = make_runner(
        tiny.gguf, fleet_for(tiny.gguf), "torch", LIMITS, capture=RecordingCapture()
    )
    sequences = uneven_sequences(rng)[:3]

    results = all_logits(runner, sequences, [1] * 10 + [5], rng)

    for actual, ids in zip(results, sequences, strict=True):
        np.testing.assert_allclose(actual, tiny.logits(ids), atol=2e-4)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0] > 0),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
    ],
)
def test_the_recording_capture_fails_on_a_host_read(read):
    x = torch.ones(3)

    with pytest.raises(HostRead), RecordingCapture()(lambda: None):
        read(x)


def test_the_recording_capture_freezes_addresses_and_python_values():
    state = {"x": torch.ones(2), "factor": 2}
    static = state["x"]
    with RecordingCapture()(lambda: None) as cut:
        y = state["x"] * state["factor"]
        replay = cut()
    assert y.isnan().all()
    state.update(x=torch.zeros(2), factor=10)
    static.fill_(4)

    replay()

    assert y.tolist() == [8, 8]


def test_a_failed_capture_is_logged_and_steps_run_eagerly(tiny, fleet_for, rng, caplog):
    @contextmanager
    def failing(warm_up):
        yield lambda: None
        raise CaptureError("no graphs today")

    runner = make_runner(tiny.gguf, fleet_for(tiny.gguf), "torch", LIMITS, capture=failing)

    [logits] = all_logits(runner, [[5, 6, 7]], [1], rng)

    np.testing.assert_allclose(logits, tiny.logits([5, 6, 7]), atol=1e-4)
    assert "no graphs today" in caplog.text


def test_closing_frees_the_weights_and_the_graphs(tiny, fleet_for):
    runner = make_runner(
        tiny.gguf, fleet_for(tiny.gguf), "torch", LIMITS, capture=RecordingCapture()
    )
    attention = runner._model.stack.blocks[0][0]
    held = [
        weakref.ref(t)
        for t in (attention.cache[0].data, attention.output.matrix, runner._backend._embedded)
    ]
    del attention

    runner.close()
    gc.collect()

    assert [ref() for ref in held] == [None] * 3


def test_a_closed_torch_backend_holds_no_tensor(tiny, rng):
    runner = make_runner(tiny.gguf, LocalExperts(tiny.gguf), "torch")
    all_logits(runner, [[5] * 3], [3], rng)

    runner.close()

    assert not find(list(vars(runner._backend).values()), torch.Tensor)
