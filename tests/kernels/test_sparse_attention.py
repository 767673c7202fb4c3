"""The indexer's choice of keys, and latent attention over them."""

import logging
from itertools import pairwise

import numpy as np
import pytest
import torch

from attention_service.backends.native import NativeOps
from attention_service.backends.torch.ops import TorchOps
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.ops import Heads
from benchmarks.support.rewrite import rewrite
from moesplit.weights.checkpoint import Checkpoint
from tests.support.models.backends import (
    BACKENDS,
    TRITON,
    Choices,
    LocalExperts,
    file_logits,
    make_backend,
    make_runner,
    run_columns,
)
from tests.support.models.blocks import ISAS, logprob_errors, token_errors
from tests.support.models.families import INDEXED, NEWEST, VOCABULARY, WITH_INDEXER
from tests.support.models.oracles import oracle_sparse
from tests.support.models.tiny import make_tiny

SCALE, HEADS, LATENT, ROTARY, INDEX_HEADS, INDEX_SIZE = 0.2, 3, 40, 6, 11, 36
WIDTHS = [INDEX_HEADS * INDEX_SIZE, INDEX_SIZE, INDEX_HEADS]
WIDTHS += [HEADS * LATENT, HEADS * ROTARY, LATENT, ROTARY]


class Sparse:
    def __init__(self, name, top_k, kv_type="f16", threads=2):
        limits, self.top_k = Limits(32, 700, 8, kv_type=kv_type), top_k
        self.backend = make_backend(name, limits, sum(WIDTHS), threads)
        self.keys = self.backend.ops.new_key_cache(INDEX_SIZE)
        self.latents = self.backend.ops.new_latent_cache(LATENT, ROTARY, sparse=True)

    def step(self, *parts):
        """Each part is a sequence's rows, the range of them to feed, and its pages."""
        batch = StepBatch.pack([Chunk([0] * (b - a), a, pages, 0) for _, a, b, pages in parts])
        x, ops = np.concatenate([rows[a:b] for rows, a, b, _ in parts]), self.backend.ops

        def body(index_q, index_k, weights, q, *rest):
            indexed = Heads(index_q, INDEX_SIZE), Heads(index_k, INDEX_SIZE)
            chosen = ops.choose_keys(*indexed, weights, self.keys, self.top_k)
            heads = map(Heads, rest, (ROTARY, LATENT, ROTARY))
            return ops.latent_attention(q, *heads, self.latents, SCALE, chosen)

        return np.split(run_columns(self.backend, batch, x, WIDTHS, body), batch.seq_starts[1:-1])

    def errors(self, actual, rows):
        """Of each token, with the margin of its choice."""
        columns = np.split(rows, np.cumsum(WIDTHS)[:-1], axis=1)
        expected, margins = oracle_sparse(*columns, self.top_k, SCALE)
        return token_errors(actual, expected), margins


def random_rows(rng, length):
    """Exact in f16, so that a cache of that type loses nothing."""
    return rng.standard_normal((length, sum(WIDTHS))).astype(np.float16).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "top_k", "length", "kv_type"),
    [
        *((name, 270, 600, "f16") for name in BACKENDS),
        *((name, 9, 70, "q8") for name in BACKENDS),
        pytest.param("triton", 9, 20, "f16", marks=TRITON.marks),
        pytest.param("triton", 70, 140, "q8", marks=[*TRITON.marks, pytest.mark.full]),
    ],
)
def test_each_token_attends_to_its_best_keys(name, top_k, length, kv_type, rng):
    sparse, long, short = Sparse(name, top_k, kv_type), *(random_rows(rng, n) for n in (length, 12))
    order = rng.permutation(32).tolist()

    first = sparse.step((long, 0, length - 1, order[1:]), (short, 0, 5, order[:1]))
    second = sparse.step((long, length - 1, length, order[1:]), (short, 5, 12, order[:1]))

    # Sums in f32 can tip only the closest choice. Rounding to q8 moves a score by about 0.1.
    bound, margin = {"f16": (2e-3 if name == "triton" else 1e-5, 1e-3), "q8": (0.03, 0.6)}[kv_type]
    for index, rows in enumerate([long, short]):
        errors, margins = sparse.errors(np.concatenate([first[index], second[index]]), rows)
        assert errors[margins > margin].max() < bound
        assert index or np.mean(margins[top_k:] > margin) > 0.1


@pytest.mark.parametrize("isa", ISAS)
def test_ties_go_to_the_earlier_keys_and_a_nan_still_chooses_valid_ones(isa, rng):
    sparse, rows = Sparse(isa, 9), random_rows(rng, 40)
    rows[:, sum(WIDTHS[:2]) : sum(WIDTHS[:3])] = 0
    faulty = rows.copy()
    faulty[:, sum(WIDTHS[:2])] = np.nan

    for inputs in (rows, faulty):
        assert sparse.errors(sparse.step((inputs, 0, 40, [4, 2]))[0], rows)[0].max() < 1e-5


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_the_bits_depend_on_neither_chunks_nor_threads(isa, kv_type, rng):
    rows, pages = random_rows(rng, 600), list(range(19))
    [expected] = Sparse(isa, 270, kv_type, threads=1).step((rows, 0, 600, pages))
    chunked, edges = Sparse(isa, 270, kv_type, threads=9), [0, 1, 269, 270, 271, 540, 599, 600]

    parts = [chunked.step((rows, a, b, pages[::-1]))[0] for a, b in pairwise(edges)]

    np.testing.assert_array_equal(np.concatenate(parts), expected)


@pytest.mark.parametrize("variant", WITH_INDEXER)
def test_native_code_runs_a_model_as_the_plain_ops_do(variant, tiny_model, rng, monkeypatch):
    """Its f16 keys tip a close choice now and then, so the plain ops are held to its choices."""
    path, ids = tiny_model(variant).gguf, rng.integers(0, VOCABULARY, 250).tolist()
    batch = StepBatch.pack([Chunk(ids, 0, range(8), len(ids), 0, {len(ids) - 1: 1})])
    op = "choose_entries" if variant in NEWEST or variant == "qwen4" else "choose_keys"
    op = "choose_blocks" if variant == "minimax-m3" else op
    native_choice, plain_choice, made, tipped = (
        getattr(NativeOps, op),
        getattr(TorchOps, op),
        [],
        [],
    )

    def remembered(*arguments):
        made.append(native_choice(*arguments))
        return made[-1]

    def held(*arguments):
        chosen = plain_choice(*arguments)
        theirs = native._backend.to_host("", made.pop(0))[0][INDEXED : len(ids)]
        tipped.extend(
            len({*a} - {*b}) for a, b in zip(chosen[INDEXED:].tolist(), theirs, strict=True)
        )
        return torch.cat([chosen[:INDEXED], torch.from_numpy(theirs)])

    monkeypatch.setattr(NativeOps, op, remembered)
    monkeypatch.setattr(TorchOps, op, held)
    native = make_runner(path, experts := Choices(LocalExperts(path)), ISAS[0])

    actual = native.step(batch)

    expected = make_runner(path, Choices(LocalExperts(path), experts), "torch").step(batch)
    assert logprob_errors(actual, expected).max() < 3e-2
    assert max(tipped) <= 2
    assert np.mean(tipped) < 0.05


@pytest.mark.parametrize("variant", ["glm-5.2", "deepseek-v3.2"])
def test_a_file_without_its_indexer_runs_as_plain_mla_which_differs_beyond_top_k(
    variant, tiny_model, tmp_path, rng, caplog
):
    tiny, ids = tiny_model(variant), rng.integers(0, VOCABULARY, 150).tolist()
    indexers = dict.fromkeys(name for name in Checkpoint(tiny.gguf).tensors if "indexer" in name)
    dense = tiny_model(variant, index_topk=len(ids))  # the same weights, choosing every key

    logits = file_logits(rewrite(tiny.gguf, tmp_path / "plain.gguf", {}, indexers), ids, "torch")

    errors = logprob_errors(logits, tiny.logits(ids))
    assert errors[:INDEXED].max() < 5e-4 < 0.1 < np.median(errors[INDEXED:])
    assert logprob_errors(logits, dense.logits(ids)).max() < 5e-4
    [warning] = {record.message for record in caplog.records if record.levelno == logging.WARNING}
    assert f"exact up to {INDEXED} tokens and approximate beyond" in warning


def test_an_early_glm_5_2_file_shares_its_indexers_though_every_layer_has_one(tmp_path, rng):
    kinds = ["full"] * 3 + ["shared"]
    tiny = make_tiny(tmp_path, "glm-5.2", indexer_types=kinds, max_position_embeddings=1 << 20)
    copies = {
        name.replace("blk.0.", "blk.3."): ("F32", tensor.floats())
        for name, tensor in Checkpoint(tiny.gguf).tensors.items()
        if name.startswith("blk.0.indexer")
    }
    path = rewrite(
        tiny.gguf, tmp_path / "early.gguf", {"glm-dsa.attention.indexer.types": None}, copies
    )
    ids = rng.integers(0, VOCABULARY, 100).tolist()

    assert logprob_errors(file_logits(path, ids, "torch"), tiny.logits(ids)).max() < 5e-4
