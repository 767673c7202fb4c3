"""Sets of experts: boolean arrays of [layers, experts], and their bitmaps in experts.proto."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moesplit.errors import InvalidRequest

ExpertSet: TypeAlias = NDArray[np.bool_]


def to_bitmap(experts: ExpertSet) -> bytes:
    return np.packbits(experts, bitorder="little").tobytes()


def from_bitmap(bitmap: bytes, layers: int, experts: int) -> ExpertSet:
    if len(bitmap) != (size := -(-layers * experts // 8)):
        raise InvalidRequest(
            f"a set of {layers} by {experts} experts has {size} bytes, not {len(bitmap)}"
        )
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=layers * experts, bitorder="little")
    return bits.astype(np.bool_).reshape(layers, experts)
