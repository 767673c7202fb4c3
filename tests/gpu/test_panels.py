"""Panels on a torch device, and the plain product, against what `gguf` reads from the file."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from attention_service.backends.torch import panels
from attention_service.backends.torch.panels import load_panels, plain_product
from attention_service.memory.matrix_types import device_bytes
from attention_service.memory.panel_layouts import LAYOUTS
from moesplit import MoesplitError, _kernels
from tests.support.gpu.recording import RecordingCapture
from tests.support.models.blocks import TYPES, as_tensor, block_size, random_weights, relative_error

CPU = torch.device("cpu")


def values_of(matrix):
    """[count, rows, columns], read out with an identity matrix."""
    identity = torch.eye(matrix.columns).repeat(1, matrix.count)
    return plain_product(identity, matrix).T.reshape(matrix.count, matrix.rows, -1).numpy()


def test_every_type_has_a_layout_of_the_native_size():
    sizes = {kind: each.block_bytes * 256 // each.block_columns for kind, each in LAYOUTS.items()}

    assert sizes == {kind: _kernels.panel_bytes(kind, 256) for kind in TYPES}


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("slab_panels", [1, 7])
def test_a_matrix_keeps_the_values_of_the_file(kind, slab_panels, rng, monkeypatch):
    columns = {1: 37, 32: 96}.get(block_size(kind), 2 * block_size(kind))
    monkeypatch.setattr(panels, "_LOADED_VALUES", slab_panels * 32 * columns)
    monkeypatch.setattr(panels, "_DECODED_VALUES", slab_panels * 32 * columns)
    data, values = random_weights(rng, kind, 3, 70, columns)
    tensor = as_tensor(kind, data, values.shape)

    matrix = load_panels(tensor, False, CPU)

    np.testing.assert_allclose(values_of(matrix), values, rtol=1e-6, atol=1e-8)
    assert matrix.type == kind
    assert matrix.panels.nbytes == device_bytes(tensor) <= 1.04 * data.nbytes * 96 / 70


@pytest.mark.parametrize(
    ("kind", "rows", "held_as", "error"),
    [("Q4_K", 32, "Q8_0", 0.01), ("Q4_K", 24, "F16", 1e-3), ("F32", 24, "F32", 1e-9)],
)
def test_rows_that_lie_apart_are_turned(kind, rows, held_as, error, rng):
    data, values = random_weights(rng, kind, 3 * 40, 256)
    tensor = as_tensor(kind, data, values.shape).rows(5, rows, period=40).stacked(3)

    matrix = load_panels(tensor, True, CPU)

    expected = values.reshape(3, 40, 256)[:, 5 : 5 + rows].swapaxes(1, 2)
    assert relative_error(values_of(matrix), expected) < error
    assert matrix.type == held_as
    assert matrix.panels.nbytes == device_bytes(tensor, True)


def test_a_router_of_any_type_is_held_in_f32(rng):
    data, values = random_weights(rng, "Q8_0", 5, 64)

    matrix = load_panels(as_tensor("Q8_0", data, (5, 64), "blk.0.ffn_gate_inp.weight"), False, CPU)

    assert matrix.type == "F32"
    assert (values_of(matrix)[0] == values).all()


@pytest.mark.parametrize("kind", ["BF16", "MXFP4", "Q2_K", "IQ2_XS", "IQ1_M"])
def test_the_plain_product_can_be_captured(kind, rng):
    data, values = random_weights(rng, kind, 33, 256)
    matrix = load_panels(as_tensor(kind, data, values.shape), False, CPU)
    x = torch.zeros(2, 256)
    with RecordingCapture()(lambda: None) as cut:
        out = plain_product(x, matrix)
        replay = cut()

    x.normal_()
    replay()

    assert relative_error(out.numpy(), x.numpy() @ values.T) < 1e-5


@pytest.mark.full
def test_the_plain_product_needs_no_triton():
    code = (
        "import sys; sys.modules['triton'] = None; import attention_service.backends.torch.panels"
    )

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_type_without_kernels_is_named():
    tensor = as_tensor("TQ2_0", np.zeros((1, 66), np.uint8), (1, 256), "odd.weight")

    with pytest.raises(MoesplitError, match=r"odd\.weight: .* TQ2_0"):
        load_panels(tensor, False, CPU)


@pytest.mark.parametrize(
    ("data_bytes", "out", "message"),
    [
        (35, bytearray(1088), "not whole rows"),
        (34 * 33, bytearray(1088), "take 2176 bytes"),
        (34, memoryview(bytearray(1089))[1:], "not aligned"),
    ],
    ids=["ragged", "short", "odd"],
)
def test_repacking_refuses_buffers_that_do_not_fit(data_bytes, out, message):
    with pytest.raises(ValueError, match=message):
        _kernels.repack("Q8_0", bytes(data_bytes), 32, out)
