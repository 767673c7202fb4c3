import numpy as np
import pytest

from moesplit import _kernels
from tests.support.blocks import ISAS, oracle_experts, random_weights, relative_error

EXPERTS, TOP_K = 12, 4
MIXES = {
    "floats": (("F32", "F16", "BF16"), 50, 300),
    "Q4_K_M": (("Q4_K", "Q4_K", "Q6_K"), 256, 512),
    "mixed": (("Q6_K", "Q8_0", "Q5_1"), 256, 352),
}


class Layer:
    def __init__(self, rng, mix):
        self.kinds, self.hidden, width = MIXES[mix]
        self.shapes = [(EXPERTS, width, self.hidden)] * 2 + [(EXPERTS, self.hidden, width)]
        pairs = [random_weights(rng, k, *s) for k, s in zip(self.kinds, self.shapes, strict=True)]
        self.data, self.values = zip(*pairs, strict=True)

    def inputs(self, rng, tokens):
        ids = np.array([rng.permutation(EXPERTS)[:TOP_K] for _ in range(tokens)], np.int32)
        x = rng.standard_normal((tokens, self.hidden), np.float32)
        return x, ids, rng.random((tokens, TOP_K), np.float32)

    def run(self, x, ids, weights, isa=ISAS[0], threads=2, dtype=np.float32):
        cpu = _kernels.Cpu(isa, threads, [])
        experts = _kernels.Experts(cpu)
        parts = zip(self.kinds, self.data, self.shapes, strict=True)
        experts.add_layer(
            5, *(_kernels.Matrix(cpu, kind, data, *shape) for kind, data, shape in parts)
        )
        out = np.full(x.shape, np.nan, dtype)
        assert experts.run(5, ids.shape[1], x, ids, weights, dtype == np.float64, out) > 0
        return out


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("tokens", [1, 23])
def test_matches_the_oracle(isa, mix, tokens, rng):
    layer = Layer(rng, mix)
    x, ids, weights = layer.inputs(rng, tokens)

    actual = layer.run(x, ids, weights, isa)

    expected = oracle_experts(x, ids, weights, layer.values, layer.kinds)
    # A last-bit difference in an activation can tip its rounding to int8.
    assert relative_error(actual, expected) < (2e-6 if mix == "floats" else 3e-4)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("mix", MIXES)
def test_the_bits_depend_on_neither_batch_nor_threads(isa, mix, rng):
    layer = Layer(rng, mix)
    x, ids, weights = layer.inputs(rng, 40)

    whole = layer.run(x, ids, weights, isa, threads=1)

    for rows, threads in [(slice(0, 40), 7), (slice(3, 4), 2), (slice(30, 37), 33)]:
        part = layer.run(x[rows], ids[rows], weights[rows], isa, threads)
        np.testing.assert_array_equal(part, whole[rows])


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
