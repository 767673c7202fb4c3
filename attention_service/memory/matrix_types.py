"""The type in which a backend holds a matrix. With two exceptions, it is the file's."""

from attention_service.memory.panel_layouts import LAYOUTS, PANEL_ROWS
from moesplit.weights.tensors import Tensor


def transposed_type(tensor: Tensor) -> str:
    if tensor.type in ("F32", "F16", "BF16"):
        return tensor.type
    return "F16" if tensor.shape[-2] % 32 else "Q8_0"  # blocks cannot be turned, so are made anew


def device_type(tensor: Tensor, transposed: bool = False) -> str:
    # Only products with F32 never round their input, which would change the choice of experts.
    if "ffn_gate_inp" in tensor.name:
        return "F32"
    return transposed_type(tensor) if transposed else tensor.type


def stack_shape(tensor: Tensor, transposed: bool = False) -> tuple[int, int, int]:
    """Matrices, rows and columns."""
    count, rows, columns = (1, *tensor.shape)[-3:]
    return (count, columns, rows) if transposed else (count, rows, columns)


def device_bytes(tensor: Tensor, transposed: bool = False) -> int:
    count, rows, columns = stack_shape(tensor, transposed)
    layout = LAYOUTS[device_type(tensor, transposed)]
    panels = count * -(-rows // PANEL_ROWS)
    return panels * (columns // layout.block_columns) * layout.block_bytes
