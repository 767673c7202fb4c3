import numpy as np
import pytest

from moesplit import _kernels
from moesplit.host.cpu import Cpu, grid_of
from moesplit.weights.tensor_types import dequantize
from tests.support.models.backends import one_sequence
from tests.support.models.blocks import (
    ISAS,
    TYPES,
    block_size,
    oracle_matmul,
    random_weights,
    relative_error,
)

every_kernel = pytest.mark.parametrize(("isa", "kind"), [(i, k) for i in ISAS for k in TYPES])


def matmul(x, *parts, isa=ISAS[0], threads=2):
    """Each part is a type and the bytes of a matrix."""
    cpu = Cpu.start(threads, isa)
    graph, batch = _kernels.Graph(cpu.native, len(x), 1, 64), one_sequence(len(x))
    matrices = [cpu.matrix(kind, data, len(data), x.shape[1]) for kind, data in parts]
    inputs = graph.empty(x.shape[1], False)
    outputs = graph.project(inputs, matrices)
    graph.view(inputs)[:] = x
    graph.load(
        batch.positions,
        batch.seq_starts,
        batch.page_table,
        batch.output_rows,
        batch.state_reads,
        batch.state_writes,
    )
    graph.cut()()
    results = [graph.view(output).copy() for output in outputs]
    return results if len(parts) > 1 else results[0]


def ragged_columns(kind):
    size = block_size(kind)
    return {1: [37], 32: [32, 1408, 2880]}.get(size, [size, 5 * size])


@every_kernel
def test_matches_the_oracle_on_ragged_shapes(isa, kind, rng):
    for columns in ragged_columns(kind):
        data, weights = random_weights(rng, kind, 69, columns)
        x = rng.standard_normal((17, columns), np.float32)

        actual = matmul(x, (kind, data), isa=isa)

        # Both round activations alike; only summation order differs.
        assert relative_error(actual, oracle_matmul(x, weights, kind)) < 2e-6


@every_kernel
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(isa, kind, rng):
    data, _ = random_weights(rng, kind, 69, 512)
    x = rng.standard_normal((150, 512), np.float32)

    whole = matmul(x, (kind, data), isa=isa, threads=5)

    for count in range(1, 15):
        part = matmul(x[20 : 20 + count], (kind, data), isa=isa, threads=1)
        np.testing.assert_array_equal(part, whole[20 : 20 + count])


@every_kernel
def test_extreme_activations_neither_overflow_nor_spread(isa, kind, rng):
    data, weights = random_weights(rng, kind, 32, 512)
    x = np.zeros((7, 512), np.float32)
    x[0] = np.where(rng.random(512) < 0.05, 1e4, 1e-3)
    x[1], x[2] = np.sign(weights[0]), -1  # the largest integer sums
    x[4:] = rng.standard_normal((3, 512))
    x[4, 300], x[5, 7] = np.nan, np.inf

    actual = matmul(x, (kind, data), isa=isa)

    for token in (0, 1, 2, 6):
        assert relative_error(actual[token], oracle_matmul(x[[token]], weights, kind)[0]) < 1e-5
    assert not actual[3].any()
    assert not np.isfinite(actual[4:6]).any()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("kind", "first", "end"), [("Q8_0", 2, 34), ("Q6_K", 0, 192), ("Q5_K", 16, 176)]
)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_do_not_saturate(isa, kind, first, end, byte, rng):
    data, _ = random_weights(rng, kind, 32, block_size(kind))
    data[:, first:end] = byte
    x = np.array([[1], [-1]], np.float32).repeat(block_size(kind), axis=1)
    weights = dequantize(data, kind)

    actual = matmul(x, (kind, data), isa=isa)

    np.testing.assert_allclose(actual, oracle_matmul(x, weights, kind), rtol=1e-4, atol=1e-5)


@every_kernel
def test_embedding_rows_are_exactly_what_gguf_reads(isa, kind, rng, tmp_path):
    columns = ragged_columns(kind)[-1]
    data, values = random_weights(rng, kind, 50, columns)
    (tmp_path / "table").write_bytes(b"head" + data.tobytes())
    with (tmp_path / "table").open("rb") as file:
        reader = _kernels.RowReader(isa, kind, file.fileno(), 4, 50, columns, grid_of(kind))

    for count in (1, 70):
        ids, rows = rng.integers(0, 50, count, np.int32), np.empty((count, columns), np.float32)
        reader.read(ids, 3.0, rows)
        np.testing.assert_array_equal(rows, values[ids] * np.float32(3))
    with pytest.raises(ValueError, match="row 50 does not exist"):
        reader.read(np.array([50], np.int32), 1.0, rows[:1])


def test_matrices_of_different_types_share_one_input(rng):
    kinds = ["Q4_K", "Q6_K", "F16", "Q4_K"]
    parts = [random_weights(rng, kind, 40 + i, 256) for i, kind in enumerate(kinds)]
    x = rng.standard_normal((9, 256), np.float32)

    results = matmul(x, *[(kind, data) for kind, (data, _) in zip(kinds, parts, strict=True)])

    for kind, (_, weights), actual in zip(kinds, parts, results, strict=True):
        assert relative_error(actual, oracle_matmul(x, weights, kind)) < 2e-6


@pytest.mark.parametrize("kind", TYPES)
def test_repacking_adds_at_most_five_percent(kind, rng):
    data, _ = random_weights(rng, kind, 64, 512)

    matrix = Cpu.start(1).matrix(kind, data, 64, 512)

    assert data.nbytes <= matrix.nbytes <= 1.05 * data.nbytes


@pytest.mark.parametrize(
    ("kind", "size", "shape", "message"),
    [
        ("Q9_Z", 34, (1, 1, 32), "no kernel for the tensor type Q9_Z"),
        ("Q8_0", 33, (1, 1, 32), "takes 34 bytes, not 33"),
        ("Q8_0", 34, (1, 1, 33), "not whole blocks"),
        ("Q8_0", 34 << 13, (1 << 13, 1, 32), "cannot have the shape"),
    ],
)
def test_bytes_that_do_not_fit_their_shape_are_refused(kind, size, shape, message):
    with pytest.raises(ValueError, match=message):
        Cpu.start(1).matrix(kind, np.zeros(size, np.uint8), *shape)
