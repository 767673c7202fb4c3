"""Gated activations, and the cap on logits."""

import math

import torch
import triton
import triton.language as tl

from attention_service.ops import Activation

_COLUMNS = 1024
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _place(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's part of a row, and which of that lies within the row."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH


@triton.jit
def _activate(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, inside = _place(WIDTH, COLUMNS)
    x = tl.load(gate + at, inside, 0)
    if ACTIVATION == "swiglu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "geglu":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = x * tl.sigmoid((x + 0.044715 * x * x * x) * _GELU_SLOPE)
    else:
        y = tl.sigmoid(x)
    tl.store(out + at, y * tl.load(up + at, inside, 0), inside)


@triton.jit
def _soft_cap(
    x: tl.tensor, out: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    at, inside = _place(WIDTH, COLUMNS)
    tanh = 2 * tl.sigmoid(2 * tl.load(x + at, inside, 0) / cap) - 1
    tl.store(out + at, cap * tanh, inside)


def activate(activation: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    rows, width = gate.shape
    out = gate.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, _COLUMNS)](
        gate.contiguous(), up.contiguous(), out, activation, width, _COLUMNS
    )
    return out


def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _soft_cap[rows, triton.cdiv(width, _COLUMNS)](x.contiguous(), out, float(cap), width, _COLUMNS)
    return out
