"""The experts' ops against f64 on what `gguf` reads from the file: plain, and Triton's."""

import numpy as np
import pytest
import torch

from attention_service.backends.device_experts.split import Source
from attention_service.backends.device_experts.streams import transfers_for
from attention_service.backends.torch.experts import NodeSums, PlainExpertOps
from attention_service.ops import Routing
from tests.support.device_experts.parts import (
    ExactNodes,
    device_experts,
    random_routing,
    write_experts,
)
from tests.support.marks import long
from tests.support.models.backends import KERNEL_DEVICE, ON_GPU, TRITON
from tests.support.models.blocks import TYPES, block_size

ONE_OF_EACH_LAYOUT = ["F16", "Q5_1", "Q4_K", "IQ2_XS"]
TOKENS = {"matvec": 1, "grouped": 5, "large tiles": 150}


def ops_named(name):
    if name == "plain":
        return PlainExpertOps()
    pytest.importorskip("triton")
    from attention_service.backends.triton.experts.ops import TritonExpertOps

    return TritonExpertOps()


def loaded(file, ops, share, streaming="never"):
    parts = {"ops": ops_named(ops), "transfers": transfers_for(KERNEL_DEVICE)}
    return device_experts(file.checkpoint, ExactNodes(file), share, streaming, **parts)


def inputs(rng, experts, tokens):
    stack = experts.cache.stacks[0]
    shape = tokens, stack.form.gate.columns, len(stack.slots), experts.top_k
    arrays = random_routing(rng, *shape, popularity=3 * (np.arange(len(stack.slots)) == 0))
    hidden, ids, weights = (torch.from_numpy(array).to(KERNEL_DEVICE) for array in arrays)
    return arrays, hidden, Routing(ids, weights)


def assert_close(actual, expected):
    """On a GPU, both factors of two products in a row may have eight bits."""
    bound = (2e-2 if ON_GPU else 1e-4) * np.linalg.norm(expected, axis=1)
    assert (np.linalg.norm(actual.cpu().numpy() - expected, axis=1) <= bound).all()


def assert_cached_sums(file, ops, tokens, rng):
    experts = loaded(file, ops, share=0.7)
    (states, ids, weights), hidden, routing = inputs(rng, experts, tokens)

    sums = experts.total(experts.multiply(0, hidden, routing), None)

    hits = np.where(experts.cache.table[0][ids] >= 0, ids, -1)
    assert (hits >= 0).any()
    assert_close(sums, file.sums(0, states, hits, weights))


@pytest.mark.parametrize("kind", TYPES)
def test_the_plain_ops_take_every_type(kind, tmp_path, rng):
    file = write_experts(tmp_path / "model.gguf", [[kind] * 3], 256, 256, experts=3)

    assert_cached_sums(file, "plain", 5, rng)


@pytest.mark.kernels
@pytest.mark.parametrize("kernel", ["matvec", "grouped"])
@pytest.mark.parametrize("kind", [k if k in ONE_OF_EACH_LAYOUT else long(k) for k in TYPES])
def test_the_kernels_take_every_type(kind, kernel, tmp_path, rng):
    size = block_size(kind)
    hidden, width = {1: (75, 40), 32: (160, 96)}.get(size, (2 * size, size))
    file = write_experts(tmp_path / "model.gguf", [[kind] * 3], hidden, width, experts=3)

    assert_cached_sums(file, "triton", TOKENS[kernel], rng)


@pytest.mark.parametrize("ops", ["plain", TRITON])
@pytest.mark.parametrize("kernel", TOKENS)
@pytest.mark.parametrize("family", ["qwen3moe", "gpt-oss", "gemma4"])
def test_each_activation_with_its_biases_and_three_types(family, kernel, ops, tmp_path, rng):
    types = [["MXFP4", "BF16", "Q8_0"]]
    file = write_experts(tmp_path / "model.gguf", types, 96, 64, 5, top_k=3, family=family)

    assert_cached_sums(file, ops, TOKENS[kernel], rng)


@pytest.mark.parametrize("ops", ["plain", TRITON])
def test_several_tokens_that_are_not_sorted_each_get_their_own_sum(ops, tmp_path, rng):
    file = write_experts(tmp_path / "model.gguf", [["Q8_0"] * 3], experts=16)

    assert_cached_sums(file, ops, 4, rng)


@pytest.mark.parametrize("ops", ["plain", TRITON])
@pytest.mark.parametrize(("tokens", "share"), [(0, 0.3), (1, 0), (600, 0.3)])
def test_the_cache_the_buffers_and_the_nodes_add_up(file, tokens, share, ops, rng):
    """600 tokens have more pairs than are sorted at a time, and an expert with many tiles."""
    experts = loaded(file, ops, share, "always")
    (states, ids, weights), hidden, routing = inputs(rng, experts, tokens)
    values = experts.transfers.new_pinned(hidden.nbytes).view(torch.float32).view_as(hidden)
    values.numpy()[:] = file.sums(0, states, np.where(ids == 7, ids, -1), weights)[::-1]
    rows = experts.transfers.new_pinned(4 * tokens).view(torch.int32)
    rows.numpy()[:] = np.where((ids == 7).any(1), np.arange(tokens)[::-1], -1)
    values[rows.flip(0) < 0] = torch.nan
    node_sums = NodeSums(values, rows)

    products = experts.ops.start(hidden, routing, 8, in_parts=True)
    experts.ops.multiply(products, experts.cache.stacks[0])
    for group in np.array_split(np.flatnonzero(experts.cache.table[0, :7] < 0), 3):
        experts.streamer.multiply(products, experts.streamer.fetch(0, group, Source.FILE))

    assert_close(experts.ops.total(products, node_sums), file.sums(0, states, ids, weights))
