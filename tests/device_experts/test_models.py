"""Whole models with experts on the device, and the check at their start."""

import numpy as np
import pytest
import torch

from attention_service.backends.device_experts import streams
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.torch_device import TorchDevice
from attention_service.batch import Limits
from attention_service.memory.expert_memory import ExpertMemory, ExpertSizes
from attention_service.models import check_model
from attention_service.runner.loading import ExpertsWanted, load
from moesplit.weights.checkpoint import Checkpoint
from tests.support.gpu.recording import RecordingCapture
from tests.support.marks import long
from tests.support.models.backends import KERNEL_DEVICE, ON_GPU, LocalExperts, all_logits
from tests.support.models.blocks import token_errors
from tests.support.models.families import ONE_OF_EACH, VOCABULARY

IDS = np.random.default_rng(1).integers(VOCABULARY, size=47).tolist()
CHUNKS = [1, 40, 1, 3, 2]


class Nodes(LocalExperts):
    exchanges = 0

    def send(self, *request):
        self.exchanges += 1
        return super().send(*request)

    def descriptions(self):
        return []

    def spent_ns(self):
        return 0, 0


class RecordingDevice(TorchDevice):
    def start(self, limits, hidden_size):
        backend = TorchBackend(
            super().start(limits, hidden_size).ops, hidden_size, RecordingCapture()
        )
        del backend.buckets[1:]
        return backend


@pytest.fixture
def start(monkeypatch):
    started = []

    def start(tiny, share, streaming="auto", kernels=False, device=TorchDevice, plain_ops=()):
        monkeypatch.setenv("TRITON_INTERPRET", str(int(kernels and not ON_GPU)))
        checkpoint = Checkpoint.open_supported(tiny.gguf)
        sizes = ExpertSizes.of(checkpoint)
        states = 8 * bool(check_model(checkpoint).state_bytes)
        limits = Limits(48, 48, 4, 48, "f32", context=128, states=states)
        memory = ExpertMemory.within(sizes, int(share * sizes.total_bytes), streaming)
        nodes = Nodes(tiny.gguf)
        device = device(str(KERNEL_DEVICE) if kernels else "cpu", 1, plain_ops)
        started.append(load(checkpoint, device, limits, nodes, 0, ExpertsWanted(memory, nodes)))
        return started[-1], nodes

    yield start
    for loaded in started:
        loaded.runner.close()


def assert_agrees_with_transformers(loaded, tiny):
    [logits] = all_logits(loaded.runner, [IDS], CHUNKS, np.random.default_rng(0))
    assert np.median(token_errors(logits, tiny.logits(IDS))) < (2e-2 if ON_GPU else 2e-4)
    assert (token_errors(logits, tiny.logits(IDS)) < 5e-2).mean() > 0.9  # a close choice may tip


@pytest.mark.parametrize(
    ("share", "streaming"), [(0.4, "auto"), long(0, "always"), long(1, "auto")]
)
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_each_family_agrees_with_transformers(family, share, streaming, start, tiny_model):
    loaded, nodes = start(tiny_model(family), share, streaming)

    assert_agrees_with_transformers(loaded, tiny_model(family))

    status = loaded.experts_status()
    assert (status.hits > 0, status.misses > 0) == (share > 0, share < 1)
    assert (status.streamed_bytes > 0) == (nodes.exchanges > 0) == (share < 1)


@pytest.mark.full
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("family", "share"), [("granitemoe", 0.5), long("mixtral", 1), long("gpt-oss", 0.5)]
)
def test_graphs_hold_the_hits_and_follow_the_table(family, share, start, tiny_model, monkeypatch):
    wrong_kernels = pytest.importorskip("tests.support.gpu.wrong_kernels")
    if family == "granitemoe" and not ON_GPU:  # the other kernels would take a minute
        monkeypatch.setattr("attention_service.backends.triton.ops.TritonOps", wrong_kernels.Exact)
    tiny = tiny_model(family, num_hidden_layers=2)
    loaded, nodes = start(
        tiny, share, kernels=True, device=TorchDevice if ON_GPU else RecordingDevice
    )
    cache = loaded.experts.cache
    before = cache.table.copy()
    for _ in range(60):  # as if the text had used just the others
        cache.uses[:] = before < 0
        cache.advance(1 << 30)
        if cache._filling:
            cache._filling.result()
    replays = loaded.runner.replays

    assert_agrees_with_transformers(loaded, tiny)

    assert [check.problem for check in loaded.status().checks if check.problem] == []
    assert loaded.runner.replays == replays + 4
    assert np.array_equal(cache.table, before) == (nodes.exchanges == 0) == (share == 1)


def scaled(ops, monkeypatch):
    total = ops.total
    monkeypatch.setattr(ops, "total", lambda *arguments: 1.05 * total(*arguments))


def forgets_the_nodes(ops, monkeypatch):
    total = ops.total
    monkeypatch.setattr(ops, "total", lambda self, products, _: total(self, products, None))


def does_not_compile(ops, monkeypatch):
    def multiply(*_):
        raise SyntaxError("no such function")

    monkeypatch.setattr(ops, "multiply", multiply)


def only_in_prompts(ops, monkeypatch):
    multiply = ops.multiply

    def wrong(self, products, stack):
        multiply(self, products, stack)
        products.outputs[100:] = torch.nan

    monkeypatch.setattr(ops, "multiply", wrong)


def copies_half(ops, monkeypatch):
    def copy(self, pairs):
        for target, source in pairs:
            target.zero_()[: len(source) // 2] = source[: len(source) // 2]

    monkeypatch.setattr(streams._ImmediateStream, "copy", copy)


def streams_nothing(ops, monkeypatch):
    monkeypatch.setattr(
        "attention_service.backends.device_experts.streaming.Streamer.multiply", lambda *_: None
    )


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (scaled, "is off by 5.0% in a step of 1 token"),
        (forgets_the_nodes, "is off by"),
        (does_not_compile, "SyntaxError: no such function"),
        (only_in_prompts, "a NaN, an infinity or a wrong choice in a step of 48 tokens"),
        (copies_half, "is off by"),
        (streams_nothing, "in a streamed step"),
        (lambda *_: None, "is named by --plain-ops"),
    ],
)
def test_a_fault_is_caught_at_the_start_and_the_nodes_take_over(
    fault, problem, start, tiny, monkeypatch, caplog
):
    ops = pytest.importorskip("attention_service.backends.triton.experts.ops").TritonExpertOps
    wrong_kernels = pytest.importorskip("tests.support.gpu.wrong_kernels")
    monkeypatch.setattr("attention_service.backends.triton.ops.TritonOps", wrong_kernels.Exact)
    fault(ops, monkeypatch)

    loaded, _ = start(tiny, 0.4, kernels=True, plain_ops=["experts"] * ("named" in problem))

    status = loaded.experts_status()
    assert status.problem.startswith("experts:F32 ")
    assert problem in status.problem
    assert status.slots == 0
    assert "the nodes compute all experts" in caplog.text
    assert_agrees_with_transformers(loaded, tiny)
