"""Products of tokens with the experts that they chose. ops.py launches them.

A pair is a token and one of its choices, numbered token * top_k + choice. Both products take one
matrix, or gate and up together, whose results they put through the activation:

    x       [pairs // SHARED, COLUMNS]
    memory  uint8 [slots, STRIDE], with the matrices at the bytes AT
    slots   int32 [experts], negative for an expert that is elsewhere
    out     [pairs, HEIGHT]

Views whose alignment differs from step to step are not specialised on it, so that nothing is
compiled while serving.
"""

import triton
import triton.language as tl

from attention_service.backends.triton.kernels.activations import activated
from attention_service.backends.triton.kernels.panel_products import matvec_sums, tile_sums


@triton.jit
def _finished(
    sums: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    if scale is not None:
        sums *= tl.load(scale + expert)
    if bias is not None:
        sums += tl.load(bias + expert * HEIGHT + row, row < HEIGHT, 0.0)
    return sums


@triton.jit(do_not_specialize_on_alignment=["ids", "slots"])
def pair_matvec(
    x: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    memory: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    up_table: tl.tensor,
    up_scale: tl.tensor,
    up_bias: tl.tensor,
    SHARED: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT: tl.constexpr,
    L: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    ACTIVATION: tl.constexpr = None,
    GATE_LIMIT: tl.constexpr = 0.0,
    UP_LIMIT: tl.constexpr = 0.0,
    UP_AT: tl.constexpr = None,
    UP_L: tl.constexpr = None,
    UP_LANES: tl.constexpr = None,
    UP_WIDTH: tl.constexpr = None,
) -> None:
    """All in f32. The grid is tiles of rows by pairs. An expert that is elsewhere gives zeros."""
    pair = tl.program_id(1)
    expert = tl.load(ids + pair)
    slot = tl.load(slots + expert)
    first_row = tl.program_id(0) * ROWS
    row = first_row + tl.arange(0, ROWS)[None, :]
    x += pair // SHARED * COLUMNS + tl.zeros((1, 1, 1), tl.int32)
    sums = tl.zeros((1, ROWS), tl.float32)
    if slot >= 0:
        memory += slot.to(tl.int64) * STRIDE
        sums = matvec_sums(
            x, memory + AT, 0, first_row, HEIGHT, table, COLUMNS, L, ROWS, STEP, LANES, WIDTH
        )
        sums = _finished(sums, scale, bias, expert, row, HEIGHT)
        up = sums
        if UP_AT is not None:
            up = matvec_sums(
                x, memory + UP_AT, 0, first_row, HEIGHT, up_table,
                COLUMNS, UP_L, ROWS, STEP, UP_LANES, UP_WIDTH,
            )  # fmt: skip
            up = _finished(up, up_scale, up_bias, expert, row, HEIGHT)
        if ACTIVATION is not None:
            sums = activated(sums, up, ACTIVATION, GATE_LIMIT, UP_LIMIT)
    tl.store(out + pair * HEIGHT + row, sums, row < HEIGHT)


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["ids"])
def group_pairs(
    ids: tl.tensor, order: tl.tensor, starts: tl.tensor, pairs: tl.tensor, STEP: tl.constexpr
) -> None:
    """A counting sort by expert, with a program for each. The last of `starts` is the end."""
    expert = tl.program_id(0)
    lower = tl.zeros((STEP,), tl.int32)
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        lower += (tl.load(ids + pair, pair < pairs, 1 << 30) < expert).to(tl.int32)
    place = tl.sum(lower)
    tl.store(starts + expert, place)
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        own = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, pair, own > 0)
        place += tl.sum(own)
    if expert == tl.num_programs(0) - 1:
        tl.store(starts + expert + 1, place)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def grouped_matmul(
    x: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    memory: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    up_table: tl.tensor,
    up_scale: tl.tensor,
    up_bias: tl.tensor,
    SHARED: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT: tl.constexpr,
    L: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    DOT: tl.constexpr,
    ACTIVATION: tl.constexpr = None,
    GATE_LIMIT: tl.constexpr = 0.0,
    UP_LIMIT: tl.constexpr = 0.0,
    UP_AT: tl.constexpr = None,
    UP_L: tl.constexpr = None,
) -> None:
    """Rounds both factors to DOT. It writes nothing for an expert that is elsewhere.

    The grid is tiles of rows, by the programs that take an expert's tiles of pairs in turn, by
    experts. So those that run together read the same weights.
    """
    expert = tl.program_id(2)
    slot = tl.load(slots + expert)
    if slot < 0:
        return
    memory += slot.to(tl.int64) * STRIDE
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    begin = tl.load(starts + expert) + tl.program_id(1) * PAIRS
    end = tl.load(starts + expert + 1)
    for first in range(begin, end, tl.num_programs(1) * PAIRS):
        place = first + tl.arange(0, PAIRS)[None, :]
        is_real = place < end
        pair = tl.load(order + place, is_real, 0).to(tl.int64)
        inputs = x + pair // SHARED * COLUMNS
        sums = tile_sums(inputs, is_real, memory + AT, 0, row, HEIGHT, table, COLUMNS, L, STEP, DOT)
        sums = _finished(sums, scale, bias, expert, row, HEIGHT)
        up = sums
        if UP_AT is not None:
            up = tile_sums(
                inputs, is_real, memory + UP_AT, 0, row, HEIGHT, up_table, COLUMNS, UP_L, STEP, DOT
            )
            up = _finished(up, up_scale, up_bias, expert, row, HEIGHT)
        if ACTIVATION is not None:
            sums = activated(sums, up, ACTIVATION, GATE_LIMIT, UP_LIMIT)
        tl.store(out + pair * HEIGHT + row, sums, is_real & (row < HEIGHT))


@triton.jit(do_not_specialize_on_alignment=["weights"])
def sum_pairs(
    outputs: tl.tensor,
    weights: tl.tensor,
    node_sums: tl.tensor,
    node_rows: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is tokens by parts of a row."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    total = tl.zeros((COLUMNS,), tl.float32)
    if node_sums is not None:
        row = token if node_rows is None else tl.load(node_rows + token).to(tl.int64)
        at = row * HIDDEN + column
        total = tl.load(node_sums + at, inside & (at >= 0), 0.0)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        values = tl.load(outputs + pair * HIDDEN + column, inside, 0.0).to(tl.float32)
        total += values * tl.load(weights + pair)
    tl.store(out + token * HIDDEN + column, total, inside)
