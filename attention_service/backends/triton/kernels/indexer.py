"""The sparse indexer: scores from keys in their pages, and then the best of those.

Both kernels have a fixed grid, and loop as far as a token's position, which they read on the
device. A token with no more keys than are chosen gets them all, and nothing is scored for it.
"""

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.step import StepTensors
from attention_service.backends.triton.kernels.pages import (
    dot_type,
    entry_slots,
    read_cache,
    slots_of,
)
from attention_service.backends.triton.kernels.tiles import columns_for
from attention_service.ops import Grouping

_MOST_SCORES = 1 << 25  # held at a time
_SCORED = 128  # keys in one turn of a program's loop
_SCANNED = 4096  # scores, likewise


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """An int32 in the order of the scores, where a NaN counts as 0 and so does -0."""
    bits = tl.where(tl.abs(score) > 0, score, 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _candidates(positions: tl.tensor, token: tl.tensor, GROUPING: tl.constexpr) -> tl.tensor:
    return (tl.load(positions + token) + (0 if GROUPING.keeps_own else 1)) // GROUPING.size


@triton.jit(do_not_specialize=["first_token"])
def _score(
    q: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    ranks: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    page_table: tl.tensor,
    first_token: tl.tensor,
    stride: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPING: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """A token's programs take tiles of its keys in turn, or its blocks if it keeps its own."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    length = _candidates(positions, token, GROUPING)
    first = tl.program_id(1) * (1 if GROUPING.keeps_own else KEYS)
    if length <= TOP_K or first >= length:
        return

    head = tl.arange(0, ROWS)[None, :]
    dim = tl.arange(0, COLUMNS)[:, None]
    vectors = token * HEADS + head
    query = tl.load(q + vectors * SIZE + dim, (head < HEADS) & (dim < SIZE), 0).to(DOT)
    pages = page_table + tl.load(table_starts + token)
    if GROUPING.keeps_own:
        for block in range(first, length, tl.num_programs(1)):
            best = tl.full((1, ROWS), float("-inf"), tl.float32)
            for at in range(0, GROUPING.size, KEYS):
                member = tl.minimum(at + tl.arange(0, KEYS), GROUPING.size - 1)
                slots = slots_of(pages, block * GROUPING.size + member)
                key = read_cache(keys, key_scales, slots, SIZE, 0, COLUMNS)
                products = tl.dot(key, query, input_precision="ieee")
                best = tl.maximum(best, tl.max(products, 0, keep_dims=True))
            tl.store(ranks + (row * HEADS + head) * stride + block, _rank(best), head < HEADS)
    else:
        weight = 1.0 if weights is None else tl.load(weights + vectors, head < HEADS, 0)
        for at in range(first, length, tl.num_programs(1) * KEYS):
            place = at + tl.arange(0, KEYS)
            slots = entry_slots(pages, tl.minimum(place, length - 1), GROUPING.size)
            key = read_cache(keys, key_scales, slots, SIZE, 0, COLUMNS)
            products = tl.maximum(tl.dot(key, query, input_precision="ieee"), 0)
            score = tl.sum(products * weight, 1)
            tl.store(ranks + row * stride + place, _rank(score), place < length)


@triton.jit
def _cutoff(
    ranks: tl.tensor, length: tl.tensor, TOP_K: tl.constexpr, SCANNED: tl.constexpr
) -> tl.tuple:
    """The rank of the worst key to choose, and how many of that rank. A radix select by bytes."""
    digit = tl.arange(0, 256)
    cutoff = tl.full((), 0, tl.int32)  # its leading bytes so far
    wanted = tl.full((), TOP_K, tl.int32)  # among the ranks that start with those
    for shift in tl.static_range(24, -8, -8):
        # The first byte has the sign, so it runs from -128.
        lowest = cutoff * 256 - (128 if shift == 24 else 0)
        counts = tl.zeros((256,), tl.int32)
        for at in range(0, length, SCANNED):
            place = at + tl.arange(0, SCANNED)
            leading = tl.load(ranks + place, place < length, 0) >> shift
            matches = (place < length) & (leading >= lowest) & (leading <= lowest + 255)
            counts += tl.histogram((leading - lowest) & 255, 256, matches)
        above = tl.sum(counts) - tl.cumsum(counts)
        found = tl.min(tl.where(above < wanted, digit, 255))
        wanted -= tl.sum(tl.where(digit == found, above, 0))
        cutoff = lowest + found
    return cutoff, wanted


@triton.jit(do_not_specialize=["first_token"])
def _select(
    ranks: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    first_token: tl.tensor,
    stride: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPING: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ranks += row * stride
    chosen += (first_token * GROUPING.choosers + row) * TOP_K
    length = _candidates(positions, first_token + row // GROUPING.choosers, GROUPING)
    if length <= TOP_K:
        for at in range(0, TOP_K, SCANNED):
            place = at + tl.arange(0, SCANNED)
            tl.store(chosen + place, tl.where(place < length, place, 0), place < TOP_K)
        return

    cutoff, ties_wanted = _cutoff(ranks, length, TOP_K, SCANNED)
    better_before = 0
    ties_before = 0
    for at in range(0, length, SCANNED):
        place = at + tl.arange(0, SCANNED)
        rank = tl.load(ranks + place, place < length, 0)
        is_better = (place < length) & (rank > cutoff)
        is_tie = (place < length) & (rank == cutoff)
        # One scan counts both kinds, in the two halves of an integer.
        both = is_better.to(tl.int32) + (is_tie.to(tl.int32) << 16)
        counted = tl.cumsum(both)
        better = better_before + (counted & 0xFFFF)
        ties = ties_before + (counted >> 16)
        is_chosen = is_better | (is_tie & (ties <= ties_wanted))
        tl.store(chosen + better + tl.minimum(ties, ties_wanted) - 1, place, is_chosen)
        in_tile = tl.sum(both)
        better_before += in_tile & 0xFFFF
        ties_before += in_tile >> 16


def choose_keys(
    q: torch.Tensor,
    weights: torch.Tensor | None,
    keys: Slots,
    step: StepTensors,
    top_k: int,
    grouping: Grouping,
    processors: int,
) -> torch.Tensor:
    """[tokens, choosers * top_k], ascending and then 0. The step's keys must be stored already."""
    tokens = len(q)
    heads = q.shape[1] // keys.size
    choosers = grouping.choosers
    candidates = max(1, max(length for _, length in step.runs) // grouping.size)
    stride = triton.cdiv(candidates, _SCORED) * _SCORED
    tiles = candidates if grouping.keeps_own else stride // _SCORED
    most_rows = min(tokens, max(1, _MOST_SCORES // (stride * choosers)))
    # Only the real lengths are touched.
    ranks = q.new_empty(most_rows * choosers, stride, dtype=torch.int32)
    chosen = q.new_empty(tokens, choosers * top_k, dtype=torch.int32)
    for first in range(0, tokens, most_rows):
        rows = min(most_rows, tokens - first)
        _score[rows, min(tiles, triton.cdiv(4 * processors, rows))](
            *(q, weights, keys.data, keys.scales, ranks),
            *(step.positions, step.table_starts, step.page_table, first, stride),
            TOP_K=top_k,
            GROUPING=grouping,
            HEADS=heads,
            SIZE=keys.size,
            ROWS=triton.next_power_of_2(max(heads, 16)),
            COLUMNS=columns_for(keys.size),
            KEYS=_SCORED if keys.size <= 128 else _SCORED // 2,
            DOT=dot_type(keys),
            num_warps=8,
            num_stages=2,
        )
        _select[(rows * choosers,)](
            ranks, chosen, step.positions, first, stride, top_k, grouping, _SCANNED, num_warps=16
        )
    return chosen
