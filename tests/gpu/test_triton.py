"""The Triton kernels against the plain ops: interpreted, or on a GPU with `make test-gpu`."""

import gc

import numpy as np
import pytest
import torch

from attention_service.backends.torch.cuda_graphs import CudaCapture
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.layers.decoder import Decoder
from attention_service.ops import Heads, RouterSpec
from moesplit import InferenceClient
from tests.support.generating import complete
from tests.support.gpu.recording import RecordingCapture
from tests.support.marks import long
from tests.support.models.backends import (
    KERNEL_DEVICE,
    ON_GPU,
    LocalExperts,
    all_logits,
    make_backend,
    make_runner,
    run_ops,
)
from tests.support.models.blocks import token_errors
from tests.support.models.families import ONE_OF_EACH, VOCABULARY

pytest.importorskip("triton")
pytestmark = pytest.mark.kernels

KINDS = ["qwen3moe", "gpt-oss-whole-bounds", "deepseek-v3"]  # grouped; windows and sinks; latent
TIPPED_ROUTER_ERROR = 0.5  # of a token that took one other expert. Unrelated logits are off by 1.4


def attend_in_steps(name, body, widths, kv_type, seed):
    """Prefill, then a ragged step of decode and prefill, then decode, over shuffled pages."""
    rng, backend = (
        np.random.default_rng(seed),
        make_backend(name, Limits(12, kv_type=kv_type), sum(widths)),
    )
    backend.ops.processors = 6  # some splits then have keys, and some have none
    pages, run, results = [[7, 2, 9, 0, 11], [4, 1], [5]], body(backend.ops, rng), []
    length = 131 if ON_GPU else 67
    for step in (
        [(0, 0, length), (1, 0, 3)],
        [(0, length, 1), (1, 3, 4), (2, 0, 1)],
        [(0, length + 1, 1)],
    ):
        batch = StepBatch.pack([Chunk([0] * n, start, pages[s], 0) for s, start, n in step])
        x = rng.standard_normal((len(batch.token_ids), sum(widths)), np.float32)
        results.append(run_ops(backend, batch, x, lambda x: {"": run(*x.split(widths, 1))})[""])
    return np.concatenate(results)


def assert_like_plain_ops(body, widths, kv_type):
    actual, expected = (
        attend_in_steps(name, body, widths, kv_type, 1) for name in ("triton", "torch")
    )
    assert token_errors(actual, expected).max() < {"f32": 2e-5, "f16": 3e-3, "q8": 6e-3}[kv_type]


def new_capture():
    return CudaCapture(KERNEL_DEVICE) if ON_GPU else RecordingCapture()


def only_replay(monkeypatch):
    """From here on, a step that is not replayed fails."""
    monkeypatch.delattr(Decoder, "__call__")


def vector(ops, rng, size):
    return ops.load_vector(rng.uniform(0.5, 1.5, size).astype(np.float32))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "norm", "pairs", "adjacent", "window", "sinks", "kv_type"),
    [
        (4, 2, 64, None, 32, True, 0, False, "f32"),
        long(7, 1, 40, "head", 20, False, 0, False, "f16"),
        (6, 2, 24, "whole", 6, False, 50, True, "f32"),
        long(2, 2, 136, "head", 8, True, 1, False, "f16"),
        (3, 1, 72, "whole", 36, False, 3, True, "q8"),
    ],
)
def test_norm_rope_cache_and_attention(
    heads, kv_heads, size, norm, pairs, adjacent, window, sinks, kv_type
):
    widths = [heads * size, kv_heads * size, kv_heads * size]
    has_extras = sinks  # those cases also get biases and a gate

    def body(ops, rng):
        norms = [norm and vector(ops, rng, size if norm == "head" else width) for width in widths]
        cache, frequencies = ops.new_cache(kv_heads, size), vector(ops, rng, pairs)
        logits = 3 * vector(ops, rng, heads) if sinks else None
        biases = [vector(ops, rng, width) if has_extras else None for width in widths]

        def run(q, k, v):
            angles = ops.rope_angles(frequencies, 1.1)
            return ops.attention(
                Heads(q, size, norms[0], 0.1, angles, adjacent, biases[0]),
                Heads(k, size, norms[1], 0.1, angles, adjacent, biases[1]),
                Heads(v, size, bias=biases[2]),
                *(cache, size**-0.5, window, logits, q.flip(1) if has_extras else None),
            )

        return run

    assert_like_plain_ops(body, widths, kv_type)


@pytest.mark.parametrize(
    ("heads", "latent", "rotary", "kv_type"),
    [
        (5, 40, 6, "f32"),
        long(65, 16, 4, "f16"),  # more heads than a tile has
        long(3, 168, 16, "q8"),  # two slices, and a last block that is not full
        long(2, 512, 64, "f16"),
        long(20, 512, 64, "f16"),
    ],
)
def test_latent_attention(heads, latent, rotary, kv_type):
    def body(ops, rng):
        cache, norm = ops.new_latent_cache(latent, rotary), vector(ops, rng, latent)
        frequencies = vector(ops, rng, rotary // 2)

        def run(q, rotary_q, latents, rotary_k):
            turn = {"angles": ops.rope_angles(frequencies, 1), "adjacent": True}
            parts = (
                Heads(rotary_q, rotary, **turn),
                Heads(latents, latent, norm, 0.1),
                Heads(rotary_k, rotary, **turn),
            )
            return ops.latent_attention(q, *parts, cache, latent**-0.5)

        return run

    assert_like_plain_ops(body, [heads * latent, heads * rotary, latent, rotary], kv_type)


@pytest.mark.parametrize("adjacent", [False, True])
def test_an_indexers_keys_go_through_a_layer_norm_and_rope_into_its_cache(adjacent, rng):
    x = rng.normal(2, 1, (2, 36)).astype(np.float32)

    def stored(name):
        backend = make_backend(name, Limits(1, kv_type="f32"), 36)
        ops, seeded = backend.ops, np.random.default_rng(1)
        cache, norm, bias = ops.new_key_cache(36), vector(ops, seeded, 36), vector(ops, seeded, 36)

        def body(x):
            angles = ops.rope_angles(vector(ops, seeded, 6), 1.0)
            q = Heads(x, 36, angles=angles, adjacent=adjacent)
            k = Heads(x, 36, norm, 0.1, angles, adjacent, norm_bias=bias)
            ops.choose_keys(q, k, x[:, :1], cache, 9)
            return {"": cache.data}

        return run_ops(backend, StepBatch.pack([Chunk([0, 0], 3, [0], 0)]), x, body)[""]

    np.testing.assert_allclose(stored("triton"), stored("torch"), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "prompt_tokens"),
    [
        ("qwen3moe", 5),
        *(long(f, 5) for f in KINDS[1:]),
        *(long(f, 66) for f in ONE_OF_EACH),
    ],
)
def test_a_whole_model_generates_as_transformers_does(
    family, prompt_tokens, tiny_model, rng, monkeypatch
):
    """The prompt runs eagerly, and decode is replayed."""
    tiny, ids = tiny_model(family), rng.integers(0, VOCABULARY, prompt_tokens).tolist()
    limits, rows = Limits(5, step_tokens=128, sequences=1), []
    runner = make_runner(
        tiny.gguf, LocalExperts(tiny.gguf), "triton", limits, capture=new_capture()
    )

    for turn in range(2 + (prompt_tokens > 5)):
        fresh = ids[len(rows) :]
        writes = {len(fresh) - 1: turn + 1}
        chunk = Chunk(
            fresh, len(rows), [4, 0, 2], len(fresh), turn, writes, preceding=ids[: len(rows)]
        )
        rows += list(runner.step(StepBatch.pack([chunk])).copy())
        ids.append(rows[-1].argmax())
        if turn == 0:
            only_replay(monkeypatch)

    # Weights and cache are f16. In a long prompt that tips a router's tie, which later tokens feel.
    errors = token_errors(np.array(rows), tiny.logits(ids[:-1]))
    assert np.median(errors) < (0.04 if ON_GPU else 0.005)
    assert errors.max() < TIPPED_ROUTER_ERROR
    assert errors[prompt_tokens:].max() < (0.05 if ON_GPU or prompt_tokens > 5 else 0.005)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(f, marks=[pytest.mark.full] * (f != KINDS[0]))
        for f in [*KINDS, "qwen35moe", "deepseek-v3.2"]
    ],
)
def test_replay_equals_eager_and_padding_writes_no_kv(family, tiny_model, monkeypatch):
    path, limits = (
        tiny_model(
            family,
            num_hidden_layers=2,
            **{"full_attention_interval": 2} if family == "qwen35moe" else {},
        ).gguf,
        Limits(4, step_tokens=64, sequences=4),
    )
    runners = [
        make_runner(path, LocalExperts(path), "triton", limits, capture=capture)
        for capture in (None, new_capture())
    ]
    # A bucket with padding, and then a draft that grows into another page.
    steps = [
        [Chunk([7], 31, [2], 1, 0, {0: 1}), Chunk([8, 9], 0, [1], 2, 0, {1: 2})],
        [Chunk([5, 6], 32, [2, 0], 2, 1, {0: 2, 1: 3})],
    ]

    expected = [runners[0].step(StepBatch.pack(chunks)).copy() for chunks in steps]
    only_replay(monkeypatch)

    replayed = [runners[1].step(StepBatch.pack(chunks)).copy() for chunks in steps]

    # The splits differ, which in bf16 can tip a router.
    errors = token_errors(np.concatenate(replayed), np.concatenate(expected))
    assert np.median(errors) < 0.02
    assert errors.max() < (TIPPED_ROUTER_ERROR if ON_GPU else 2e-3)

    written = [p.view(5, 32, -1).any(2).sum(1).tolist() for p in runners[1]._backend.ops.pages]
    assert all(slots == [2, 2, 1, 0, 0] for slots in written)


@pytest.mark.full
def test_a_service_generates_with_the_kernels(services, tiny):
    flags = "--backend", "torch", "--device", KERNEL_DEVICE, "--kv-tokens", 256, "--kv-type", "q8"
    attention = services.attention(
        tiny.gguf, [services.expert(tiny.gguf)], *flags, TRITON_INTERPRET=int(not ON_GPU)
    )

    with InferenceClient(attention.address) as client:
        complete(client, [5, 6, 7], max_tokens=1)
        answer = complete(client, [5, 6, 8], max_tokens=1)

    assert answer.logprobs[0] == pytest.approx(tiny.logprobs([5, 6, 8])[2, answer.ids[0]], abs=0.2)
    assert answer.usage.cached_tokens == 2
    assert "Triton kernels" in attention.log
    assert "cannot capture" not in attention.log


@pytest.mark.skipif(not ON_GPU, reason="needs `make test-gpu`")
def test_on_a_gpu_a_step_waits_only_where_it_must_and_closing_frees_all(tiny, rng, monkeypatch):
    def run():
        runner = make_runner(
            tiny.gguf, LocalExperts(tiny.gguf), "triton", capture=CudaCapture(KERNEL_DEVICE)
        )
        wait = runner._backend.wait

        def allowed_wait():
            torch.cuda.set_sync_debug_mode("default")
            wait()
            torch.cuda.set_sync_debug_mode("error")

        runner._backend.wait = allowed_wait
        try:
            allowed_wait()
            all_logits(runner, [list(range(90))], [1, 80, 1], rng)
        finally:
            del runner._backend.wait
            torch.cuda.set_sync_debug_mode("default")
        runner.close()
        return runner

    def allocated():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        return torch.cuda.memory_allocated()

    before, _closed = allocated(), run()

    assert allocated() == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's numpy
@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_only_finite_values_enter_the_cache(kv_type):
    backend = make_backend("triton", Limits(1, kv_type=kv_type), 32)
    cache, x = backend.ops.new_cache(1, 32), np.float32([[np.nan, np.inf, -1e9, 0] * 8])

    def body(x):
        zeros = Heads(torch.zeros_like(x), 32)
        return {"": backend.ops.attention(zeros, zeros, Heads(x, 32), cache, 1.0, 0, None)}

    actual = run_ops(backend, StepBatch.pack([Chunk([0], 0, [0], 0)]), x, body)[""]

    np.testing.assert_allclose(actual[0], [0, 65504, -65504, 0] * 8, rtol=1e-3)


@pytest.mark.parametrize(
    "spec",
    [
        RouterSpec(60, 4, expert_scales=np.float32(range(1, 61))),
        RouterSpec(160, 6, False, None, 8, 3),
        RouterSpec(30, 7, True, np.float32(range(30)) / -90, 5, 2),
    ],
)
def test_the_router_at_ragged_sizes(spec, rng):
    logits, results = rng.standard_normal((6, spec.experts), np.float32), []
    for backend in (make_backend(name, Limits(1), spec.experts) for name in ("triton", "torch")):
        backend.load(StepBatch.pack([Chunk([0] * 6, 0, [0], 0)]), logits, None)
        x = backend._embedded[:6]
        results.append(backend.ops.route(x, x, backend.ops.load_router(spec))[1])

    assert results[0].ids.tolist() == results[1].ids.tolist()
    np.testing.assert_allclose(results[0].weights.cpu(), results[1].weights, rtol=1e-5)
