"""Paged attention for heads that share keys and values in groups."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attention_service.backends.triton.kernels.pages import dot_type, read_cache, slots_of
from attention_service.backends.triton.kernels.splits import (
    NO_SCORE,
    SplitAttention,
    Tile,
    chosen_positions,
    key_range,
    softmax_step,
)
from attention_service.backends.triton.kernels.tiles import columns_for


@triton.jit(do_not_specialize=["first_token", "end_token", "window"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    sinks: tl.tensor,
    gate: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    horizons: tl.tensor,
    table_starts: tl.tensor,
    page_table: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPING: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With `chosen`, a tile is one token, and its keys' positions are places among its own."""
    split, splits = tl.program_id(2), tl.num_programs(2)
    first = first_token + tl.program_id(0) * TOKENS
    count = tl.minimum(TOKENS, end_token - first)
    start = tl.load(positions + first)
    reach = count
    if horizons is not None:
        reach = tl.load(horizons + first + count - 1) + 1 - start
    low, end, share = key_range(start, reach, window, splits, TOP_K, GROUPING)
    low += split * share
    if low >= end:
        return

    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head = tl.program_id(1) // PARTS
    row = tl.arange(0, ROWS)
    member = tl.program_id(1) % PARTS * HEADS + row % HEADS
    head = kv_head * GROUP + member
    real = (row // HEADS < count) & (member < GROUP)
    vectors = (first + row // HEADS).to(tl.int64) * (KV_HEADS * GROUP) + head
    dim = tl.arange(0, COLUMNS)[None, :]
    inside = real[:, None] & (dim < SIZE)
    query = (tl.load(q + vectors[:, None] * SIZE + dim, inside, 0) * scale).to(DOT)
    position = start + row // HEADS
    if chosen is not None:
        position = tl.minimum(position, end - 1)
        chosen += (first.to(tl.int64) * GROUPING.choosers + kv_head % GROUPING.choosers) * TOP_K
    horizon = position
    if horizons is not None:
        horizon = tl.load(horizons + first + row // HEADS, real, 0)
    pages = page_table + tl.load(table_starts + first)

    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a key before all others, whose value is zero
        top = tl.where(split == 0, tl.load(sinks + head, real, 0), top)
        total = tl.where(split == 0, 1.0, total)
    summed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(low, tl.minimum(end, low + share), KEYS):
        key_position = at + tl.arange(0, KEYS)
        # Positions beyond the end read the last key, and weigh nothing.
        stored = tl.minimum(key_position, end - 1)
        if chosen is not None:
            stored = chosen_positions(chosen, stored, start, TOP_K, GROUPING)
        places = slots_of(pages, stored) * KV_HEADS + kv_head
        key = read_cache(keys, key_scales, places, SIZE, 0, COLUMNS)
        value = read_cache(values, value_scales, places, SIZE, 0, COLUMNS)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        age = position[:, None] - key_position[None, :]
        is_seen = (key_position[None, :] <= horizon[:, None]) & (age < window)
        scores = tl.where(is_seen, scores, float("-inf"))
        weights, kept, top, total = softmax_step(scores, top, total)
        summed = tl.dot(weights.to(DOT), value, summed * kept, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    summed /= total[:, None]
    if gate is not None:
        summed *= tl.sigmoid(tl.load(gate + vectors[:, None] * SIZE + dim, inside, 0))
    parts = vectors * splits + split
    tl.store(out + parts[:, None] * SIZE + dim, summed, inside)
    if log_sums is not None:
        tl.store(log_sums + parts, top + tl.log(total), real)


@dataclass(frozen=True, kw_only=True)
class GroupedAttention(SplitAttention):
    sinks: torch.Tensor | None

    def tile(self, is_decode: bool) -> Tile:
        size = self.cache[0].size
        most_rows = 64 if size <= 128 else 32 if size <= 256 else 16
        return Tile.fitting(most_rows, self.group, is_decode or self.chosen is not None)

    def launch(
        self, run: range, tile: Tile, splits: int, out: torch.Tensor, log_sums: torch.Tensor | None
    ) -> None:
        keys, values = self.cache
        gate = self.gate if log_sums is None else None  # or else the merge applies it
        _attend[triton.cdiv(len(run), tile.tokens), self.tiles_per_token(tile), splits](
            *(self.q, keys.data, keys.scales, values.data, values.scales),
            *(self.sinks, gate, self.chosen, out, log_sums),
            *(
                self.step.positions,
                self.step.horizons,
                self.step.table_starts,
                self.step.page_table,
            ),
            *(run.start, run.stop, self.window, float(self.scale)),
            TOP_K=self.top_k,
            GROUPING=self.grouping,
            KV_HEADS=keys.heads,
            GROUP=self.group,
            SIZE=keys.size,
            COLUMNS=columns_for(keys.size),
            DOT=dot_type(keys),
            ROWS=tile.rows,
            TOKENS=tile.tokens,
            HEADS=tile.heads,
            KEYS=64 if keys.size <= 128 else 32 if keys.size <= 320 else 16,
            num_warps=4 if keys.size <= 128 else 8,
            num_stages=2,
        )
