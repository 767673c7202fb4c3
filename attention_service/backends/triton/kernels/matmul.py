"""Products with matrices that stay in their panels. docs/gpu-kernels.md describes the kernels."""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from attention_service.backends.torch.panels import PanelMatrix, slabs
from attention_service.backends.torch.tiles import (
    MATVEC_TOKENS,
    Tiles,
    cell_shape,
    default_tiles,
    interpreter_tiles,
    is_f32,
    matvec_registers,
    token_class,
)
from attention_service.backends.triton.kernels import panel_products

_SCRATCH_BYTES = 64 << 20  # of expanded weights
_EXPANDED_TILES = Tiles(rows=32, columns=256, warps=4, stages=1)
_META_PROCESSORS = 132  # kernels that are only compiled get the tiles of an H100
DOT_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def project(x: Tensor, matrices: Sequence[PanelMatrix]) -> list[Tensor]:
    """Each head of x times the transpose of its own matrix, in each of the stacks.

    x is f32 [tokens, count * columns], and each result a contiguous [tokens, count * rows].
    """
    heads = x.unflatten(1, (matrices[0].count, matrices[0].columns))
    return [out.flatten(1) for out in multiply(heads, matrices)]


def multiply(
    x: Tensor,
    matrices: Sequence[PanelMatrix],
    dot: torch.dtype | None = None,
) -> list[Tensor]:
    """For each stack, out[:, job] = x[:, job] @ stack[job].T.

    x is f32 [tokens, jobs, columns], and each result a contiguous f32 [tokens, jobs, rows]. Beyond
    a few tokens both factors are rounded to `dot`, unless the matrix is F32. Short of a prompt's
    tokens, the stacks of one type take one launch.
    """
    tokens, jobs, columns = x.shape
    assert all(matrix.columns == columns for matrix in matrices)
    assert all(jobs == matrix.count for matrix in matrices)
    outs = [x.new_empty(tokens, jobs, matrix.rows) for matrix in matrices]
    if not tokens or not jobs:
        return outs
    if x.stride(2) != 1:
        x = x.contiguous()
    dot = dot or dot_type(x.device)

    for kind in dict.fromkeys(matrix.type for matrix in matrices):
        joined = [pair for pair in zip(matrices, outs, strict=True) if pair[0].type == kind]
        most_tokens = token_class(joined[0][0].layout, tokens)
        if most_tokens is None:
            for matrix, out in joined:
                _multiply_expanded(x, matrix, dot, out)
        else:
            _multiply_in_panels(x, joined, dot, most_tokens)
    return outs


def dot_type(device: torch.device) -> torch.dtype:
    """Activations overflow f16, and the interpreter cannot multiply bf16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


@cache
def processors_of(device: torch.device) -> int:
    if device.type != "cuda":
        return _META_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def untuned_tiles(matrix: PanelMatrix, jobs: int, most_tokens: int) -> Tiles:
    device = matrix.panels.device
    if device.type == "cpu":
        return interpreter_tiles(matrix.rows, matrix.columns)
    rows = jobs * matrix.rows
    return default_tiles(matrix.layout, rows, matrix.columns, most_tokens, processors_of(device))


def _multiply_in_panels(
    x: Tensor,
    joined: list[tuple[PanelMatrix, Tensor]],
    dot: torch.dtype,
    most_tokens: int,
) -> None:
    tokens, jobs, columns = x.shape
    matrices, outs = zip(*joined, strict=True)
    tallest = max(matrices, key=lambda matrix: matrix.rows)
    tiles = tallest.tiles.get(most_tokens) or untuned_tiles(tallest, jobs, most_tokens)
    heights = tuple(matrix.rows for matrix in matrices)
    row_tiles = sum(triton.cdiv(rows, tiles.rows) for rows in heights)
    if most_tokens <= MATVEC_TOKENS:
        kernel = panel_products.matvec
        cell_rows, cell_columns = cell_shape(tallest.layout)
        registers = matvec_registers(tallest.layout, most_tokens)
        options = {"LANES": cell_rows, "WIDTH": cell_columns, "maxnreg": registers}
    else:
        kernel = panel_products.tiled_matmul
        options = {"DOT": DOT_TYPES[dot]}
    kernel[row_tiles, jobs, triton.cdiv(tokens, most_tokens)](
        x,
        tuple(matrix.panels for matrix in matrices),
        outs,
        heights,
        tallest.table,
        tokens,
        x.stride(0),
        x.stride(1),
        COLUMNS=columns,
        L=tallest.layout,
        TOKENS=most_tokens,
        ROWS=tiles.rows,
        STEP=tiles.columns,
        num_warps=tiles.warps,
        enable_fp_fusion=True,
        num_stages=tiles.stages,
        **options,
    )


def _multiply_expanded(x: Tensor, matrix: PanelMatrix, dot: torch.dtype, out: Tensor) -> None:
    dtype = torch.float32 if is_f32(matrix.layout) else dot
    inputs = x.transpose(0, 1).to(dtype)
    most_values = _SCRATCH_BYTES // dtype.itemsize
    for jobs, rows in slabs(len(inputs), matrix.rows, matrix.columns, most_values):
        products = _f32_bmm(inputs[jobs], expand(matrix, jobs, rows, dtype).mT)
        out[:, jobs, rows].copy_(products.transpose(0, 1))


def _f32_bmm(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != torch.float32:
        return torch.bmm(a, b, out_dtype=torch.float32)  # which torch has only there
    return torch.bmm(a.float(), b.float())


def expand(matrix: PanelMatrix, jobs: slice, rows: slice, dtype: torch.dtype) -> Tensor:
    """The values of these jobs' matrices, as [jobs, rows, columns]. The rows start at a panel."""
    job_count = jobs.stop - jobs.start
    row_count = rows.stop - rows.start
    out = matrix.panels.new_empty(job_count, row_count, matrix.columns, dtype=dtype)
    tiles = interpreter_tiles(row_count, matrix.columns) if out.is_cpu else _EXPANDED_TILES
    grid = triton.cdiv(row_count, tiles.rows), triton.cdiv(matrix.columns, tiles.columns), job_count
    panel_products.expand[grid](
        matrix.panels,
        out,
        matrix.table,
        matrix.rows,
        jobs.start,
        rows.start,
        row_count,
        COLUMNS=matrix.columns,
        L=matrix.layout,
        ROWS=tiles.rows,
        STEP=tiles.columns,
        num_warps=tiles.warps,
        enable_fp_fusion=True,
    )
    return out
