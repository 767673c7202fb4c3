"""The matmul kernels against what `gguf` reads from the file: interpreted, or on a GPU."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from attention_service.backends.torch.panels import load_panels
from attention_service.backends.torch.tiles import (
    TOKEN_CLASSES,
    Tiles,
    candidate_tiles,
    default_tiles,
    token_class,
)
from attention_service.backends.triton.kernels import matmul
from tests.support.gpu.launches import intercepted
from tests.support.marks import long
from tests.support.models.backends import KERNEL_DEVICE, ON_GPU
from tests.support.models.blocks import TYPES, as_tensor, block_size, random_weights, token_errors

pytestmark = pytest.mark.kernels

# In f32 only the order of the sums differs, and the codes' zero is taken out after them.
EXACT = 2e-5
ROUNDED = 8e-3 if ON_GPU else EXACT  # both factors have eight bits there
TOKENS = {"matvec": 3, "tiled": 19, "expanded": 70}
ONE_OF_EACH_LAYOUT = ["F16", "Q5_1", "Q4_K", "IQ2_XS"]


def loaded(rng, kind, *shape):
    data, values = random_weights(rng, kind, *shape)
    return load_panels(as_tensor(kind, data, shape), False, KERNEL_DEVICE), values


def ragged_columns(kind):
    return {1: 75, 32: 160}.get(block_size(kind), 3 * block_size(kind))


def on_device(array):
    return torch.from_numpy(array).to(KERNEL_DEVICE)


def assert_product(out, x, values, bound):
    """x: [tokens, jobs, columns]. values: [jobs, rows, columns]."""
    expected = np.einsum("tjc,jrc->tjr", x.astype(np.float64), values).reshape(len(x), -1)
    assert out.is_contiguous()
    assert out.dtype == torch.float32
    assert token_errors(out.flatten(1).cpu().numpy(), expected).max() < bound


def bound_for(kind, tokens):
    return EXACT if tokens <= 4 or kind == "F32" else ROUNDED


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        # The other two decode tiles as the test of the expansion does, which takes every type.
        (kernel, kind) if kernel == "matvec" or kind in ONE_OF_EACH_LAYOUT else long(kernel, kind)
        for kernel in TOKENS
        for kind in TYPES
    ],
)
def test_each_kernel_multiplies_each_type(kernel, kind, rng):
    matrix, values = loaded(rng, kind, 1, 37, ragged_columns(kind))
    x = rng.standard_normal((TOKENS[kernel], 1, matrix.columns), np.float32)

    [out] = matmul.multiply(on_device(x), [matrix])

    assert_product(out, x, values, bound_for(kind, len(x)))


@pytest.mark.parametrize("kind", TYPES)
def test_expansion_gives_the_values_of_the_file(kind, rng):
    matrix, values = loaded(rng, kind, 2, 69, ragged_columns(kind))

    out = matmul.expand(matrix, slice(1, 2), slice(32, 69), torch.float32)

    np.testing.assert_allclose(out.cpu(), values[1:, 32:], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("tokens", [1, 5, 65])
@pytest.mark.parametrize("kind", ["Q8_0", *map(long, ONE_OF_EACH_LAYOUT)])
def test_each_job_takes_its_own_matrix(kind, tokens, rng, monkeypatch):
    stack, values = loaded(rng, kind, 3, 37, ragged_columns(kind))
    monkeypatch.setattr(matmul, "_SCRATCH_BYTES", 4 * 32 * stack.columns)
    x = rng.standard_normal((3, tokens, stack.columns), np.float32).swapaxes(0, 1)

    [out] = matmul.multiply(on_device(x), [stack])

    assert_product(out, x, values, bound_for(kind, tokens))


@pytest.mark.parametrize("tokens", [2, 9, 66])
def test_matrices_that_share_an_input_each_get_their_own_result(tokens, rng):
    shapes = [("Q4_0", 40), ("BF16", 3), ("Q4_0", 1), ("Q4_0", 33)]
    matrices, values = zip(*(loaded(rng, kind, 2, rows, 64) for kind, rows in shapes), strict=True)
    matrices[0].tiles.update({2: Tiles(32, 64, 1, 1), 16: Tiles(32, 64, 1, 1)})
    x = rng.standard_normal((tokens, 2, 64), np.float32)

    outs = matmul.project(on_device(x).flatten(1), matrices)

    for out, each in zip(outs, values, strict=True):
        assert out.shape == (tokens, 2 * each.shape[1])
        assert_product(out, x, each, 5 * bound_for("Q4_0", tokens))  # one row averages nothing


@pytest.mark.parametrize(
    ("kinds", "launches"), [(["Q4_K", "Q6_K", "Q4_K"], 2), (["Q8_0"] * 3, 1), (["F32"], 1)]
)
@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_a_decode_step_launches_once_for_each_type(kinds, launches, tokens, rng):
    matrices = [loaded(rng, kind, 32, 256)[0] for kind in kinds]
    x = torch.zeros(tokens, 256, device=KERNEL_DEVICE)
    launched = []

    with intercepted(lambda kernel, *_: launched.append(kernel)):
        matmul.project(x, matrices)

    assert len(launched) == launches


@pytest.mark.parametrize("tokens", [7, 70])
def test_only_f32_escapes_rounding_to_16_bits(tokens, rng):
    (exact, exact_values), (other, other_values) = (
        loaded(rng, kind, 1, 40, 96) for kind in ("F32", "Q8_0")
    )
    x = rng.standard_normal((tokens, 1, 96), np.float32)

    outs = matmul.multiply(on_device(x), [exact, other], dot=torch.float16)

    assert_product(outs[0], x, exact_values, 1e-6)
    assert_product(outs[1], x, other_values, 1e-3)
    with pytest.raises(AssertionError):
        assert_product(outs[1], x, other_values, EXACT)


@pytest.mark.parametrize("size", [1e-15, 1e10])
def test_inputs_of_any_likely_size_survive_the_subnormal_codes(size, rng):
    matrix, values = loaded(rng, "Q4_K", 1, 32, 256)
    x = rng.standard_normal((1, 1, 256), np.float32) * np.float32(size)

    [out] = matmul.multiply(on_device(x), [matrix])

    assert_product(out, x, values, EXACT)


def test_no_tokens_give_an_empty_result(rng):
    matrix, _ = loaded(rng, "Q8_0", 5, 32)

    [out] = matmul.project(torch.zeros(0, 32, device=KERNEL_DEVICE), [matrix])

    assert out.shape == (0, 5)


@pytest.mark.parametrize("kind", ["BF16", *map(long, ["F32", "Q5_1", "Q6_K", "IQ2_XS"])])
@pytest.mark.parametrize("tokens", TOKEN_CLASSES)
def test_every_tile_size_for_a_gpu_gives_the_same_product(kind, tokens, rng):
    matrix, values = loaded(rng, kind, 1, 37, 300 if block_size(kind) == 1 else 1280)
    x = rng.standard_normal((tokens, 1, matrix.columns), np.float32)
    most_tokens = token_class(matrix.layout, tokens)
    sizes = {
        default_tiles(matrix.layout, rows, matrix.columns, most_tokens, 132) for rows in (37, 10**5)
    }
    sizes.update(candidate_tiles(matrix.layout, matrix.columns, most_tokens))

    for tiles in sizes:
        matrix.tiles[most_tokens] = tiles
        [out] = matmul.multiply(on_device(x), [matrix])

        assert_product(out, x, values, bound_for(kind, tokens))
