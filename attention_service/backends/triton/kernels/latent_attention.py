"""Paged attention over latents, which all heads share as their keys and their values.

A tile has up to 64 heads, so DeepSeek's 128 read each latent twice. That is as many as fit: their
queries take 72 KB of shared memory, and their sums half of the registers of eight warps.
"""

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

_SLICE = 128  # a latent's values in one product. Wider ones make the compiler spill registers
_MOST_SUMS = 64 * 512  # in a tile


@triton.jit
def _read_queries(
    q: tl.tensor,
    vectors: tl.tensor,
    real: tl.tensor,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """[COUNT, vectors], from the value FIRST on."""
    dim = FIRST + tl.arange(0, COUNT)[:, None]
    return tl.load(q + vectors[None, :] * SIZE + dim, real[None, :] & (dim < SIZE), 0)


@triton.jit(do_not_specialize=["first_token", "end_token", "window"])
def _attend_latents(
    q: tl.tensor,
    rotary_q: tl.tensor,
    latents: tl.tensor,
    latent_scales: tl.tensor,
    rotaries: tl.tensor,
    rotary_scales: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    page_table: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPING: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SLICE: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_COLUMNS: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With `chosen`, a tile is one token, and its keys' positions are places in that."""
    split, splits = tl.program_id(2), tl.num_programs(2)
    first = first_token + tl.program_id(0) * TOKENS
    count = tl.minimum(TOKENS, end_token - first)
    start = tl.load(positions + first)
    low, end, share = key_range(start, count, window, splits, TOP_K, GROUPING)
    low += split * share
    if low >= end:
        return

    SLICES: tl.constexpr = (SIZE + SLICE - 1) // SLICE
    row = tl.arange(0, ROWS)
    head = tl.program_id(1) * HEADS + row % HEADS
    real = (row // HEADS < count) & (head < GROUP)
    vectors = (first + row // HEADS).to(tl.int64) * GROUP + head
    if rotary_q is not None:
        rotary = (_read_queries(rotary_q, vectors, real, ROTARY, 0, ROTARY_COLUMNS) * scale).to(DOT)
    queries: tl.tuple = ()
    sums: tl.tuple = ()
    for i in tl.static_range(SLICES):
        queries += ((_read_queries(q, vectors, real, SIZE, i * SLICE, SLICE) * scale).to(DOT),)
        sums += (tl.zeros((ROWS, SLICE), tl.float32),)
    position = tl.minimum(start + row // HEADS, end - 1)
    pages = page_table + tl.load(table_starts + first)

    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    for at in range(low, tl.minimum(end, low + share), KEYS):
        key_position = at + tl.arange(0, KEYS)
        # Positions beyond the end read the last key, and weigh nothing.
        stored = tl.minimum(key_position, end - 1)
        if chosen is not None:
            own = chosen + first.to(tl.int64) * TOP_K
            stored = chosen_positions(own, stored, start, TOP_K, GROUPING)
        slots = slots_of(pages, stored)
        slices: tl.tuple = ()
        for i in tl.static_range(SLICES):
            slices += (read_cache(latents, latent_scales, slots, SIZE, i * SLICE, SLICE),)

        # Triton shares out a product's columns among the warps. Those are the heads here, since
        # the keys are too few to go round.
        scores = tl.zeros((KEYS, ROWS), tl.float32)
        if rotary_q is not None:
            key = read_cache(rotaries, rotary_scales, slots, ROTARY, 0, ROTARY_COLUMNS)
            scores = tl.dot(key, rotary, input_precision="ieee")
        for i in tl.static_range(SLICES):
            scores = tl.dot(slices[i], queries[i], scores, input_precision="ieee")
        seen = key_position[None, :] <= position[:, None]
        scores = tl.where(seen, tl.trans(scores), float("-inf"))
        weights, kept, top, total = softmax_step(scores, top, total)
        updated: tl.tuple = ()
        for i in tl.static_range(SLICES):
            updated += (tl.dot(weights.to(DOT), slices[i], sums[i] * kept, input_precision="ieee"),)
        sums = updated

    parts = vectors * splits + split
    for i in tl.static_range(SLICES):
        dim = i * SLICE + tl.arange(0, SLICE)[None, :]
        inside = real[:, None] & (dim < SIZE)
        tl.store(out + parts[:, None] * SIZE + dim, sums[i] / total[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + parts, top + tl.log(total), real)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionKernel(SplitAttention):
    rotary_q: torch.Tensor | None
    has_tensor_memory: bool

    def tile(self, is_decode: bool) -> Tile:
        # The largest tile takes 576 columns of tensor memory, of the 512 that there are.
        most_sums = _MOST_SUMS // 2 if self.has_tensor_memory else _MOST_SUMS
        most_rows = min(64, max(16, most_sums // columns_for(self.cache[0].size)))
        return Tile.fitting(most_rows, self.group, is_decode or self.chosen is not None)

    def launch(
        self, run: range, tile: Tile, splits: int, out: torch.Tensor, log_sums: torch.Tensor | None
    ) -> None:
        latents = self.cache[0]
        rotaries = self.cache[-1]  # or the latents again, which are then not read as such
        _attend_latents[triton.cdiv(len(run), tile.tokens), self.tiles_per_token(tile), splits](
            *(self.q, self.rotary_q, latents.data, latents.scales, rotaries.data, rotaries.scales),
            *(self.chosen, out, log_sums),
            *(self.step.positions, self.step.table_starts, self.step.page_table),
            *(run.start, run.stop, self.window, float(self.scale)),
            TOP_K=self.top_k,
            GROUPING=self.grouping,
            GROUP=self.group,
            SIZE=latents.size,
            SLICE=min(_SLICE, columns_for(latents.size)),
            ROTARY=rotaries.size,
            ROTARY_COLUMNS=columns_for(rotaries.size),
            DOT=dot_type(latents),
            ROWS=tile.rows,
            TOKENS=tile.tokens,
            HEADS=tile.heads,
            KEYS=16 if tile.rows > 16 else 32,
            num_warps=8 if tile.rows > 32 else 4,
            # Codes that are fetched ahead need room beside the values that they become.
            num_stages=2 if latents.scales is None else 1,
        )
