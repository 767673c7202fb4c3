"""Gated DeltaNet, KDA and Mamba-2: the convolution for all tokens at once, then the recurrence.

A program of the second keeps some columns of a head's state in registers through a sequence's
tokens. One is launched for every token, and ends at once unless its token starts a sequence.
"""

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.states import Recurrence, StateIndices
from attention_service.backends.triton.kernels.activations import softplus

_CHANNELS, _COLUMNS = 256, 32


@triton.jit
def _if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """condition & mask, which Triton's interpreter gets wrong for a scalar condition."""
    return tl.where(condition, 1, 0) * mask.to(tl.int32) > 0


@triton.jit
def _convolve(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    taps: tl.tensor,
    tap_biases: tl.tensor,
    histories: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The channels are those of q, k and v in turn. A program takes some from one of the three."""
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    KEY_BLOCKS: tl.constexpr = (KEYS + BLOCK - 1) // BLOCK
    token = tl.program_id(0).to(tl.int64)
    source = tl.minimum(tl.program_id(1) // KEY_BLOCKS, 2)
    if source == 0:
        inputs = q
    elif source == 1:
        inputs = k
    else:
        inputs = v
    width = tl.where(source < 2, KEYS, VALUES)
    column = (tl.program_id(1) - source * KEY_BLOCKS) * BLOCK + tl.arange(0, BLOCK)
    channel = source * KEYS + column
    inside = column < width
    position, write = tl.load(positions + token), tl.load(writes + token).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    if tap_biases is not None:
        total += tl.load(tap_biases + channel, inside, 0)
    # Walks back through the step's tokens, and from the sequence's first into its history.
    read, row = tl.full((), -1, tl.int64), TAPS - 1
    for age in tl.static_range(TAPS):
        stored = read >= 0
        row -= stored.to(tl.int32)
        x = tl.load(inputs + (token - age) * width + column, _if(read < 0, inside), 0)
        x += tl.load(
            histories + (read * (TAPS - 1) + row) * CHANNELS + channel,
            _if(stored & (position >= age), inside),
            0,
        )
        read = tl.maximum(read, tl.load(reads + token - age, read < 0, -1))
        total += x * tl.load(taps + (TAPS - 1 - age) * CHANNELS + channel, inside, 0)
        if age < TAPS - 1:
            place = (write * (TAPS - 1) + TAPS - 2 - age) * CHANNELS
            tl.store(histories + place + channel, x, _if(write >= 0, inside))
    tl.store(out + token * CHANNELS + channel, total / (1 + tl.exp(-total)), inside)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit(do_not_specialize=["tokens"])
def _recur(
    x: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    decay_scales: tl.tensor,
    decay_biases: tl.tensor,
    skips: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    BOUND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    STATE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    read = tl.load(reads + token).to(tl.int64)
    if read >= 0:
        key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
        row = tl.arange(0, ROWS)[:, None]
        column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        in_key, in_value = row < KEY_DIM, column < VALUE_DIM
        part = matrices + (head * KEY_DIM + row) * VALUE_DIM + column
        resumes = tl.load(positions + token) > 0
        state = tl.load(part + read * STATE, _if(resumes, in_key & in_value), 0)
        DECAYS: tl.constexpr = HEADS * KEY_DIM if BY_CHANNEL else HEADS
        decay_at = head * KEY_DIM + tl.minimum(row, KEY_DIM - 1) if BY_CHANNEL else head
        scale = tl.load(decay_scales + head)
        bias = tl.load(decay_biases + decay_at)
        goes_on = token < tokens
        while goes_on:
            own = x + token * (2 * KEYS + HEADS * VALUE_DIM)
            q = tl.load(own + key_head * KEY_DIM + row, in_key, 0)
            k = tl.load(own + KEYS + key_head * KEY_DIM + row, in_key, 0)
            v = tl.load(own + 2 * KEYS + head * VALUE_DIM + column, in_value, 0)
            logit = tl.load(decays + token * DECAYS + decay_at) + bias
            if BOUND < 0:
                state *= tl.exp(BOUND * tl.sigmoid(-scale * logit))
            else:
                state *= tl.exp(scale * softplus(logit))
            if skips is None:
                k = _unit(k)
                rate = 1 / (1 + tl.exp(-tl.load(rates + token * HEADS + head)))
                state += k * ((v - tl.sum(state * k, 0, keep_dims=True)) * rate)
                result = tl.sum(state * (_unit(q) * KEY_DIM**-0.5), 0, keep_dims=True)
            else:
                state += k * (v * softplus(logit))
                result = tl.sum(state * q, 0, keep_dims=True) + v * tl.load(skips + head)
            tl.store(out + (token * HEADS + head) * VALUE_DIM + column, result, in_value)
            write = tl.load(writes + token).to(tl.int64)
            if write >= 0:
                tl.store(part + write * STATE, state, in_key & in_value)
            token += 1
            goes_on = tl.load(reads + token, token < tokens, 0) < 0


def gated_delta(
    layer: Recurrence,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decays: torch.Tensor,
    rates: torch.Tensor,
    at: StateIndices,
) -> torch.Tensor:
    spec = layer.spec
    tokens, keys = q.shape
    values = v.shape[1]
    x = q.new_empty(tokens, 2 * keys + values)
    out = q.new_empty(tokens, values)
    indices = at.positions, at.reads, at.writes
    _convolve[tokens, 2 * triton.cdiv(keys, _CHANNELS) + triton.cdiv(values, _CHANNELS)](
        *(q.contiguous(), k.contiguous(), v.contiguous(), layer.taps, layer.tap_biases),
        *(layer.histories, x, *indices),
        *(keys, values, len(layer.taps), _CHANNELS),
    )
    _recur[tokens, spec.value_heads, triton.cdiv(spec.value_dim, _COLUMNS)](
        *(x, decays.contiguous(), rates.contiguous(), layer.decay_scales, layer.decay_biases),
        *(layer.skips, layer.matrices, out, *indices, tokens),
        KEY_HEADS=spec.key_heads,
        HEADS=spec.value_heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        TILED=spec.tiled,
        BY_CHANNEL=spec.decays_by_channel,
        BOUND=spec.decay_bound,
        ROWS=triton.next_power_of_2(spec.key_dim),
        COLUMNS=_COLUMNS,
    )
    return out
