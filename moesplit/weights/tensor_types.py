"""GGUF's tensor types. The `gguf` package knows most of them, and the newest are here."""

from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from moesplit.arrays import Floats


class Block(NamedTuple):
    values: int
    nbytes: int


NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType} | {42: "Q2_0", 43: "F8_E4M3"}
BLOCKS = {kind.name: Block(*sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()} | {
    "Q2_0": Block(64, 18),
    "F8_E4M3": Block(1, 1),
}


def bytes_of(kind: str, values: int) -> int:
    return values // BLOCKS[kind].values * BLOCKS[kind].nbytes


def dequantize(data: NDArray[np.uint8], kind: str) -> Floats:
    """From rows of bytes to rows of values."""
    if kind == "F8_E4M3":
        import ml_dtypes  # which is slow to import, and seldom needed

        return np.asarray(data.view(ml_dtypes.float8_e4m3fn), np.float32)
    if kind in ("Q1_0", "Q2_0"):
        blocks = np.ascontiguousarray(data).reshape(-1, BLOCKS[kind].nbytes)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        weights = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        values: Floats = weights * blocks[:, :2].view(np.float16)
        return values.reshape(*data.shape[:-1], -1)
    with np.errstate(invalid="ignore", over="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
