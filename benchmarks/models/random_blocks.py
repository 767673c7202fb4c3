"""Random valid blocks of any GGUF type, most of which the `gguf` package cannot quantise to."""

import math

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from moesplit.weights.tensor_types import BLOCKS, dequantize

# The offsets of a block's f16 scales, where that is not just 0. Other bytes may be anything.
_SCALE_OFFSETS = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}
# A second scale, as a multiple of the first, that brings the mean of the values near zero.
_CENTRING = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
_SAMPLE_BLOCKS = 256
_POOL_BLOCKS = 4096  # few enough to stay in a core's cache


def _set_scales(blocks: NDArray[np.uint8], kind: str, scales: NDArray[np.float64]) -> None:
    if kind == "MXFP4":
        blocks[:, 0] = np.rint(np.log2(np.abs(scales))) + 128
    elif kind == "NVFP4":
        factors = np.abs(scales)[:, None] * np.array([2, 1, 3, 1.5])
        blocks[:, :4] = factors.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    elif kind == "IQ1_M":  # its scale is the top four bits of each of the last four words
        bits, words = scales.astype(np.float16).view(np.uint16), blocks[:, 48:].view(np.uint16)
        for index in range(4):
            words[:, index] = words[:, index] & 0xFFF | (bits >> 4 * index & 15) << 12
    else:
        for offset, factor in zip(
            _SCALE_OFFSETS.get(kind, (0,)), (1, _CENTRING.get(kind, 0)), strict=False
        ):
            blocks[:, offset : offset + 2].view(np.float16)[:, 0] = scales * factor


def random_blocks(
    rng: np.random.Generator, kind: str, shape: tuple[int, ...], spread: float
) -> NDArray[np.uint8]:
    """A tensor's bytes, as [*shape[:-1], bytes in a row]. Its values have about this deviation."""
    values, size = BLOCKS[kind]
    if values == 1:
        floats = rng.standard_normal(shape, np.float32) * np.float32(spread)
        if kind == "F8_E4M3":
            return floats.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return gguf.quantize(floats, gguf.GGMLQuantizationType[kind]).view(np.uint8)

    def noise(count: int) -> NDArray[np.uint8]:
        return np.frombuffer(bytearray(rng.bytes(count * size)), np.uint8).reshape(count, size)

    sample, blocks = noise(_SAMPLE_BLOCKS), noise(math.prod(shape) // values)
    _set_scales(sample, kind, np.ones(_SAMPLE_BLOCKS))
    scale = spread / dequantize(sample, kind).std()
    signs = rng.choice([-1, 1], len(blocks))
    _set_scales(blocks, kind, scale * signs * rng.uniform(0.5, 1.5, len(blocks)))
    return blocks.reshape(*shape[:-1], -1)


def drawn_blocks(
    rng: np.random.Generator, kind: str, shape: tuple[int, ...], spread: float
) -> NDArray[np.uint8]:
    """The same, but drawn from a pool of blocks, which is several times as fast."""
    values, _ = BLOCKS[kind]
    if values == 1:
        return random_blocks(rng, kind, shape, spread)
    pool = random_blocks(rng, kind, (_POOL_BLOCKS, values), spread)
    drawn = rng.integers(_POOL_BLOCKS, size=math.prod(shape) // values)
    return pool.take(drawn, axis=0).reshape(*shape[:-1], -1)
