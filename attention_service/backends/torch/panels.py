"""Matrices on a torch device, in the CPU's panels, and their products in plain torch ops."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.torch.ops import TorchOps
from attention_service.backends.torch.plain_decoding import decode_panels
from attention_service.backends.torch.tiles import Tiles
from attention_service.batch import Limits
from attention_service.memory.matrix_types import device_type, stack_shape
from attention_service.memory.panel_layouts import LAYOUTS, PANEL_ROWS, Layout, code_table
from attention_service.ops import Weights
from moesplit import _kernels
from moesplit.errors import MoesplitError
from moesplit.weights import tensors
from moesplit.weights.tensor_types import dequantize

_LOADED_VALUES = 1 << 22  # repacked at a time, which bounds the host's memory
_DECODED_VALUES = 1 << 23  # at a time by the plain product, which bounds the device's


@dataclass(frozen=True, slots=True, eq=False)
class PanelMatrix:
    """One matrix, or a stack of `count`. Each one's last panel is padded with zeros."""

    type: str
    count: int
    rows: int
    columns: int
    panels: Tensor  # uint8 [count, panels, bytes in a panel], contiguous
    table: Tensor | None  # see panel_layouts.code_table
    tiles: dict[int, Tiles] = field(default_factory=dict)  # those that were timed, by token class

    @classmethod
    def empty(
        cls, kind: str, count: int, rows: int, columns: int, device: torch.device
    ) -> "PanelMatrix":
        """Raises ValueError for a type without kernels, or rows that are not whole blocks."""
        shape = (count, -(-rows // PANEL_ROWS), _kernels.panel_bytes(kind, columns))
        panels = torch.empty(shape, dtype=torch.uint8, device=device)
        return cls(kind, count, rows, columns, panels, device_table(kind, panels.device))

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.type]


@cache
def device_table(kind: str, device: torch.device) -> Tensor | None:
    table = code_table(kind)
    if table is None:
        return None
    return torch.empty(table.shape, dtype=torch.uint8, device=device).copy_(torch.from_numpy(table))


def slabs(count: int, rows: int, columns: int, most_values: int) -> Iterator[tuple[slice, slice]]:
    """Cuts a stack into ranges of matrices and of rows. None is smaller than a panel."""
    most_panels = max(1, most_values // (PANEL_ROWS * columns))
    slab_rows = most_panels * PANEL_ROWS
    slab_count = max(1, most_panels // -(-rows // PANEL_ROWS))
    for first in range(0, count, slab_count):
        for first_row in range(0, rows, slab_rows):
            yield (
                slice(first, min(first + slab_count, count)),
                slice(first_row, min(first_row + slab_rows, rows)),
            )


def _panels_of(rows: slice) -> slice:
    return slice(rows.start // PANEL_ROWS, -(-rows.stop // PANEL_ROWS))


def _file_rows(tensor: tensors.Tensor, matrix: int, rows: slice) -> NDArray[np.uint8]:
    """Reads only these, though the tensor's rows may lie apart in the file."""
    numbers = matrix * tensor.shape[-2] + np.arange(rows.start, rows.stop)
    return tensor.data[np.unravel_index(numbers, tensor.data.shape[:-1])]


def _device_rows(
    tensor: tensors.Tensor, transposed: bool, matrix: int, rows: slice
) -> NDArray[np.uint8]:
    """The bytes of some rows of the loaded matrix, as a file would hold them."""
    kind = device_type(tensor, transposed)
    data = _file_rows(tensor, matrix, slice(0, tensor.shape[-2]) if transposed else rows)
    if kind == tensor.type and not transposed:
        return data
    values = dequantize(data, tensor.type)
    with np.errstate(invalid="ignore", over="ignore"):
        if transposed:
            values = np.ascontiguousarray(values.T[rows])
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)


def load_panels(tensor: tensors.Tensor, transposed: bool, device: torch.device) -> PanelMatrix:
    kind = device_type(tensor, transposed)
    count, rows, columns = stack_shape(tensor, transposed)
    try:
        loaded = PanelMatrix.empty(kind, count, rows, columns, device)
    except ValueError as error:
        raise MoesplitError(f"{tensor.path}: {tensor.name}: {error}") from None
    for matrix in range(count):
        for _, slab_rows in slabs(1, rows, columns, _LOADED_VALUES):
            target = loaded.panels[matrix, _panels_of(slab_rows)]
            repacked = np.empty(target.shape, np.uint8)
            data = _device_rows(tensor, transposed, matrix, slab_rows)
            _kernels.repack(kind, data, columns, repacked)
            target.copy_(torch.from_numpy(repacked))
    tensor.release()
    return loaded


def plain_product(x: Tensor, matrix: PanelMatrix) -> Tensor:
    """Each head of x times the transpose of its own matrix, in f32.

    x is [tokens, count * columns], and the result [tokens, count * rows].
    """
    heads = x.unflatten(1, (matrix.count, matrix.columns)).transpose(0, 1)
    out = x.new_empty(len(x), matrix.count, matrix.rows)
    for matrices, rows in slabs(matrix.count, matrix.rows, matrix.columns, _DECODED_VALUES):
        panels = matrix.panels[matrices, _panels_of(rows)]
        values = decode_panels(panels, matrix.layout, matrix.table)[:, : rows.stop - rows.start]
        out[:, matrices, rows].copy_(torch.bmm(heads[matrices], values.mT).transpose(0, 1))
    return out.flatten(1)


class PanelOps(TorchOps):
    """The plain ops, on weights that stay quantised."""

    def __init__(self, device: torch.device, limits: Limits) -> None:
        super().__init__(device, limits)
        self.matrices: list[PanelMatrix] = []  # all that were loaded

    def load_matrix(self, tensor: tensors.Tensor, transposed: bool = False) -> Weights:
        self.matrices.append(load_panels(tensor, transposed, self.device))
        return self.matrices[-1]

    def project(self, x: Tensor, *matrices: Weights) -> list[Tensor]:
        return [plain_product(x, matrix) for matrix in matrices]

    def project_heads(self, x: Tensor, stack: Weights) -> Tensor:
        return plain_product(x, stack)

    def __str__(self) -> str:
        return "plain ops on quantised weights"
