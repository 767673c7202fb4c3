"""Bias, norm, RoPE and the cache write of queries, keys and values, in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.cache import F16_MAX, Slots
from attention_service.backends.triton.kernels.tiles import columns_for, spread
from attention_service.batch import Q8_BLOCK
from attention_service.ops import Heads

_BLOCK, _F16_MAX = tl.constexpr(Q8_BLOCK), tl.constexpr(F16_MAX)


@triton.jit
def _rope_angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    magnitude: tl.tensor,
    LAG: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    pair = tl.arange(0, COLUMNS)
    angles = (tl.load(positions + token) - LAG).to(tl.float32) * tl.load(
        frequencies + pair, pair < PAIRS, 0
    )
    out += token * (2 * PAIRS)
    tl.store(out + pair, tl.cos(angles) * magnitude, pair < PAIRS)
    tl.store(out + PAIRS + pair, tl.sin(angles) * magnitude, pair < PAIRS)


@triton.jit
def _partners(dim: tl.tensor, PAIRS: tl.constexpr, ADJACENT: tl.constexpr) -> tl.tuple:
    """Each value's pair, whether it is the second of that, and the other one."""
    if ADJACENT:
        found = dim // 2, dim % 2 == 1, dim ^ 1
    else:
        found = dim % PAIRS, dim >= PAIRS, (dim + PAIRS) % (2 * PAIRS)
    return found


@triton.jit
def _rope(
    x: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is tokens by heads."""
    token = tl.program_id(0).to(tl.int64)
    start = (token * tl.num_programs(1) + tl.program_id(1)) * SIZE
    dim = tl.arange(0, COLUMNS)
    turned = dim < 2 * PAIRS
    pair, is_second, partner = _partners(dim, PAIRS, ADJACENT)
    cos = tl.load(angles + token * (2 * PAIRS) + pair, turned, 1)
    sin = tl.load(angles + token * (2 * PAIRS) + PAIRS + pair, turned, 0)
    y = tl.load(x + start + dim, dim < SIZE, 0) * cos
    y += tl.load(x + start + partner, turned, 0) * tl.where(is_second, sin, -sin)
    tl.store(out + start + dim, y, dim < SIZE)


@triton.jit
def _plus(y: tl.tensor, bias: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if bias is not None:
        y += tl.load(bias + at, inside, 0)
    return y


@triton.jit
def _finish(
    x: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    norm_bias: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    angles: tl.tensor,
    token: tl.tensor,
    place: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """All heads of one token, to the row `place` of the target. `_form` gives the FORM."""
    HEADS: tl.constexpr = FORM[0]
    SIZE: tl.constexpr = FORM[1]
    NORM_SIZE: tl.constexpr = FORM[2]
    PAIRS: tl.constexpr = FORM[3]
    ROWS: tl.constexpr = FORM[5]
    COLUMNS: tl.constexpr = FORM[6]
    head, dim = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (head < HEADS) & (dim < SIZE)
    x += token * (HEADS * SIZE)
    at = head * SIZE + dim
    y = _plus(tl.load(x + at, inside, 0), bias, at, inside)
    if norm_bias is not None:
        mean = tl.sum(y) / SIZE
        y = tl.where(inside, y - mean, 0)
    if NORM_SIZE > 0:
        squares = tl.sum(y * y, 1, keep_dims=True)
        if NORM_SIZE > SIZE:
            squares = tl.sum(squares, 0, keep_dims=True)
        factor = tl.rsqrt(squares / NORM_SIZE + epsilon)
        y *= factor * tl.load(weights + at % NORM_SIZE, inside, 0)
        y = _plus(y, norm_bias, at, inside)
    if PAIRS > 0:
        turned = dim < 2 * PAIRS
        pair, is_second, partner = _partners(dim, PAIRS, FORM[4])
        at = head * SIZE + partner
        paired = inside & turned
        other = _plus(tl.load(x + at, paired, 0), bias, at, paired)
        if norm_bias is not None:
            other -= mean
        if NORM_SIZE > 0:
            other *= factor * tl.load(weights + at % NORM_SIZE, paired, 0)
            other = _plus(other, norm_bias, at, paired)
        angles += token * (2 * PAIRS)
        cos, sin = tl.load(angles + pair, turned, 1), tl.load(angles + PAIRS + pair, turned, 0)
        y = y * cos + other * tl.where(is_second, sin, -sin)

    y = tl.clamp(tl.where(y == y, y, 0), -_F16_MAX, _F16_MAX)
    if scales is None:
        tl.store(target + (place * HEADS + head) * SIZE + dim, y, inside)
    else:
        BLOCKS: tl.constexpr = (SIZE + _BLOCK - 1) // _BLOCK
        tops = tl.max(tl.reshape(tl.abs(y), ROWS, COLUMNS // _BLOCK, _BLOCK), 2)
        scale = tl.clamp(tops / 127, 2.0**-24, 515.5).to(tl.float16)
        block = tl.arange(0, COLUMNS // _BLOCK)[None, :]
        tl.store(
            scales + (place * HEADS + head) * BLOCKS + block,
            scale,
            (head < HEADS) & (block < BLOCKS),
        )
        codes = tl.clamp(tl.floor(y / spread(scale.to(tl.float32), _BLOCK) + 0.5), -127, 127)
        tl.store(
            target + (place * HEADS + head) * (BLOCKS * _BLOCK) + dim, codes.to(tl.int8), inside
        )


@triton.jit
def _finish_heads(
    parts: tl.tuple,
    angles: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr = None,
) -> None:
    """A program takes one part of one token. An indexer has no third."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if tl.program_id(1) == 0:
        _finish(*parts[0], angles, token, token, Q)
    elif slot < slot_count:  # padding has a slot beyond the pages
        if tl.program_id(1) == 1:
            _finish(*parts[1], angles, token, slot, K)
        elif V is not None:
            _finish(*parts[2], angles, token, slot, V)


@triton.jit
def _store_heads(
    part: tl.tuple, angles: tl.tensor, slots: tl.tensor, slot_count: tl.tensor, FORM: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < slot_count:
        _finish(*part, angles, token, slot, FORM)


def _form(heads: Heads) -> tuple[int, ...]:
    count = heads.values.shape[1] // heads.size
    return (
        count,
        heads.size,
        0 if heads.norm is None else len(heads.norm),
        0 if heads.angles is None else heads.angles.shape[1] // 2,
        heads.adjacent,
        triton.next_power_of_2(count),
        columns_for(heads.size),
    )


def _part(heads: Heads, target: torch.Tensor, scales: torch.Tensor | None) -> tuple[object, ...]:
    norm = heads.norm, float(heads.epsilon), heads.norm_bias
    return heads.values.contiguous(), heads.bias, *norm, target, scales


def finish_heads(
    q: Heads, stored: Sequence[Heads], cache: Sequence[Slots], slots: torch.Tensor
) -> torch.Tensor:
    """Returns q, having written the others to the cache. Those that rotate share q's angles."""
    out = torch.empty_like(q.values, memory_format=torch.contiguous_format)
    parts = [_part(q, out, None)]
    parts += [_part(x, held.data, held.scales) for x, held in zip(stored, cache, strict=True)]
    forms = map(_form, (q, *stored))
    _finish_heads[len(out), len(parts)](
        tuple(parts), q.angles, slots, cache[0].count, *forms, num_warps=8
    )
    return out


def rope_angles(
    positions: torch.Tensor, frequencies: torch.Tensor, magnitude: float, lag: int
) -> torch.Tensor:
    pairs = len(frequencies)
    out = frequencies.new_empty(len(positions), 2 * pairs)
    _rope_angles[(len(positions),)](
        positions, frequencies, out, float(magnitude), lag, pairs, triton.next_power_of_2(pairs)
    )
    return out


def rope(x: torch.Tensor, angles: torch.Tensor, size: int, adjacent: bool) -> torch.Tensor:
    out = x.new_empty(x.shape)
    _rope[len(x), x.shape[1] // size](
        x.contiguous(), angles, out, size, angles.shape[1] // 2, adjacent, columns_for(size)
    )
    return out


def store_heads(heads: Heads, cache: Slots, slots: torch.Tensor) -> None:
    _store_heads[(len(slots),)](
        _part(heads, cache.data, cache.scales), heads.angles, slots, cache.count, _form(heads)
    )
