"""RMS norms, with the additions and the gates around them."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from attention_service.ops import Branch, Norm, Update


@triton.jit
def _normalized(x: tl.tensor, norm: tl.tuple, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """x is zero beyond its width, and so is the result."""
    vector, epsilon = norm
    factor = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    return x * factor * tl.load(vector + column, column < WIDTH, 0)


@triton.jit
def _rms_norm(
    x: tl.tensor,
    norm: tl.tuple,
    gate: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    y = _normalized(tl.load(x + at, column < WIDTH, 0), norm, column, WIDTH)
    if gate is not None:
        logits = tl.load(gate + at, column < WIDTH, 0)
        y *= logits * tl.sigmoid(logits)
    tl.store(out + at, y, column < WIDTH)


@triton.jit
def _finished(
    values: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    norm: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One row of a branch."""
    y = tl.load(values + row * WIDTH + column, column < WIDTH, 0)
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0)
    if gate is not None:
        y *= tl.sigmoid(tl.load(gate + row))
    if norm is not None:
        y = _normalized(y, norm, column, WIDTH)
    return y


@triton.jit
def _add_norm(
    x: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    update_norm: tl.tuple,
    scale: tl.tensor,
    stream_scale: tl.tensor,
    norms: tl.tuple,
    stream: tl.tensor,
    outs: tl.tuple,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    at = row * WIDTH + column
    y = _finished(*first, row, column, WIDTH)
    if second[0] is not None:
        y += _finished(*second, row, column, WIDTH)
    if update_norm is not None:
        y = _normalized(y, update_norm, column, WIDTH)
    y = (tl.load(x + at, column < WIDTH, 0) + scale * y) * stream_scale
    tl.store(stream + at, y, column < WIDTH)
    for i in tl.static_range(len(outs)):
        tl.store(outs[i] + at, _normalized(y, norms[i], column, WIDTH), column < WIDTH)


def _one_program_for(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"WIDTH": width, "COLUMNS": columns, "num_warps": min(max(columns // 256, 1), 16)}


def _norm_arguments(norm: Norm | None) -> tuple[torch.Tensor, float] | None:
    return (norm.vector, float(norm.epsilon)) if norm else None


def _branch_arguments(branch: Branch | None) -> tuple[object, ...]:
    if branch is None:  # Triton 3.6 cannot compare a tuple that holds a None with None
        return None, None, None, None
    gate = None if branch.gate is None else branch.gate.contiguous()
    return branch.values.contiguous(), branch.bias, gate, _norm_arguments(branch.norm)


def rms_norm(x: torch.Tensor, norm: Norm, gate: torch.Tensor | None = None) -> torch.Tensor:
    """Of each run of as many values as the norm has, times SiLU(gate) if that is given."""
    width = len(norm.vector)
    out = x.new_empty(x.shape)
    gate = None if gate is None else gate.contiguous()
    _rms_norm[(x.numel() // width,)](
        x.contiguous(), _norm_arguments(norm), gate, out, **_one_program_for(width)
    )
    return out


def add_norm(
    x: torch.Tensor, update: Update, norms: Sequence[Norm], scale: float, stream_scale: float
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    stream = x.new_empty(x.shape)
    outs = [x.new_empty(x.shape) for _ in norms]
    _add_norm[(len(x),)](
        *(x.contiguous(), _branch_arguments(update.first), _branch_arguments(update.second)),
        *(_norm_arguments(update.norm), float(scale), float(stream_scale)),
        *(tuple(map(_norm_arguments, norms)), stream, tuple(outs)),
        **_one_program_for(x.shape[1]),
    )
    return stream, outs
