"""Mixing residual streams, and the weights for that."""

import torch
import triton
import triton.language as tl

_COLUMNS = 256


@triton.jit
def _mix(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is tokens by parts of a stream."""
    token = tl.program_id(0).to(tl.int64)
    target = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for source in tl.static_range(SOURCES):
        stream = token * SOURCES + source
        values = tl.load(x + stream * SIZE + column, column < SIZE, 0)
        if weights is None:
            total += values * (1 / SOURCES)
        else:
            total += values * tl.load(weights + stream * TARGETS + target, target < TARGETS, 0)
    inside = (target < TARGETS) & (column < SIZE)
    tl.store(out + (token * TARGETS + target) * SIZE + column, total, inside)


@triton.jit
def _sinkhorn(
    logits: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    carries: tl.tensor,
    epsilon: tl.tensor,
    STREAMS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * (2 + STREAMS) * STREAMS
    stream = tl.arange(0, ROWS)
    is_real = stream < STREAMS
    read = tl.sigmoid(tl.load(logits + stream, is_real, 0)) + epsilon
    write = 2 * tl.sigmoid(tl.load(logits + STREAMS + stream, is_real, 0))
    tl.store(reads + token * STREAMS + stream, read, is_real)
    tl.store(writes + token * STREAMS + stream, write, is_real)

    at = stream[:, None] * STREAMS + stream[None, :]
    inside = is_real[:, None] & is_real[None, :]
    carry = tl.load(logits + 2 * STREAMS + at, inside, -1e30)
    carry = tl.exp(carry - tl.max(carry, 1, keep_dims=True))
    carry = tl.where(inside, carry / tl.sum(carry, 1, keep_dims=True) + epsilon, 0)
    carry /= tl.sum(carry, 0, keep_dims=True) + epsilon
    for _ in range(ITERATIONS - 1):
        carry /= tl.sum(carry, 1, keep_dims=True) + epsilon
        carry /= tl.sum(carry, 0, keep_dims=True) + epsilon
    tl.store(carries + token * STREAMS * STREAMS + at, carry, inside)


def mix(x: torch.Tensor, weights: torch.Tensor | None, streams: int) -> torch.Tensor:
    size = x.shape[1] // streams
    targets = 1 if weights is None else weights.shape[1] // streams
    out = x.new_empty(len(x), targets * size)
    _mix[len(x), triton.cdiv(size, _COLUMNS)](
        *(x.contiguous(), None if weights is None else weights.contiguous(), out),
        *(streams, targets, size, triton.next_power_of_2(targets), _COLUMNS),
    )
    return out


def sinkhorn(
    logits: torch.Tensor, streams: int, iterations: int, epsilon: float
) -> list[torch.Tensor]:
    parts = [logits.new_empty(len(logits), width) for width in (streams, streams, streams**2)]
    _sinkhorn[(len(logits),)](
        *(logits.contiguous(), *parts, float(epsilon)),
        *(streams, iterations, triton.next_power_of_2(streams)),
        num_warps=1,
    )
    return parts
