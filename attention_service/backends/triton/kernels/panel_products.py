"""The three kernels that read panels. matmul.py launches them.

A job is one matrix of a stack, with its own part of the input and of the result:

    x      [tokens, jobs, COLUMNS], with the two given strides
    out    [tokens, jobs, rows]

The two products take tuples of stacks that share their type and their input, and each program works
on one of those.
"""

import triton
import triton.language as tl

from attention_service.backends.triton.kernels.panel_decoding import decode_floats, decode_runs
from attention_service.memory.panel_layouts import PANEL_ROWS

_ROWS = tl.constexpr(PANEL_ROWS)


@triton.jit
def _share(stacks: tl.tuple, outs: tl.tuple, heights: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """This program's stack, result, number of rows and first row."""
    tile = tl.program_id(0)
    stack, out, rows = stacks[0], outs[0], heights[0]
    for later in tl.static_range(1, len(stacks)):
        tiles = tl.cdiv(rows, ROWS)
        if tile >= tiles:
            tile -= tiles
            stack, out, rows = stacks[later], outs[later], heights[later]
    return stack, out, rows, tile * ROWS


@triton.jit
def _panels(
    stack: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Where each row's panel starts. Rows beyond the last panel read that one, and need no mask."""
    panels = tl.cdiv(rows, _ROWS)
    panel = matrix * panels + tl.minimum(row // _ROWS, panels - 1)
    return stack + panel.to(tl.int64) * (COLUMNS // L.block_columns * L.block_bytes)


@triton.jit
def _unstacked(values: tl.tensor) -> tl.tuple:
    """From [a, b, 4] to four of [a, b, 1]. It moves nothing, since a thread holds all four."""
    even, odd = tl.split(values.reshape(values.shape[0], values.shape[1], 1, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _run_products(
    x: tl.tensor,
    panel: tl.tensor,
    lane: tl.tensor,
    run: tl.tensor,
    table: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    """Applies a group's scale and bias once, to its sums, and not to each weight."""
    codes, gains, scales, biases = decode_runs(panel, lane, run, table, L)
    QUADS: tl.constexpr = 8 // len(scales)
    x += run * 32 + tl.arange(0, 4)[None, None, :]
    for quad in tl.static_range(8):
        inputs = _unstacked(tl.load(x + 4 * quad))
        for i in tl.static_range(4):
            product = codes[4 * quad + i] * (inputs[i] * gains[4 * quad + i])
            if quad % QUADS == 0 and i == 0:
                products, input_sum = product, inputs[i]
            else:
                products += product
                input_sum += inputs[i]
        if quad % QUADS == QUADS - 1:
            part = products * scales[quad // QUADS] + input_sum * biases[quad // QUADS]
            if quad < QUADS:
                total = part
            else:
                total += part
    return total


@triton.jit
def _float_products(
    x: tl.tensor,
    panel: tl.tensor,
    lane: tl.tensor,
    first: tl.tensor,
    total: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Adds the products of eight columns to the total."""
    for part in tl.static_range(0, 8, 4):
        column = first + part + tl.arange(0, 4)[None, None, :]
        inputs = _unstacked(tl.load(x + column, column < COLUMNS, 0.0))
        for i in tl.static_range(4):
            if COLUMNS % 8:
                inside = tl.minimum(first + part + i, COLUMNS - 1)
            else:
                inside = tl.minimum(first, COLUMNS - 8) + part + i
            total += decode_floats(panel, lane, inside, L) * inputs[i]
    return total


@triton.jit
def matvec_sums(
    x: tl.tensor,
    stack: tl.tensor,
    matrix: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[tokens, ROWS], where x is [tokens, 1, 1] and points at their rows.

    Tensors are [tokens, cells, lanes]. A cell is what one thread takes in a turn: WIDTH columns of
    the LANES rows that a 16-byte load holds. The input is loaded in that shape too, with columns in
    place of rows. Triton then gives every load the same layout, and threads exchange nothing
    before the last sum.
    """
    TOKENS: tl.constexpr = x.shape[0]
    ACROSS: tl.constexpr = ROWS // LANES
    CELLS: tl.constexpr = STEP // WIDTH * ACROSS
    cell = tl.arange(0, CELLS)[None, :, None]
    cell_row = first_row + cell % ACROSS * LANES
    panel = _panels(stack, matrix, cell_row, rows, COLUMNS, L)
    lane = (cell_row // LANES % (_ROWS // LANES)) * LANES + tl.arange(0, LANES)[None, None, :]
    total = tl.zeros((TOKENS, CELLS, LANES), tl.float32)
    for start in range(0, (COLUMNS + WIDTH - 1) // WIDTH, STEP // WIDTH):
        run = start + cell // ACROSS
        if L.family == "floats":
            total = _float_products(x, panel, lane, run * WIDTH, total, COLUMNS, L)
        elif COLUMNS % STEP == 0:
            total += _run_products(x, panel, lane, run, table, L)
        else:
            inside = tl.minimum(run, COLUMNS // WIDTH - 1)
            total += tl.where(run == inside, _run_products(x, panel, lane, inside, table, L), 0)
    return tl.sum(total.reshape(TOKENS, STEP // WIDTH, ROWS), 1)


@triton.jit(do_not_specialize=["tokens"])
def matvec(
    x: tl.tensor,
    stacks: tl.tuple,
    outs: tl.tuple,
    heights: tl.tuple,
    table: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    job_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """All in f32. The grid is tiles of rows, by jobs, by tiles of tokens."""
    stack, out, rows, first_row = _share(stacks, outs, heights, ROWS)
    job = tl.program_id(1)
    token = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    x += job.to(tl.int64) * job_stride + tl.minimum(token, tokens - 1)[:, None, None] * token_stride
    sums = matvec_sums(x, stack, job, first_row, rows, table, COLUMNS, L, ROWS, STEP, LANES, WIDTH)

    row = first_row + tl.arange(0, ROWS)[None, :]
    vector = token[:, None] * tl.num_programs(1) + job
    tl.store(out + vector.to(tl.int64) * rows + row, sums, (token[:, None] < tokens) & (row < rows))


@triton.jit
def _stacked(columns: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Every STRIDE-th of 32 tensors, joined in order along new last dimensions of two."""
    if STRIDE == 32:
        joined = columns[FIRST]
    else:
        even = _stacked(columns, FIRST, 2 * STRIDE)
        joined = tl.join(even, _stacked(columns, FIRST + STRIDE, 2 * STRIDE))
    return joined


@triton.jit
def _tile(
    panel: tl.tensor,
    lane: tl.tensor,
    start: tl.tensor,
    table: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, STEP] weights from column `start` on. Those beyond the last repeat earlier ones."""
    if L.family == "floats":
        column = tl.minimum(start + tl.arange(0, STEP)[None, :], COLUMNS - 1)
        tile = decode_floats(panel, lane, column, L).to(TYPE)
    else:
        run = tl.minimum(start // 32 + tl.arange(0, STEP // 32)[None, :], COLUMNS // 32 - 1)
        codes, gains, scales, biases = decode_runs(panel, lane, run, table, L)
        GROUP: tl.constexpr = 32 // len(scales)
        columns: tl.tuple = ()
        for j in tl.static_range(32):
            columns += (codes[j] * gains[j] * scales[j // GROUP] + biases[j // GROUP],)
        tile = _stacked(columns, 0, 1).reshape(lane.shape[0], STEP).to(TYPE)
    return tile


@triton.jit
def tile_sums(
    x: tl.tensor,
    is_real: tl.tensor,
    stack: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens], where `row` is a column, and x is [1, tokens] and points at their rows."""
    panel = _panels(stack, matrix, row, rows, COLUMNS, L)
    total = tl.zeros((row.shape[0], x.shape[1]), tl.float32)
    for start in range(0, COLUMNS, STEP):
        weights = _tile(panel, row % _ROWS, start, table, COLUMNS, L, STEP, DOT)
        column = start + tl.arange(0, STEP)[:, None]
        inputs = tl.load(x + column, is_real & (column < COLUMNS), 0.0)
        total = tl.dot(weights, inputs.to(DOT), total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def tiled_matmul(
    x: tl.tensor,
    stacks: tl.tuple,
    outs: tl.tuple,
    heights: tl.tuple,
    table: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    job_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Rounds both factors to DOT, for at most TOKENS tokens. The grid is row tiles by jobs."""
    stack, out, rows, first_row = _share(stacks, outs, heights, ROWS)
    job = tl.program_id(1)
    token = tl.arange(0, TOKENS)[None, :]
    x += job.to(tl.int64) * job_stride + token.to(tl.int64) * token_stride

    row = first_row + tl.arange(0, ROWS)[:, None]
    total = tile_sums(x, token < tokens, stack, job, row, rows, table, COLUMNS, L, STEP, DOT)

    vector = token * tl.num_programs(1) + job
    tl.store(out + vector.to(tl.int64) * rows + row, total, (token < tokens) & (row < rows))


@triton.jit(do_not_specialize=["first_job", "slab_start", "slab_rows"])
def expand(
    stack: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    first_job: tl.tensor,
    slab_start: tl.tensor,
    slab_rows: tl.tensor,
    COLUMNS: tl.constexpr,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """out: [jobs, slab_rows, COLUMNS]. The grid is tiles of rows, by tiles of columns, by jobs."""
    job = tl.program_id(2)
    start = tl.program_id(1) * STEP
    slab_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row = slab_start // _ROWS * _ROWS + slab_row  # a slab starts at a panel
    panel = _panels(stack, first_job + job, row, rows, COLUMNS, L)
    tile = _tile(panel, slab_row % _ROWS, start, table, COLUMNS, L, STEP, out.dtype.element_ty)
    column = start + tl.arange(0, STEP)[None, :]
    place = (job * slab_rows + slab_row).to(tl.int64) * COLUMNS + column
    tl.store(out + place, tile, (slab_row < slab_rows) & (column < COLUMNS))
