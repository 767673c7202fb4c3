"""Matmul on weights that stay quantised. planes.py gives their layout."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attention_service.planes import RUN

_FIELDS = ("codes", "high_codes", "scales", "sub_scales", "min_scales", "sub_mins")
_RUN = tl.constexpr(RUN)
_FEW_TOKENS = 64


@dataclass(frozen=True, slots=True)
class Matrix:
    type: str
    shape: tuple[int, int, int]  # matrices, rows and columns
    planes: dict[str, torch.Tensor]


@triton.jit
def _bits(plane: tl.tensor, runs: tl.tensor, BITS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """[ROWS, RUN] codes. `runs` counts each row's run from the start of the plane."""
    WIDTH: tl.constexpr = _RUN * BITS // 8
    packed = tl.load(plane + runs[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]).to(tl.int32)
    shifts = tl.arange(0, 8 // BITS) * BITS
    return tl.reshape((packed[:, None, :] >> shifts[None, :, None]) & ((1 << BITS) - 1), ROWS, _RUN)


@triton.jit
def spread(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Repeats each column."""
    wide = tl.broadcast_to(values[:, :, None], values.shape[0], values.shape[1], TIMES)
    return tl.reshape(wide, values.shape[0], values.shape[1] * TIMES)


@triton.jit
def _group_scales(
    scales: tl.tensor, subs: tl.tensor, runs: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    COUNT: tl.constexpr = _RUN // GROUP
    sub = tl.load(subs + runs[:, None] * COUNT + tl.arange(0, COUNT)[None, :]).to(tl.float32)
    return spread(sub * tl.load(scales + runs // 2).to(tl.float32)[:, None], GROUP)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    high_codes: tl.tensor,
    scales: tl.tensor,
    sub_scales: tl.tensor,
    min_scales: tl.tensor,
    sub_mins: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TYPE: tl.constexpr,
    DOT: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """x: [tokens, matrices, columns]. out: [tokens, matrices, rows]."""
    matrix, matrices = tl.program_id(2), tl.num_programs(2)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    vector = (token * matrices + matrix).to(tl.int64)
    # Rows beyond the last read that one again, so that no load of a K-quant needs a mask.
    stored = (matrix * rows + tl.minimum(row, rows - 1)).to(tl.int64)
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for first in range(0, columns, _RUN):
        column = first + tl.arange(0, _RUN)
        inside = (column < columns)[None, :]
        if TYPE == "Q4_K" or (TYPE == "Q5_K" or TYPE == "Q6_K"):
            runs = stored * (columns // _RUN) + first // _RUN
            code = _bits(codes, runs, 4, ROWS)
            if TYPE == "Q6_K":
                code += (_bits(high_codes, runs, 2, ROWS) << 4) - 32
                w = code.to(tl.float32) * _group_scales(scales, sub_scales, runs, 16)
            else:
                if TYPE == "Q5_K":
                    code += _bits(high_codes, runs, 1, ROWS) << 4
                w = code.to(tl.float32) * _group_scales(scales, sub_scales, runs, 32)
                w -= _group_scales(min_scales, sub_mins, runs, 32)
        else:
            w = tl.load(codes + stored[:, None] * columns + column[None, :], inside, 0).to(
                tl.float32
            )
            if TYPE == "Q8_0":
                block = (first // 32 + tl.arange(0, _RUN // 32))[None, :]
                scale = tl.load(
                    scales + stored[:, None] * (columns // 32) + block, block < columns // 32, 0
                )
                w *= spread(scale.to(tl.float32), 32)
        present = (token < tokens)[:, None] & inside
        values = tl.load(x + vector[:, None] * columns + column[None, :], present, 0)
        total = tl.dot(values.to(DOT), tl.trans(w.to(DOT)), total)
    present = (token < tokens)[:, None] & (row < rows)[None, :]
    tl.store(out + vector[:, None] * rows + row[None, :], total, present)


def matmul(x: torch.Tensor, matrix: Matrix, dot: tl.dtype) -> torch.Tensor:
    """Each head of x times the transpose of its matrix, with both rounded to `dot`."""
    (count, rows, columns), tokens = matrix.shape, len(x)
    out = x.new_empty(tokens, count * rows)
    # A few tokens are bound by reading the weights, which takes many small programs.
    tile_tokens, tile_rows, warps = (16, 16, 2) if tokens <= _FEW_TOKENS else (64, 64, 8)
    grid = triton.cdiv(tokens, tile_tokens), triton.cdiv(rows, tile_rows), count
    planes = [matrix.planes.get(field) for field in _FIELDS]
    if tokens:
        _matmul[grid](
            *(x.contiguous(), out, *planes, tokens, rows, columns),
            TYPE=matrix.type,
            DOT=dot,
            TOKENS=tile_tokens,
            ROWS=tile_rows,
            num_warps=warps,
            num_stages=3 if tokens <= _FEW_TOKENS else 2,
        )
    return out
