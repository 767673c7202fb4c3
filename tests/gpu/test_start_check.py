"""The check at the start: what it catches, what it lets pass, and what serves afterwards."""

import json
import math
import sys
from contextlib import contextmanager
from dataclasses import replace

import httpx
import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from attention_service.backends import choose_device
from attention_service.backends.start_check.arguments import find
from attention_service.backends.start_check.check import StartCheck
from attention_service.backends.start_check.comparison import ROUNDED_TOLERANCE
from attention_service.backends.start_check.differences import choice_error, relative_error
from attention_service.backends.start_check.steps import Trials
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.torch.panels import PanelMatrix
from attention_service.backends.torch.states import Recurrence
from attention_service.backends.torch_device import TorchDevice
from attention_service.backends.triton import ops as triton_ops
from attention_service.batch import Limits
from attention_service.layers.decoder import Decoder
from attention_service.models import check_model, load_model
from attention_service.models.opening import open_model
from attention_service.runner import loading
from moesplit import InferenceClient, MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from tests.support.gpu.recording import RecordingCapture
from tests.support.gpu.wrong_kernels import Exact, Rounding, with_fault
from tests.support.marks import long, mostly_long
from tests.support.models.backends import (
    KERNEL_DEVICE,
    ON_GPU,
    LocalExperts,
    all_logits,
    make_runner,
)
from tests.support.models.blocks import token_errors
from tests.support.models.families import ONE_OF_EACH, VOCABULARY
from tests.support.models.prediction import PREDICTING
from tests.support.services import run

UNUSUAL = ["deepseek-v3.2", "qwen35moe"]  # latents and an indexer; recurrences
LIMITS = Limits(pages=48, step_tokens=80, sequences=4, outputs=80, context=128, kv_type="f32")


class RecordingDevice(TorchDevice):
    capture = RecordingCapture

    def start(self, limits, hidden_size):
        ops = super().start(limits, hidden_size).ops
        backend = TorchBackend(ops, hidden_size, self.capture())
        del backend.buckets[1:]  # each takes the interpreter three more passes
        return backend


def start(path, device, limits=LIMITS):
    checkpoint = Checkpoint.open_supported(path)
    if check_model(checkpoint).state_bytes:
        limits = replace(limits, states=8)
    return loading.load(checkpoint, device, limits, LocalExperts(path))


@pytest.fixture
def start_with(tiny_model, monkeypatch):
    """Starts a family on the CPU, with this class in the place of the Triton ops."""

    def started(ops, family="granitemoe", *plain_ops, device=TorchDevice, limits=LIMITS):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(triton_ops, "TritonOps", ops)
        path = tiny_model(family, kind="Q8_0").gguf
        return start(path, device("cpu", 1, plain_ops), limits), path

    return started


def problems(loaded):
    return {check.name: check.problem for check in loaded.status().checks if check.problem}


def assert_right_logits(loaded, path):
    """Against the f32 ops."""
    ids = np.random.default_rng(1).integers(VOCABULARY, size=72).tolist()
    actual, expected = (
        all_logits(runner, [ids], [66, 1, 3, 2], np.random.default_rng(0))[0]
        for runner in (loaded.runner, make_runner(path, LocalExperts(path), "torch"))
    )
    errors = token_errors(actual, expected)
    assert np.median(errors) < 1e-3
    assert errors.max() < 0.02  # the experts round their input to int8, and a code may tip


@pytest.mark.parametrize(
    ("fault", "family", "name", "problem"),
    [
        ("scaled", "granitemoe", "project:Q8_0", "is off by 5."),
        ("nan", "granitemoe", "project:Q8_0", "a NaN"),
        ("only-in-prompts", "granitemoe", "project:Q8_0", "a step of 67 tokens"),
        ("only-in-the-head", "granitemoe", "project:Q8_0", "is off by 200."),
        ("wrong-shape", "granitemoe", "project:Q8_0", "in place of"),
        ("does-not-compile", "granitemoe", "add_norm", "SyntaxError: no such function"),
        ("overwrites-its-input", "granitemoe", "add_norm", "overwrites its input"),
        ("forgets-old-pages", "granitemoe", "attention", "is off by"),
        ("writes-a-stray-slot", "granitemoe", "attention", "is off by"),
        ("takes-a-worse-expert", "granitemoe", "route", "a wrong choice"),
        ("takes-worse-keys", "deepseek-v3.2", "choose_keys", "is off by"),
        ("keeps-no-state", "qwen35moe", "gated_delta", "is off by"),
    ],
)
def test_a_wrong_kernel_is_named_and_replaced(fault, family, name, problem, start_with, caplog):
    loaded, path = start_with(with_fault(fault), family)

    assert problem in problems(loaded)[name]
    assert {each.partition(":")[0] for each in problems(loaded)} == {name.partition(":")[0]}
    assert f"plain path replaces {name}, which" in caplog.text
    assert_right_logits(loaded, path)


def test_only_the_wrong_type_of_matrix_loses_its_kernel(start_with):
    types = set()

    class Watched(with_fault("scaled")):
        def project(self, x, *matrices):
            types.update(matrix.type for matrix in matrices)
            return super().project(x, *matrices)

    loaded, path = start_with(Watched)
    types.clear()
    assert_right_logits(loaded, path)

    assert "F32" in types and "Q8_0" not in types


def test_wrong_attention_also_ends_the_graphs(start_with):
    loaded, path = start_with(with_fault("writes-padding"), device=RecordingDevice)

    assert list(problems(loaded)) == ["attention"]
    assert "plain attention" in loaded.status().eager_reason
    assert loaded.backend.buckets == []
    assert_right_logits(loaded, path)


def test_a_plain_product_runs_within_graphs(start_with):
    limits = replace(LIMITS, sequences=1)

    loaded, path = start_with(with_fault("nan"), device=RecordingDevice, limits=limits)

    assert loaded.status().checks[-1].name == "graphs"
    assert not loaded.status().eager_reason
    assert_right_logits(loaded, path)


@pytest.mark.parametrize("fault", ["skips", "raises"])
def test_a_wrong_replay_makes_steps_eager(fault, start_with):
    class WrongCapture(RecordingCapture):
        @contextmanager
        def __call__(self, warm_up):
            with super().__call__(warm_up) as cut:
                yield lambda: cut() and (lambda: 1 / (fault == "skips"))

    class Device(RecordingDevice):
        capture = WrongCapture

    loaded, path = start_with(Exact, device=Device, limits=replace(LIMITS, sequences=1))

    assert list(problems(loaded)) == ["graphs"]
    assert loaded.status().eager_reason.startswith("a replay ")
    assert_right_logits(loaded, path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("spoils-the-device", r"route has left cpu unusable .*illegal.*--plain-ops F32,route$"),
        ("overwrites-weights", "overwritten weights; start again with --plain-ops all"),
        ("lacks-memory", "there is no room .* --kv-tokens"),
    ],
)
def test_a_fault_without_a_fallback_ends_the_start(fault, message, start_with, monkeypatch):
    monkeypatch.setattr(torch, "ones", torch.ones)  # so that it is put back

    with pytest.raises(MoesplitError, match=message):
        start_with(with_fault(fault), "granitemoe", "F32")


def test_tiles_are_timed_before_the_check_and_a_failure_there_is_survived(
    tiny_model, monkeypatch, caplog
):
    asked = []

    def tune(matrices, device, budget_s):
        asked.append(({matrix.type for matrix in matrices}, budget_s, "checking" in caplog.text))
        raise OSError("no compiler")

    caplog.set_level("INFO")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton_ops, "TritonOps", Exact)
    monkeypatch.setattr("attention_service.backends.triton.tuning.tune", tune)
    checkpoint = Checkpoint.open_supported(tiny_model("granitemoe", kind="Q8_0").gguf)

    loaded = loading.load(checkpoint, TorchDevice("cpu", 1, ["F32"]), LIMITS, None, tune_s=7)

    [(types, budget_s, was_checked)] = asked
    assert "Q8_0" in types and "F32" not in types
    assert (budget_s, was_checked) == (7, False)
    assert "OSError: no compiler" in caplog.text
    assert list(problems(loaded)) == ["project:F32"]


def test_a_kernel_that_plain_ops_names_is_never_run(start_with):
    loaded, path = start_with(with_fault("lacks-memory"), "granitemoe", "route", "q8_0", "graphs")

    assert {"route", "project:Q8_0"} <= set(problems(loaded))
    assert "project:F32" not in problems(loaded)
    assert "--plain-ops" in loaded.status().eager_reason
    assert_right_logits(loaded, path)


def test_without_any_kernel_the_weights_stay_quantised(start_with):
    loaded, path = start_with(None, "granitemoe", "all")

    assert loaded.status().plain_reason == "--plain-ops all is given"
    assert "Q8_0" in {matrix.type for matrix in find(loaded.runner._model, PanelMatrix)}
    assert_right_logits(loaded, path)


def test_plain_ops_refuses_an_unknown_name(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    with pytest.raises(MoesplitError, match=r"'atention' is not all, graphs, .* attention"):
        choose_device("torch", "cpu", 1, ["project:Q4_K+Q6_K", "atention"])


@pytest.mark.parametrize(
    "family",
    [f if f in UNUSUAL else long(f) for f in ONE_OF_EACH],
)
def test_a_gpus_rounding_raises_no_alarm_and_nothing_is_left_behind(family, start_with):
    loaded, _ = start_with(Rounding, family, limits=replace(LIMITS, kv_type="q8"))

    assert problems(loaded) == {}
    assert 1e-3 < max(check.error for check in loaded.status().checks) < ROUNDED_TOLERANCE / 2
    assert not any(pages.any() for pages in loaded.backend.ops.pages)
    for recurrence in find(loaded.runner._model, Recurrence):
        assert not recurrence.matrices.any() and not recurrence.histories.any()


@pytest.mark.parametrize("variant", mostly_long(PREDICTING, "qwen35moe"))
def test_a_prediction_block_is_checked_too(variant, with_block, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton_ops, "TritonOps", Rounding)
    drafts, draft = [], Decoder.draft
    monkeypatch.setattr(Decoder, "draft", lambda *given: drafts.append(draft(*given)) or drafts[-1])
    model = open_model(with_block(variant))
    limits = replace(LIMITS, states=8 * bool(model.footprint.state_bytes))
    backend = RecordingDevice("cpu", 1).start(limits, model.footprint.input_width)
    check = StartCheck(load_model(model.checkpoint, backend.ops), backend, ())

    assert check.check_kernels() is None

    assert drafts and not [each for each in check.finish().checks if each.problem]


def test_experts_that_nearly_tie_may_go_either_way(start_with):
    tipped = []

    class Tipping(Exact):
        def route(self, hidden, logits, *rest):
            """Swaps the last that is chosen with the first that is not, where they are close."""
            hidden, routing = super().route(hidden, logits, *rest)
            top_k = routing.ids.shape[1]
            values, ids = logits.topk(top_k + 1)
            close = (values[:, -2] - values[:, -1]).abs() < 1e-3 * values[:, -1].abs()
            tipped.extend(close.nonzero())
            routing.ids[close, -1] = ids[close, -1].int()
            return hidden, routing

    limits = replace(LIMITS, step_tokens=999, context=999)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("attention_service.backends.start_check.check._INTERPRETED_STEPS", [(999, 1)])
        loaded, _ = start_with(Tipping, limits=limits)

    assert tipped
    assert problems(loaded) == {}


@pytest.mark.kernels
@pytest.mark.parametrize("family", [f if ON_GPU and f in UNUSUAL else long(f) for f in ONE_OF_EACH])
def test_the_real_kernels_raise_no_alarm(family, tiny_model):
    device = (TorchDevice if ON_GPU else RecordingDevice)(str(KERNEL_DEVICE), 1)
    limits = replace(LIMITS, kv_type="f16")

    loaded = start(tiny_model(family, kind="Q8_0").gguf, device, limits)

    assert (problems(loaded), loaded.status().eager_reason) == ({}, "")
    assert {"project:Q8_0", "route", "graphs"} <= {each.name for each in loaded.status().checks}


@pytest.mark.full
def test_a_service_with_a_wrong_kernel_says_so_and_answers_rightly(services, tiny):
    wrapper = [sys.executable, "-m", "tests.support.gpu.wrong_kernels", "forgets-old-pages"]
    flags = "--backend", "torch", "--device", "cpu", "--threads", 1, "--context", 128
    ids = np.random.default_rng(0).integers(VOCABULARY, size=100).tolist()

    node = services.expert(tiny.gguf, "--threads", 1)
    service = services.attention(tiny.gguf, [node], *flags, wrapper=wrapper, TRITON_INTERPRET=1)

    with InferenceClient(service.address) as client:
        responses = client.generate(ids, max_tokens=3, temperature=0, top_logprobs=0)
        tokens = [token for response in responses for token in response.tokens]
    expected = tiny.logprobs(ids + [token.id for token in tokens])[-4:-1]
    assert [token.id for token in tokens] == expected.argmax(1).tolist()
    assert [token.logprob for token in tokens] == pytest.approx(expected.max(1), abs=0.02)
    words = "the slower, plain path replaces attention, which is off by"
    assert words in service.log
    assert "plain path replaces attention" in run("status", "--attention", service.address).stdout
    shown = json.loads(run("status", "--attention", service.address, "--json").stdout)["device"]
    assert [each["name"] for each in shown["checks"] if each["problem"]] == ["attention"]
    reply = httpx.get(f"{services.gateway(service.address).address}/status", trust_env=False)
    assert reply.json()["attention_services"][0]["status"]["device"] == shown


@pytest.mark.parametrize("pages", [1, 2, 5, 10_000])
@pytest.mark.parametrize(
    ("context", "step_tokens", "states"), [(2, 1, 0), (40, 7, 3), (9999, 512, 99)]
)
def test_the_steps_fit_any_limits(pages, context, step_tokens, states):
    context = min(context, 32 * pages)
    most = min(step_tokens, 64)
    trials = Trials(Limits(pages, step_tokens, most, most, context=context, states=states))

    for tokens in (1, 2, 3, 63, 301):
        batch = trials.batch(tokens, tokens)

        sequences = np.repeat(np.arange(len(batch.page_table)), np.diff(batch.seq_starts))
        written = batch.page_table[sequences, batch.positions // 32]
        assert 0 < len(batch.token_ids) <= step_tokens and len(batch.output_rows) <= most
        assert batch.positions.min() >= 0 and batch.positions.max() < context
        assert set(written) <= set(trials.pages) <= set(range(pages))
        assert len(set(written * 32 + batch.positions % 32)) == len(written)
        assert batch.state_writes.max() < states
    assert pages - 1 in trials.pages


def test_one_wrong_value_among_many_counts_but_a_large_rows_rounding_does_not():
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(100_000, 64, generator=generator)
    weights[::1000] *= 30
    x = torch.randn(3, 64, generator=generator)
    exact, rounded = x @ weights.T, x.bfloat16().float() @ weights.bfloat16().float().T
    assert relative_error(rounded, exact) < ROUNDED_TOLERANCE

    rounded[1, -1] += 3 * exact.std()

    assert ROUNDED_TOLERANCE < relative_error(rounded, exact) < math.inf


@pytest.mark.parametrize(
    ("chosen", "passes"),
    [
        ([0, 1], True),
        ([2, 0], True),
        ([1, 2], False),
        ([0, 0], False),
        ([0, 4], False),
        ([0, 9], False),
    ],
)
def test_a_choice_of_keys_is_judged_by_their_scores(chosen, passes):
    scores = torch.tensor([[3, 1, 0.999, -2, -math.inf]])

    assert (choice_error(torch.tensor([chosen]), scores) < ROUNDED_TOLERANCE) == passes
