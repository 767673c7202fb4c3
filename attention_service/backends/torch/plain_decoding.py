"""Turns panels into f32 with plain torch ops. panel_layouts.py says where the fields are.

Here a field is [blocks, ..., 32 rows], and a block's values are [blocks, groups, columns, 32 rows].
Nothing is read on the host or copied from it, so a CUDA graph can hold these ops.
"""

import torch
from torch import Tensor

from attention_service.memory.panel_layouts import (
    LINE_BYTES,
    PANEL_ROWS,
    RUN_COLUMNS,
    Block32Layout,
    Block256Layout,
    FloatLayout,
    GridLayout,
    Layout,
    RunsLayout,
)

_SCALARS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def decode_panels(panels: Tensor, layout: Layout, table: Tensor | None) -> Tensor:
    """From uint8 [matrices, panels, bytes] to f32 [matrices, 32 * panels, columns]."""
    blocks = panels.reshape(-1, layout.block_bytes)
    match layout:
        case FloatLayout(scalar="f8"):
            values = _fp8(blocks)
        case RunsLayout():
            values = _runs(blocks, layout, table)
        case FloatLayout():
            values = blocks.view(_SCALARS[layout.scalar]).float()
        case Block32Layout():
            values = _block32(blocks, layout, table)
        case Block256Layout():
            values = _block256(blocks, layout, table)
        case GridLayout():
            assert table is not None
            values = _grid(blocks, layout, table)
    return values.reshape(*panels.shape[:2], -1, PANEL_ROWS).mT.flatten(1, 2)


def _bytes(blocks: Tensor, at: int, count: int) -> Tensor:
    """[blocks, count, 32 rows]."""
    return blocks[:, at : at + count * PANEL_ROWS].view(len(blocks), count, PANEL_ROWS)


def _halves(blocks: Tensor, at: int) -> Tensor:
    """[blocks, 1, 32 rows]."""
    return blocks[:, None, at : at + 2 * PANEL_ROWS].view(torch.float16).float()


def _fp8(codes: Tensor) -> Tensor:
    """By way of f16, since older GPUs have no such type."""
    return ((codes.view(torch.int8).short() << 7) & ~0x407F).view(torch.float16).float() * 256


def _lines(
    blocks: Tensor, layout: Block32Layout | RunsLayout | Block256Layout | GridLayout
) -> Tensor:
    """[runs, lines, the four bytes of a word, 32 rows]."""
    runs = layout.block_columns // RUN_COLUMNS
    codes = blocks[:, : runs * layout.lines * LINE_BYTES]
    return codes.reshape(-1, layout.lines, PANEL_ROWS, 4).mT


def _fields(packed: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each element. They take its place along dimension 1."""
    shifts = torch.arange(0, count * bits, bits, dtype=packed.dtype, device=packed.device)
    shifts = shifts.view(-1, *[1] * (packed.ndim - 2))
    return ((packed.unsqueeze(2) >> shifts) & ((1 << bits) - 1)).flatten(1, 2)


def _weights(
    blocks: Tensor, layout: Block32Layout | RunsLayout | Block256Layout, table: Tensor | None
) -> Tensor:
    """[runs, 8 quads, 4 columns, 32 rows], before any scale."""
    lines = _lines(blocks, layout)
    if layout.codes == "bytes":
        return lines.view(torch.int8).float()
    if layout.codes == "signs":
        return _fields(lines, 1, 8).float() * 2 - layout.zero
    low_bits = 4 if layout.lines >= 4 else 2
    codes = _fields(lines[:, :low_bits], low_bits, 8 // low_bits)
    high_bits = layout.lines - low_bits
    if high_bits:
        codes = codes | (_fields(lines[:, low_bits:], high_bits, 8 // high_bits) << low_bits)
    if table is not None:
        codes = _looked_up(table, codes.int())
    return codes.float() - layout.zero


def _looked_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])


def _block32(blocks: Tensor, layout: Block32Layout, table: Tensor | None) -> Tensor:
    if layout.exponent_scales:
        scales = torch.exp2(_bytes(blocks, layout.scales_at, 1).float() - 128)
    else:
        scales = _halves(blocks, layout.scales_at)
    values = _weights(blocks, layout, table).flatten(1, 2) * scales
    return values + _halves(blocks, layout.biases_at) if layout.biases_at else values


def _runs(blocks: Tensor, layout: RunsLayout, table: Tensor | None) -> Tensor:
    if layout.fp8_scales:
        scales = _fp8(_bytes(blocks, layout.scales_at, layout.block_columns // 16)) / 2
    else:
        scales = _halves(blocks, layout.scales_at)
    weights = _weights(blocks, layout, table).reshape(*scales.shape[:2], -1, PANEL_ROWS)
    return weights * scales.unsqueeze(2)


def _block256(blocks: Tensor, layout: Block256Layout, table: Tensor | None) -> Tensor:
    def group_factors(groups_at: int, scales_at: int) -> Tensor:
        packed = _bytes(blocks, groups_at, layout.groups * layout.group_bits)
        groups = _fields(packed, 4, 2) if layout.group_bits == 4 else packed.view(torch.int8)
        return (groups * _halves(blocks, scales_at)).unsqueeze(2)

    weights = _weights(blocks, layout, table)
    weights = weights.reshape(len(blocks), 8 * layout.groups, -1, PANEL_ROWS)
    values = weights * group_factors(layout.group_scales_at, layout.scales_at)
    if layout.group_mins_at:
        values = values - group_factors(layout.group_mins_at, layout.min_scales_at)
    return values


def _grid(blocks: Tensor, layout: GridLayout, table: Tensor) -> Tensor:
    lines = _lines(blocks, layout)
    spare = _spare_words(blocks, lines, layout)

    # Both parts of the indices have the even ones first: within a line, and within the spare word.
    index_lines = 8 // layout.width
    indices = lines[:, :index_lines].unflatten(2, (2, 2)).transpose(2, 3).flatten(1, 3).int()
    if layout.high_bits:
        high = _fields(spare, layout.high_bits, 4 * index_lines)
        indices = indices | (high.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) << 8)
    entries = _looked_up(table, indices).mT.reshape(-1, 4, 8, PANEL_ROWS)  # four octets
    weights = entries.float() - layout.zero

    if layout.signs in ("each", "even_octet"):
        weights = weights * (1 - 2 * _line_signs(lines[:, -1], layout).float())
    else:
        signs = _fields(spare >> layout.signs_bit, 1, 4 if layout.signs == "octet" else 1)
        weights = weights - 2 * signs.unsqueeze(2)

    groups = _fields(spare >> layout.group_scales_bit, layout.group_bits, layout.groups)
    groups = groups.reshape(len(blocks), -1, PANEL_ROWS)
    scales = (2 * groups + 1) * (layout.factor * _halves(blocks, layout.scales_at))
    return weights.reshape(*scales.shape[:2], -1, PANEL_ROWS) * scales.unsqueeze(2)


def _spare_words(blocks: Tensor, lines: Tensor, layout: GridLayout) -> Tensor:
    """int32 [runs, 1, 32 rows]."""
    stored = _bytes(blocks, layout.spare_at, 8 * layout.spare_bytes)
    parts = list(stored.reshape(len(lines), layout.spare_bytes, PANEL_ROWS).unbind(1))
    if layout.signs == "even_octet":
        parts.append(lines[:, -1, 3] >> 4)
    words = parts[0].int()
    for place, part in enumerate(parts[1:], 1):
        words = words | (part.int() << (8 * place))
    return words.unsqueeze(1)


def _line_signs(line: Tensor, layout: GridLayout) -> Tensor:
    """From [runs, 4 bytes, 32 rows] to a bit for each of [runs, 4 octets, 8 columns, 32 rows]."""
    bits = _fields(line.unsqueeze(1), 1, 8)  # the even quads, then the odd ones
    signs = bits.reshape(-1, 2, 4, 4, PANEL_ROWS).transpose(1, 2).flatten(2, 3)
    if layout.signs == "each":
        return signs
    stored = signs[:, :, :7]
    return torch.cat([stored, stored.sum(2, keepdim=True, dtype=torch.uint8) & 1], dim=2)
