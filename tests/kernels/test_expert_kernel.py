import math
import os

import gguf
import ml_dtypes
import numpy as np
import pytest

from benchmarks.support.stored_layers import stored_layer
from moesplit import ExpertClient, _kernels
from moesplit.host.cpu import Cpu
from moesplit.wire.exchange import BF16, F32, F64, INT8_BLOCKS
from tests.support.models.blocks import (
    ISAS,
    agrees_with_the_expert_oracle,
    oracle_experts,
    random_biases,
    random_weights,
    relative_error,
    rounded,
)

EXPERTS, TOP_K = 12, 4
MIXES = {
    "floats": (("F32", "F16", "BF16"), 50, 300),
    "Q4_K_M": (("Q4_K", "Q4_K", "Q6_K"), 256, 512),
    "mixed": (("Q6_K", "Q8_0", "Q5_1"), 256, 352),
    "grids": (("IQ1_M", "IQ2_XXS", "IQ3_S"), 768, 256),
    "biased": (("F32", "F16", "BF16"), 50, 300),
    "gpt-oss": (("MXFP4", "MXFP4", "IQ4_NL"), 96, 2880),
}


class Layer:
    def __init__(self, rng, mix):
        self.kinds, self.hidden, width = MIXES[mix]
        self.shapes = [(EXPERTS, width, self.hidden)] * 2 + [(EXPERTS, self.hidden, width)]
        pairs = [random_weights(rng, k, *s) for k, s in zip(self.kinds, self.shapes, strict=True)]
        self.data, self.values = zip(*pairs, strict=True)
        self.biases = random_biases(rng, self.shapes) if mix in ("biased", "gpt-oss") else []

    def inputs(self, rng, tokens):
        ids = np.array([rng.permutation(EXPERTS)[:TOP_K] for _ in range(tokens)], np.int32)
        x = rng.standard_normal((tokens, self.hidden), np.float32)
        return x, ids, rng.random((tokens, TOP_K), np.float32)

    def start(self, isa=ISAS[0], threads=2):
        cpu = Cpu.start(threads, isa)
        cache = stored_layer(cpu, self.kinds, self.data, self.biases)
        return cache, _kernels.Experts(cpu.native, {5: cache})

    def run(
        self,
        x,
        ids,
        weights,
        isa=ISAS[0],
        threads=2,
        dtype=np.float32,
        strip=(0, 1),
        resident=range(EXPERTS),
    ):
        cache, experts = self.start(isa, threads)
        cache.reset(*strip)
        cache.load(resident)
        return compute(experts, x, ids, weights, dtype, strip)


def compute(experts, x, ids, weights, dtype=np.float32, strip=(0, 1)):
    out = np.full(x.shape, np.nan, dtype)
    sum_dtype = F64 if dtype == np.float64 else F32
    assert experts.run(out, 5, ids.shape[1], ids, weights, x, F32, sum_dtype, *strip) > 0
    return out


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("tokens", [1, 23])
def test_matches_the_oracle(isa, mix, tokens, rng):
    layer = Layer(rng, mix)
    x, ids, weights = layer.inputs(rng, tokens)

    actual = layer.run(x, ids, weights, isa)

    expected = oracle_experts(x, ids, weights, layer.values, layer.kinds, layer.biases)
    assert agrees_with_the_expert_oracle(actual, expected)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("mix", MIXES)
def test_the_bits_depend_on_neither_batch_nor_threads(isa, mix, rng):
    layer = Layer(rng, mix)
    x, ids, weights = layer.inputs(rng, 40)

    whole = layer.run(x, ids, weights, isa, threads=1)

    for rows, threads in [(slice(0, 40), 7), (slice(3, 4), 2), (slice(30, 37), 33)]:
        part = layer.run(x[rows], ids[rows], weights[rows], isa, threads)
        np.testing.assert_array_equal(part, whole[rows])


@pytest.mark.parametrize("mix", MIXES)
def test_experts_read_from_the_file_give_the_same_bits(mix, rng):
    layer = Layer(rng, mix)
    inputs = layer.inputs(rng, 30)

    expected = layer.run(*inputs)

    for resident in ([], range(0, EXPERTS, 2)):
        np.testing.assert_array_equal(layer.run(*inputs, threads=3, resident=resident), expected)


@pytest.mark.parametrize("strip", [(0, 1), (1, 3)])
def test_loading_and_evicting_in_any_order_changes_no_bit(strip, rng):
    layer = Layer(rng, "mixed")
    inputs, (cache, experts) = layer.inputs(rng, 30), layer.start()
    expected, resident = compute(experts, *inputs, strip=strip), set()
    cache.reset(*strip)

    for _ in range(20):
        cache.load(loaded := rng.integers(0, EXPERTS, 4).tolist())
        for expert in (evicted := rng.integers(0, EXPERTS, 3).tolist()):
            cache.evict(expert)
        resident, reads = (resident | set(loaded)) - set(evicted), experts.experts_from_file

        np.testing.assert_array_equal(compute(experts, *inputs, strip=strip), expected)
        assert experts.experts_from_file - reads == EXPERTS - len(resident)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("strips", [2, 3, 5])
def test_strips_add_up_to_the_whole_and_share_its_memory_evenly(mix, strips, rng):
    layer = Layer(rng, mix)
    inputs, (cache, _) = layer.inputs(rng, 9), layer.start()

    parts = [
        layer.run(*inputs, strip=(s, strips), resident=range(0, EXPERTS, 2)) for s in range(strips)
    ]

    assert relative_error(sum(parts), layer.run(*inputs)) < 1e-6
    sizes = {
        sum(cache.nbytes(expert, s, strips) for expert in range(strips)) for s in range(strips)
    }
    assert sizes == {cache.nbytes(0, 0, 1)}


def test_the_compact_wire_rounds_states_to_int8_blocks_and_sums_to_bf16(rng):
    layer = Layer(rng, "floats")  # whose 50 values are not whole blocks
    (x, ids, weights), (_, experts) = layer.inputs(rng, 7), layer.start()
    x[0] *= 1e6  # beyond f16
    packed, out = np.empty((7, 2 * 36), np.uint8), np.empty(x.shape, np.uint16)

    _kernels.pack_blocks(x, layer.hidden, packed)
    experts.run(out, 5, TOP_K, ids, weights, packed, INT8_BLOCKS, BF16, 0, 1)

    blocks = packed.view([("scale", "<f4"), ("values", "i1", 32)])
    sent = (blocks["scale"][..., None] * blocks["values"]).reshape(7, 64)
    np.testing.assert_allclose(sent, rounded(np.pad(x, [(0, 0), (0, 14)]), "Q8_0"), rtol=1e-6)
    expected = compute(experts, sent[:, :50].copy(), ids, weights).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(out, expected.view(np.uint16))


def test_wide_partial_sums_add_up_to_the_same_bits(rng):
    layer = Layer(rng, "Q4_K_M")
    x, ids, weights = layer.inputs(rng, 20)

    parts = [
        layer.run(x, np.where(ids % 3 == n, ids, -1), weights, dtype=np.float64) for n in range(3)
    ]

    np.testing.assert_array_equal(sum(parts).astype(np.float32), layer.run(x, ids, weights))


def test_one_expert_can_take_every_slot_and_none_can_take_any(rng):
    layer = Layer(rng, "floats")
    x, ids, weights = layer.inputs(rng, 300)
    ids[:] = 7

    actual = layer.run(x, ids, weights, threads=3)

    assert relative_error(actual, oracle_experts(x, ids, weights, layer.values)) < 2e-6
    assert not layer.run(x, np.full_like(ids, -1), weights).any()


@pytest.mark.parametrize("isa", ISAS)
def test_a_nan_stays_in_its_token(isa, rng):
    layer = Layer(rng, "Q4_K_M")
    x, ids, weights = layer.inputs(rng, 12)
    clean = layer.run(x, ids, weights, isa)
    x[4, 100] = np.nan

    actual = layer.run(x, ids, weights, isa)

    assert np.isnan(actual[4]).all()
    np.testing.assert_array_equal(np.delete(actual, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.full
def test_a_tensor_beyond_4_gib_is_read_to_its_end(services, tmp_path, rng):
    """A sparse file, in which only the first and the last expert are not zero."""
    experts, size, path = 258, 2048, tmp_path / "large.gguf"
    kinds = {"gate": "F32", "up": "IQ1_S", "down": "Q2_K"}
    parts = {role: random_weights(rng, kind, 2, size, size) for role, kind in kinds.items()}
    writer = gguf.GGUFWriter(path, "granitemoe")
    writer.add_block_count(1)
    writer.add_expert_count(experts)
    writer.add_embedding_length(size)
    for role, (data, _) in parts.items():
        shape, kind = (experts, *data.shape[1:]), gguf.GGMLQuantizationType[kinds[role]]
        writer.add_tensor_info(
            f"blk.0.ffn_{role}_exps.weight", shape, data.dtype, math.prod(shape), kind
        )
    writer.add_tensor_info(
        "blk.0.ffn_gate_inp.weight", (experts, size), np.float32, experts * size * 4
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    [file] = writer.fout
    file.seek(-file.tell() % 32, os.SEEK_CUR)
    for data, _ in parts.values():
        file.write(data[0])
        file.seek((experts - 2) * data[0].nbytes, os.SEEK_CUR)
        file.write(data[1])
    file.write(bytes(experts * size * 4))
    writer.close()
    x, weights = rng.standard_normal((2, size), np.float32), np.ones((2, 1), np.float32)

    with ExpertClient(services.expert(path).address) as client:
        actual = client.exchange(0, x, [[0], [experts - 1]], weights)

    values = [values for _, values in parts.values()]
    expected = oracle_experts(x, np.array([[0], [1]]), weights, values, list(kinds.values()))
    assert (experts - 1) * parts["gate"][0][0].nbytes > 4 << 30
    assert relative_error(actual, expected) < 1e-3
