"""Window pages under the kernels and graphs, and halves with experts on the device."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton")

from attention_service.backends.torch_device import TorchDevice
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import load_model
from attention_service.runner.graph_runner import GraphRunner
from moesplit.weights.checkpoint import Checkpoint
from tests.engine.test_overlap import LIMITS, in_halves, logits_of
from tests.gpu.test_start_check import RecordingDevice, problems, start
from tests.gpu.test_triton import TIPPED_ROUTER_ERROR, new_capture
from tests.support.device_experts.parts import device_experts
from tests.support.models.backends import (
    KERNEL_DEVICE,
    ON_GPU,
    LocalExperts,
    make_backend,
    make_runner,
)
from tests.support.models.blocks import token_errors


@pytest.mark.full
@pytest.mark.kernels
def test_window_pages_pass_the_start_check(tiny_model):
    device = (TorchDevice if ON_GPU else RecordingDevice)(str(KERNEL_DEVICE), 1)
    limits = Limits(
        48, step_tokens=12, sequences=4, outputs=12, context=128, window_pages=6, window=64
    )

    loaded = start(tiny_model("gemma4", kind="Q8_0").gguf, device, limits)

    assert (problems(loaded), loaded.status().eager_reason) == ({}, "")
    assert loaded.backend.ops.window_pages
    assert not any(pages.any() for pages in loaded.backend.ops.window_pages)


@pytest.mark.full
@pytest.mark.kernels
def test_a_replay_uses_the_window_pages_and_padding_writes_none(tiny_model):
    path = tiny_model("gemma4").gguf
    limits = Limits(9, step_tokens=8, sequences=4, window_pages=3, window=64)
    plain = make_runner(path, LocalExperts(path), "torch", replace(limits, window_pages=0))
    runner = make_runner(path, LocalExperts(path), "triton", limits, capture=new_capture())
    steps = [
        [Chunk([7], 31, [8], 1, window_pages=[2]), Chunk([8, 9], 0, [5], 2, window_pages=[1])],
        [Chunk([5, 6], 32, [8, 7], 2, window_pages=[2, 0])],
    ]

    for chunks in steps:
        expected = plain.step(StepBatch.pack([replace(c, window_pages=()) for c in chunks]))
        errors = token_errors(runner.step(StepBatch.pack(chunks)), expected)
        assert np.median(errors) < 0.04 and errors.max() < TIPPED_ROUTER_ERROR

    assert runner.replays == 2
    written = [p.view(4, 32, -1).any(2).sum(1).tolist() for p in runner._backend.ops.window_pages]
    assert written and all(slots == [2, 2, 1, 0] for slots in written)


def test_halves_with_experts_on_the_device_give_the_logits_of_a_whole_step(tiny):
    def run(wrap):
        checkpoint, nodes = Checkpoint.open_supported(tiny.gguf), LocalExperts(tiny.gguf)
        nodes.spent_ns = lambda: (0, 0)
        experts = device_experts(checkpoint, nodes, 0.5)
        backend = make_backend("torch", LIMITS, checkpoint.size("embedding_length"))
        runner = GraphRunner(load_model(checkpoint, backend.ops), backend, nodes, experts)
        return logits_of(wrap(runner)), experts

    (actual, halved), (expected, whole) = run(in_halves), run(lambda runner: runner)

    np.testing.assert_allclose(actual, expected, 0, 2e-4)
    assert halved._second_misses.hits and halved._second_misses.misses
    assert halved.status().hits == whole.status().hits
    np.testing.assert_array_equal(halved.cache.uses, whole.cache.uses)
