"""Norm, RoPE and the cache write of queries, keys and values, in one launch."""

import torch
import triton
import triton.language as tl

from attention_service.backends.torch_cache import F16_MAX, Slots
from attention_service.backends.triton_kernels.tiles import columns_for, spread
from attention_service.batch import Q8_BLOCK
from attention_service.ops import Heads

_BLOCK, _F16_MAX = tl.constexpr(Q8_BLOCK), tl.constexpr(F16_MAX)


@triton.jit
def _finish(
    x: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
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
    y = tl.load(x + head * SIZE + dim, inside, 0)
    if NORM_SIZE > 0:
        squares = tl.sum(y * y, 1, keep_dims=True)
        if NORM_SIZE > SIZE:
            squares = tl.sum(squares, 0, keep_dims=True)
        factor = tl.rsqrt(squares / NORM_SIZE + epsilon)
        y *= factor * tl.load(weights + (head * SIZE + dim) % NORM_SIZE, inside, 0)
    if PAIRS > 0:
        turned = dim < 2 * PAIRS
        if FORM[4]:
            pair, is_second, partner = dim // 2, dim % 2 == 1, dim ^ 1
        else:
            pair, is_second, partner = dim % PAIRS, dim >= PAIRS, (dim + PAIRS) % (2 * PAIRS)
        other = tl.load(x + head * SIZE + partner, inside & turned, 0)
        if NORM_SIZE > 0:
            other *= factor * tl.load(
                weights + (head * SIZE + partner) % NORM_SIZE, inside & turned, 0
            )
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
    q: tl.tensor,
    q_norm: tl.tensor,
    q_epsilon: tl.tensor,
    k: tl.tensor,
    k_norm: tl.tensor,
    k_epsilon: tl.tensor,
    v: tl.tensor,
    v_norm: tl.tensor,
    v_epsilon: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if tl.program_id(1) == 0:
        _finish(q, q_norm, q_epsilon, angles, out, None, token, token, Q)
    elif slot < slot_count:  # padding has a slot beyond the pages
        if tl.program_id(1) == 1:
            _finish(k, k_norm, k_epsilon, angles, keys, key_scales, token, slot, K)
        else:
            _finish(v, v_norm, v_epsilon, angles, values, value_scales, token, slot, V)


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


def finish_heads(
    q: Heads, k: Heads, v: Heads, cache: tuple[Slots, Slots], slots: torch.Tensor
) -> torch.Tensor:
    """Returns q, having written k and v to the cache. Those that rotate share q's angles."""
    out = torch.empty_like(q.values, memory_format=torch.contiguous_format)
    _finish_heads[len(out), 3](
        *(part for x in (q, k, v) for part in (x.values.contiguous(), x.norm, float(x.epsilon))),
        *(out, cache[0].data, cache[0].scales, cache[1].data, cache[1].scales),
        *(q.angles, slots, cache[0].count, *map(_form, (q, k, v))),
        num_warps=8,
    )
    return out
