"""Where each field lies in the blocks of kernels/layouts.h and kernels/grid_layout.h.

A panel is 32 rows, stored as blocks from left to right. A block starts with its codes, in runs of
32 columns. A run is a few lines, and a line is a 32-bit word for each row. Every later field is an
array with the row as its last index. Names that end in `_at` are offsets in bytes within a block.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

from moesplit.host.cpu import grid_of

PANEL_ROWS = 32
RUN_COLUMNS = 32
LINE_BYTES = 4 * PANEL_ROWS
GRID_ZERO = 64

Codes: TypeAlias = Literal["planes", "bytes", "codebook", "signs"]
Signs: TypeAlias = Literal["each", "even_octet", "octet", "run"]


@dataclass(frozen=True, slots=True)
class FloatLayout:
    """A block is one column."""

    scalar: Literal["f32", "f16", "bf16", "f8"]
    block_bytes: int
    block_columns: int = 1
    family: str = "floats"


@dataclass(frozen=True, slots=True)
class Block32Layout:
    """value = scale * (code - zero) + bias."""

    codes: Codes
    lines: int  # in a run
    zero: int
    exponent_scales: bool  # a byte e for 2 ** (e - 128), in place of an f16
    scales_at: int
    biases_at: int  # 0 without biases
    block_bytes: int
    block_columns: int = 32
    family: str = "block32"


@dataclass(frozen=True, slots=True)
class RunsLayout:
    """value = scale * (code - zero), where a sign's code is 0 or 2."""

    codes: Codes
    lines: int
    zero: int
    fp8_scales: bool  # half of an 8-bit float for every 16 columns, in place of one f16
    scales_at: int
    block_bytes: int
    block_columns: int
    family: str = "runs"


@dataclass(frozen=True, slots=True)
class Block256Layout:
    """value = scale * group scale * (code - zero) - min scale * group min."""

    codes: Codes
    lines: int
    zero: int
    groups: int  # in a run
    group_bits: int  # 8, signed, or 4
    group_scales_at: int
    group_mins_at: int  # 0 without mins
    scales_at: int
    min_scales_at: int
    block_bytes: int
    block_columns: int = 256
    family: str = "block256"


@dataclass(frozen=True, slots=True)
class GridLayout:
    """value = factor * scale * (2 * group scale + 1) * the signed entry of a table.

    Each run of a row has a spare word. From its lowest bit, that holds the high bits of the even
    indices and of the odd ones, the group scales, and any signs that have no line.
    """

    width: int  # weights in an entry
    high_bits: int  # of an index, above its low byte
    signs: Signs
    groups: int
    group_bits: int
    factor: float
    lines: int
    group_scales_bit: int  # in the spare word
    signs_bit: int
    spare_bytes: int
    spare_at: int
    scales_at: int
    block_bytes: int
    zero: int = GRID_ZERO
    block_columns: int = 256
    family: str = "grid"


Layout: TypeAlias = FloatLayout | Block32Layout | RunsLayout | Block256Layout | GridLayout

_HALVES_BYTES = 2 * PANEL_ROWS


def _block32(
    codes: Codes, lines: int, zero: int, biased: bool = False, exponent_scales: bool = False
) -> Block32Layout:
    scales_at = lines * LINE_BYTES
    scales_end = scales_at + (PANEL_ROWS if exponent_scales else _HALVES_BYTES)
    return Block32Layout(
        codes=codes,
        lines=lines,
        zero=zero,
        exponent_scales=exponent_scales,
        scales_at=scales_at,
        biases_at=scales_end if biased else 0,
        block_bytes=scales_end + biased * _HALVES_BYTES,
    )


def _runs(codes: Codes, lines: int, zero: int, runs: int, fp8_scales: bool = False) -> RunsLayout:
    scales_at = runs * lines * LINE_BYTES
    scale_bytes = 2 * runs * PANEL_ROWS if fp8_scales else _HALVES_BYTES
    columns = runs * RUN_COLUMNS
    return RunsLayout(codes, lines, zero, fp8_scales, scales_at, scales_at + scale_bytes, columns)


def _block256(
    codes: Codes, lines: int, zero: int, groups: int, group_bits: int = 8, mins: bool = False
) -> Block256Layout:
    codes_end = 8 * lines * LINE_BYTES
    group_bytes = groups * group_bits * PANEL_ROWS  # of eight runs
    scales_at = codes_end + (1 + mins) * group_bytes
    return Block256Layout(
        codes=codes,
        lines=lines,
        zero=zero,
        groups=groups,
        group_bits=group_bits,
        group_scales_at=codes_end,
        group_mins_at=codes_end + group_bytes if mins else 0,
        scales_at=scales_at,
        min_scales_at=scales_at + _HALVES_BYTES if mins else 0,
        block_bytes=scales_at + (1 + mins) * _HALVES_BYTES,
    )


def _grid(entries: int, width: int, signs: Signs, groups: int, factor: float) -> GridLayout:
    has_sign_line = signs in ("each", "even_octet")
    group_bits = 4 if has_sign_line else 3
    high_bits = (entries - 1).bit_length() - 8
    indices = RUN_COLUMNS // width
    signs_bit = indices * high_bits + groups * group_bits
    # With even octets, the spare word's last four bits lie in the sign line.
    spare_bits = signs_bit + {"each": 0, "even_octet": -4, "octet": 4, "run": 1}[signs]
    spare_bytes = (spare_bits + 7) // 8
    lines = indices // 4 + has_sign_line
    spare_at = 8 * lines * LINE_BYTES
    scales_at = spare_at + 8 * spare_bytes * PANEL_ROWS
    return GridLayout(
        width=width,
        high_bits=high_bits,
        signs=signs,
        groups=groups,
        group_bits=group_bits,
        factor=factor,
        lines=lines,
        group_scales_bit=indices * high_bits,
        signs_bit=signs_bit,
        spare_bytes=spare_bytes,
        spare_at=spare_at,
        scales_at=scales_at,
        block_bytes=scales_at + _HALVES_BYTES,
    )


LAYOUTS: dict[str, Layout] = {
    "F32": FloatLayout("f32", 4 * PANEL_ROWS),
    "F16": FloatLayout("f16", 2 * PANEL_ROWS),
    "BF16": FloatLayout("bf16", 2 * PANEL_ROWS),
    "F8_E4M3": FloatLayout("f8", PANEL_ROWS),
    "Q1_0": _runs("signs", 1, zero=1, runs=4),
    "Q2_0": _runs("planes", 2, zero=1, runs=2),
    "NVFP4": _runs("codebook", 4, zero=12, runs=2, fp8_scales=True),
    "Q4_0": _block32("planes", 4, zero=8),
    "Q4_1": _block32("planes", 4, zero=0, biased=True),
    "Q5_0": _block32("planes", 5, zero=16),
    "Q5_1": _block32("planes", 5, zero=0, biased=True),
    "Q8_0": _block32("bytes", 8, zero=128),
    "IQ4_NL": _block32("codebook", 4, zero=128),
    "MXFP4": _block32("codebook", 4, zero=12, exponent_scales=True),
    "Q2_K": _block256("planes", 2, zero=0, groups=2, group_bits=4, mins=True),
    "Q3_K": _block256("planes", 3, zero=4, groups=2),
    "Q4_K": _block256("planes", 4, zero=0, groups=1, mins=True),
    "Q5_K": _block256("planes", 5, zero=0, groups=1, mins=True),
    "Q6_K": _block256("planes", 6, zero=32, groups=2),
    "IQ4_XS": _block256("codebook", 4, zero=128, groups=1),
    "IQ1_S": _grid(2048, 8, "run", groups=1, factor=0.125),
    "IQ1_M": _grid(2048, 8, "octet", groups=2, factor=0.125),
    "IQ2_XXS": _grid(256, 8, "even_octet", groups=1, factor=0.125),
    "IQ2_XS": _grid(512, 8, "even_octet", groups=2, factor=0.125),
    "IQ2_S": _grid(1024, 8, "each", groups=2, factor=0.125),
    "IQ3_XXS": _grid(256, 4, "even_octet", groups=1, factor=0.25),
    "IQ3_S": _grid(512, 4, "each", groups=1, factor=1.0),
}


def code_table(kind: str) -> NDArray[np.uint8] | None:
    """A codebook's sixteen codes, or a grid's [entries, width] codes for a clear sign bit.

    A code is a weight plus the layout's zero.
    """
    layout = LAYOUTS[kind]
    if isinstance(layout, GridLayout):
        entries = np.frombuffer(grid_of(kind), np.int8).reshape(-1, layout.width)
        # The one-bit grids' signs move a weight by an eighth, and do not negate it.
        weights = 8 * entries + 1 if layout.signs in ("octet", "run") else entries
        codes: NDArray[np.uint8] = (weights + layout.zero).astype(np.uint8)
        return codes
    if isinstance(layout, FloatLayout) or layout.codes != "codebook":
        return None
    codec = gguf.quants.MXFP4 if kind.endswith("FP4") else gguf.quants.IQ4_NL
    return np.array([value + layout.zero for value in codec.kvalues], dtype=np.uint8)
