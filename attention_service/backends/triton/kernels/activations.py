"""Gated activations, and the cap on logits."""

import math

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.activations import CLAMP, CLAMPED_SLOPE
from attention_service.ops import Activation

_COLUMNS = 1024
_CLAMP = tl.constexpr(CLAMP)
_CLAMPED_SLOPE = tl.constexpr(CLAMPED_SLOPE)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _place(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's part of a row, and which of that lies within the row."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # The logarithm would lose most of a small number's digits.
    return tl.maximum(x, 0) + tl.where(small < 0.01, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def _capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return cap * (2 * tl.sigmoid(2 * x / cap) - 1)  # (1 + tanh(u)) / 2 is sigmoid(2u)


@triton.jit
def activated(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
) -> tl.tensor:
    if ACTIVATION == "glu":
        y = tl.sigmoid(gate)
    elif ACTIVATION == "geglu":
        y = gate * tl.sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE)
    elif ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, _CLAMP)
        y = gate * tl.sigmoid(gate * _CLAMPED_SLOPE)
        up = tl.maximum(tl.minimum(up, _CLAMP), -_CLAMP) + 1
    elif ACTIVATION == "limited_swiglu":
        gate = tl.minimum(gate, GATE_LIMIT)
        y = gate * tl.sigmoid(gate)
        up = tl.maximum(tl.minimum(up, UP_LIMIT), -UP_LIMIT)
    elif ACTIVATION == "situ":
        y = _capped(gate, GATE_LIMIT) * tl.sigmoid(gate)
        if UP_LIMIT > 0:
            up = _capped(up, UP_LIMIT)
    elif ACTIVATION == "squared_relu":
        y = tl.maximum(up, 0.0)
    else:
        y = gate * tl.sigmoid(gate)
    return y * up


@triton.jit
def _activate(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, inside = _place(WIDTH, COLUMNS)
    x = tl.load(gate + at, inside, 0)
    y = activated(x, tl.load(up + at, inside, 0), ACTIVATION, GATE_LIMIT, UP_LIMIT)
    tl.store(out + at, y, inside)


@triton.jit
def _soft_cap(
    x: tl.tensor, out: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    at, inside = _place(WIDTH, COLUMNS)
    tl.store(out + at, _capped(tl.load(x + at, inside, 0), cap), inside)


def activate(
    activation: Activation, gate: torch.Tensor, up: torch.Tensor, limits: tuple[float, float]
) -> torch.Tensor:
    rows, width = gate.shape
    out = gate.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, _COLUMNS)](
        gate.contiguous(), up.contiguous(), out, activation, *limits, width, _COLUMNS
    )
    return out


def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _soft_cap[rows, triton.cdiv(width, _COLUMNS)](x.contiguous(), out, float(cap), width, _COLUMNS)
    return out
