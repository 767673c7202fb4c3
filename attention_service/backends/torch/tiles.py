"""Which matmul kernel takes how many tokens, and the tile sizes that it may be launched with."""

from dataclasses import dataclass

from attention_service.memory.panel_layouts import PANEL_ROWS, RUN_COLUMNS, FloatLayout, Layout

# A kernel is compiled for each class, and takes up to that many tokens in one program.
TOKEN_CLASSES = (1, 2, 4, 16, 64)
MATVEC_TOKENS = 4
_WARP_THREADS = 32


@dataclass(frozen=True, slots=True)
class Tiles:
    """What one program takes in one turn of its loop."""

    rows: int
    columns: int
    warps: int
    stages: int


def token_class(layout: Layout, tokens: int) -> int | None:
    """None for so many tokens that the weights are expanded for torch's matmul."""
    fitting = next((most for most in TOKEN_CLASSES if tokens <= most), None)
    if fitting and is_f32(layout):  # tensor cores would round it
        return min(fitting, MATVEC_TOKENS)
    return fitting


def is_f32(layout: Layout) -> bool:
    return isinstance(layout, FloatLayout) and layout.scalar == "f32"


def cell_shape(layout: Layout) -> tuple[int, int]:
    """The rows and columns that a thread of the matrix-vector kernel takes in a turn."""
    if isinstance(layout, FloatLayout):
        return min(8, 16 * PANEL_ROWS // layout.block_bytes), 8
    return 4, RUN_COLUMNS


def matvec_registers(layout: Layout, tokens: int) -> int:
    """What a thread of the matrix-vector kernel may use.

    Without a figure the assembler saves registers by issuing each load just before its use, and a
    turn then waits for memory several times. With this one it issues nearly all of them first.
    """
    limits = {1: 128, 2: 168, 4: 255} if layout.family == "grid" else {1: 96, 2: 128, 4: 168}
    return limits[tokens]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _matvec_tiles(layout: Layout, columns: int, rows: int, warps: int) -> Tiles:
    """A cell for each thread. Rows that are too short for that get fewer warps, then more rows."""
    cell_rows, cell_columns = cell_shape(layout)
    step = warps * _WARP_THREADS * cell_rows // rows * cell_columns
    # A last turn that is mostly beyond the row costs as much arithmetic as a whole one.
    while step > cell_columns and -columns % step > columns // 7:
        step //= 2
        if warps > 2:
            warps //= 2
        elif rows < 4 * PANEL_ROWS:
            rows *= 2
        else:
            return Tiles(rows, 2 * step, warps, 1)
    return Tiles(rows, step, warps, 1)


def default_tiles(layout: Layout, rows: int, columns: int, tokens: int, processors: int) -> Tiles:
    """`rows` counts those of all jobs, and `tokens` is a class."""
    if tokens > MATVEC_TOKENS:
        tall = rows // 64 >= processors
        return Tiles(64 if tall else 32, 128 if tall or tokens > 16 else 256, 4, 2)
    # Tall tiles read whole cache lines and share the input, but each processor needs a program.
    least = cell_shape(layout)[0] if isinstance(layout, FloatLayout) else 8
    tile_rows = PANEL_ROWS
    while tile_rows > least and rows // tile_rows < processors:
        tile_rows //= 2
    warps = 4 if rows // tile_rows >= 4 * processors else 8
    return _matvec_tiles(layout, columns, tile_rows, warps)


def interpreter_tiles(rows: int, columns: int) -> Tiles:
    """Triton's interpreter takes about as long for a large program as for a small one."""
    tile_rows = min(max(_power_of_two(rows), PANEL_ROWS), 256)
    return Tiles(tile_rows, min(max(_power_of_two(columns), RUN_COLUMNS), 1024), 4, 1)


def candidate_tiles(layout: Layout, columns: int, tokens: int) -> list[Tiles]:
    """Those worth timing beside the default. Each costs a compilation."""
    if tokens > MATVEC_TOKENS:
        return [Tiles(16, 256, 2, 3), Tiles(32, 128, 4, 3), Tiles(64, 128, 4, 3)]
    shapes = [(32, 4), (16, 4), (8, 8)]  # rows and warps
    if tokens == 1:
        shapes += [(32, 8), (16, 8), (8, 4)]
    return list(dict.fromkeys(_matvec_tiles(layout, columns, *shape) for shape in shapes))
