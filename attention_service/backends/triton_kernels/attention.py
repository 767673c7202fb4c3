"""Paged attention with an online softmax, for grouped heads and for latents.

A program takes a tile of one sequence's tokens and of the heads that share keys, so that each key
is read once for the tile. In decode a tile is one token, and its keys are split among programs.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attention_service.backends.torch_cache import Slots
from attention_service.backends.torch_ops import StepTensors
from attention_service.backends.triton_kernels.tiles import columns_for, spread
from attention_service.batch import Q8_BLOCK
from moesplit._kernels import PAGE_TOKENS

_BLOCK, _PAGE = tl.constexpr(Q8_BLOCK), tl.constexpr(PAGE_TOKENS)
_NEVER = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet gives no NaN
_MOST_SPLITS = 64


@triton.jit
def read_cache(
    data: tl.tensor, scales: tl.tensor, places: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """[places, COLUMNS] from the cache, in f16 unless that is of f32."""
    dim = tl.arange(0, COLUMNS)[None, :]
    if scales is None:
        values = tl.load(data + places[:, None] * SIZE + dim, dim < SIZE, 0)
    else:
        BLOCKS: tl.constexpr = (SIZE + _BLOCK - 1) // _BLOCK
        block = tl.arange(0, COLUMNS // _BLOCK)[None, :]
        codes = tl.load(data + places[:, None] * (BLOCKS * _BLOCK) + dim, dim < SIZE, 0)
        scale = tl.load(scales + places[:, None] * BLOCKS + block, block < BLOCKS, 0)
        values = codes.to(tl.float16) * spread(scale, _BLOCK)
    return values


@triton.jit
def read_queries(
    q: tl.tensor, vectors: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    dim = tl.arange(0, COLUMNS)[None, :]
    return tl.load(q + vectors[:, None] * SIZE + dim, real[:, None] & (dim < SIZE), 0)


@triton.jit(do_not_specialize=["first_token", "end_token", "window"])
def _attend(
    q: tl.tensor,
    rotary_q: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    others: tl.tensor,
    other_scales: tl.tensor,
    sinks: tl.tensor,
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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    OTHER_SIZE: tl.constexpr,
    OTHER_COLUMNS: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`others` are the values, or with `rotary_q` the rotary keys.

    With `chosen`, a tile is one token, and what counts as its keys' positions are places in that.
    out: [tokens, heads, splits, SIZE], normalised within each split, and log_sums their weights.
    """
    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head, split, splits = tl.program_id(1) // PARTS, tl.program_id(2), tl.num_programs(2)
    first = first_token + tl.program_id(0) * TOKENS
    count = tl.minimum(TOKENS, end_token - first)
    row = tl.arange(0, ROWS)
    member = tl.program_id(1) % PARTS * HEADS + row % HEADS
    head, real = kv_head * GROUP + member, (row // HEADS < count) & (member < GROUP)
    vectors = (first + row // HEADS).to(tl.int64) * (KV_HEADS * GROUP) + head
    query = (read_queries(q, vectors, real, SIZE, COLUMNS) * scale).to(DOT)
    if rotary_q is not None:
        rotary = (read_queries(rotary_q, vectors, real, OTHER_SIZE, OTHER_COLUMNS) * scale).to(DOT)

    start = tl.load(positions + first)
    position, end = start + row // HEADS, start + count
    if chosen is not None:
        end = tl.minimum(end, TOP_K)
        position = tl.minimum(position, TOP_K - 1)
    low = tl.maximum(0, start + 1 - window) // KEYS * KEYS
    share = tl.cdiv(tl.cdiv(end - low, KEYS), splits) * KEYS
    low += split * share
    page_table += tl.load(table_starts + first)

    top, total = tl.full((ROWS,), _NEVER, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a key before all others, whose value is zero
        top = tl.where(split == 0, tl.load(sinks + head, real, 0), top)
        total = tl.where(split == 0, 1.0, total)
    summed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(low, tl.minimum(end, low + share), KEYS):
        key_position = at + tl.arange(0, KEYS)
        # Positions beyond the end read the last key, and weigh nothing.
        stored = tl.minimum(key_position, end - 1)
        if chosen is not None:
            stored = tl.load(chosen + first.to(tl.int64) * TOP_K + stored)
        pages = tl.load(page_table + stored // _PAGE).to(tl.int64)
        places = (pages * _PAGE + stored % _PAGE) * KV_HEADS + kv_head
        key = read_cache(keys, key_scales, places, SIZE, COLUMNS)
        other = read_cache(others, other_scales, places, OTHER_SIZE, OTHER_COLUMNS)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if rotary_q is not None:
            scores = tl.dot(rotary, tl.trans(other), scores, input_precision="ieee")
            other = key
        age = position[:, None] - key_position[None, :]
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        kept, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        top, total = new_top, total * kept + tl.sum(weights, 1)
        summed = tl.dot(weights.to(DOT), other, summed * kept[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    dim, parts = tl.arange(0, COLUMNS)[None, :], vectors * splits + split
    tl.store(
        out + parts[:, None] * SIZE + dim, summed / total[:, None], real[:, None] & (dim < SIZE)
    )
    if log_sums is not None:
        tl.store(log_sums + parts, top + tl.log(total), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    vector, split = tl.program_id(0), tl.arange(0, SPLITS)[:, None]
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    logs = tl.load(log_sums + vector * splits + split, split < splits, _NEVER)
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(
        parts + (vector * splits + split) * SIZE + dim, (split < splits) & (dim < SIZE), 0
    )
    merged = tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + vector * SIZE + dim, merged, dim < SIZE)


@dataclass(frozen=True, slots=True)
class PagedAttention:
    """One layer's call. The step's own keys must be in the cache already."""

    q: torch.Tensor
    rotary_q: torch.Tensor | None  # for a cache of latents
    cache: tuple[Slots, Slots]
    scale: float
    window: int
    sinks: torch.Tensor | None
    step: StepTensors
    chosen: torch.Tensor | None = None

    def run(self, processors: int) -> torch.Tensor:
        out, size, decoding = torch.empty_like(self.q), self.cache[0].size, self.step.decoding
        if decoding:
            _, _, _, groups = self._tiling(is_decode=True)
            # The count depends on no length, so a captured step serves every one.
            splits = max(1, min(_MOST_SPLITS, 4 * processors // (decoding * groups)))
            vectors = decoding * out.shape[1] // size
            parts, log_sums = out.new_empty(vectors, splits, size), out.new_empty(vectors, splits)
            self._launch(range(decoding), parts, log_sums)
            columns = min(128, columns_for(size))
            _merge[vectors, triton.cdiv(size, columns)](
                parts, log_sums, out, splits, size, _MOST_SPLITS, columns
            )
        for run, _ in self.step.runs:
            if run.start >= decoding:
                self._launch(run, out, None)
        return out

    def _tiling(self, is_decode: bool) -> tuple[int, int, int, int]:
        """A tile's rows, tokens and heads, and how many tiles a token's heads make."""
        keys = self.cache[0]
        group = self.q.shape[1] // keys.size // keys.heads
        rows = 64 if keys.size <= 128 else 32 if keys.size <= 256 else 16
        if is_lone := is_decode or self.chosen is not None:
            rows = min(rows, max(16, triton.next_power_of_2(group)))
        heads = min(group, rows)
        return (
            rows,
            1 if is_lone else rows // heads,
            heads,
            keys.heads * triton.cdiv(group, heads),
        )

    def _launch(self, run: range, out: torch.Tensor, log_sums: torch.Tensor | None) -> None:
        (keys, others), step = self.cache, self.step
        rows, tokens, heads, groups = self._tiling(log_sums is not None)
        splits = 1 if log_sums is None else log_sums.shape[1]
        _attend[triton.cdiv(len(run), tokens), groups, splits](
            *(self.q, self.rotary_q, keys.data, keys.scales, others.data, others.scales),
            *(self.sinks, self.chosen, out, log_sums),
            *(step.positions, step.table_starts, step.page_table),
            *(run.start, run.stop, self.window or 2**31 - 1, float(self.scale)),
            TOP_K=0 if self.chosen is None else self.chosen.shape[1],
            KV_HEADS=keys.heads,
            GROUP=self.q.shape[1] // keys.size // keys.heads,
            SIZE=keys.size,
            COLUMNS=columns_for(keys.size),
            OTHER_SIZE=others.size,
            OTHER_COLUMNS=columns_for(others.size),
            DOT=tl.float32 if keys.data.dtype == torch.float32 else tl.float16,
            ROWS=rows,
            TOKENS=tokens,
            HEADS=heads,
            KEYS=64 if keys.size <= 128 else 32 if keys.size + others.size <= 640 else 16,
            num_warps=4 if keys.size <= 128 else 8,
            num_stages=2,
        )
