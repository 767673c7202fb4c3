"""How a GPU holds a matrix: each field of its blocks as an array of its own, with the same rows.

A weight is `scale * sub_scale * code - min_scale * sub_min`, less the fields that its type lacks.
Codes of under 8 bits are packed by runs of 128 columns: a byte holds columns that lie a run's width
in bytes apart, so that a shift gives consecutive ones.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

from moesplit.tensors import Tensor

Planes: TypeAlias = dict[str, NDArray[Any]]

RUN = 128
_BYTES_PER_256 = {
    "Q4_K": 148,
    "Q5_K": 180,
    "Q6_K": 210,
    "Q8_0": 272,
    "F16": 512,
    "BF16": 512,
    "F32": 1024,
}
_SLAB_VALUES = 1 << 22  # converted at a time, which bounds the host's memory


def transposed_type(tensor: Tensor) -> str:
    if tensor.type in ("F32", "F16", "BF16"):
        return tensor.type
    return "F16" if tensor.shape[-2] % 32 else "Q8_0"  # blocks cannot be turned, so are made anew


def device_type(tensor: Tensor, transposed: bool = False) -> str:
    if "ffn_gate_inp" in tensor.name:  # rounding a router would change which experts are used
        return "F32"
    if tensor.type in ("F32", "F16", "BF16"):
        return "BF16" if tensor.type == "BF16" else "F16"
    if transposed:
        return transposed_type(tensor)
    return tensor.type if tensor.type in _BYTES_PER_256 else "Q8_0"


def device_bytes(tensor: Tensor, transposed: bool = False) -> int:
    return int(np.prod(tensor.shape)) * _BYTES_PER_256[device_type(tensor, transposed)] // 256


def slabs(tensor: Tensor, transposed: bool = False) -> Iterator[Planes]:
    """Consecutive rows of all of the tensor's matrices."""
    kind, codec = device_type(tensor, transposed), gguf.GGMLQuantizationType
    source = codec[tensor.type]
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    count = tensor.shape[-2] if transposed else max(1, _SLAB_VALUES // tensor.shape[-1])
    for first in range(0, len(rows), count):
        data = np.array(rows[first : first + count])
        if transposed or kind != tensor.type:
            with np.errstate(invalid="ignore", over="ignore"):
                values = gguf.dequantize(data, source)
                data = gguf.quantize(
                    np.ascontiguousarray(values.T if transposed else values), codec[kind]
                )
        yield split(kind, data.view(np.uint8))


def split(kind: str, data: NDArray[np.uint8]) -> Planes:
    """data: [rows, bytes in a row], as in a file."""
    if kind in ("F32", "F16", "BF16"):  # numpy has no bf16, so that stays as its bits
        return {"codes": data.view({"F32": np.float32, "F16": np.float16, "BF16": np.int16}[kind])}
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1])
    if kind == "Q8_0":
        fields: Planes = {
            "codes": blocks[:, 2:].view(np.int8),
            "scales": blocks[:, :2].view(np.float16),
        }
    else:
        fields = _q6_k(blocks) if kind == "Q6_K" else _q4_or_q5_k(blocks)
    return {
        name: np.ascontiguousarray(field).reshape(len(data), -1) for name, field in fields.items()
    }


def _unpacked(packed: NDArray[np.uint8], bits: int, width: int) -> NDArray[np.uint8]:
    """[blocks, 256], from runs of `width` bytes whose low bits come first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes = packed.reshape(len(packed), -1, 1, width) >> shifts & np.uint8((1 << bits) - 1)
    return codes.reshape(len(packed), -1)


def _packed(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = codes.reshape(-1, 8 // bits, RUN * bits // 8) << shifts
    packed: NDArray[np.uint8] = np.bitwise_or.reduce(runs, axis=1)
    return packed


def _q4_or_q5_k(blocks: NDArray[np.uint8]) -> Planes:
    # Twelve bytes hold eight scales and eight minimums of six bits.
    scales, mins, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    fields: Planes = {
        "codes": _packed(_unpacked(blocks[:, -128:], 4, 32), 4),
        "scales": blocks[:, :2].view(np.float16),
        "min_scales": blocks[:, 2:4].view(np.float16),
        "sub_scales": np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        "sub_mins": np.hstack([mins & 63, rest >> 4 | mins >> 6 << 4]),
    }
    if blocks.shape[1] > 144:
        fields["high_codes"] = _packed(_unpacked(blocks[:, 16:48], 1, 32), 1)
    return fields


def _q6_k(blocks: NDArray[np.uint8]) -> Planes:
    """Its codes are packed that way already, and count from -32."""
    return {
        "codes": blocks[:, :128],
        "high_codes": blocks[:, 128:192],
        "sub_scales": blocks[:, 192:208].view(np.int8),
        "scales": blocks[:, 208:].view(np.float16),
    }
