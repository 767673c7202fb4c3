"""Helpers for the shapes of tiles, which several kernels share."""

import triton
import triton.language as tl

from attention_service.batch import Q8_BLOCK


@triton.jit
def spread(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Repeats each column."""
    wide = tl.broadcast_to(values[:, :, None], values.shape[0], values.shape[1], TIMES)
    return tl.reshape(wide, values.shape[0], values.shape[1] * TIMES)


def columns_for(size: int) -> int:
    """Of a tile that holds a head."""
    columns: int = triton.next_power_of_2(max(size, Q8_BLOCK))
    return columns
