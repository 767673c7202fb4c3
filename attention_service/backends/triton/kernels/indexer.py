"""The sparse indexer: scores from keys in their pages, and then the best of those.

Both kernels have a fixed grid, and loop as far as a token's position, which they read on the
device. A token with no more keys than are chosen gets them all, and nothing is scored for it.
"""

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.ops import StepTensors
from attention_service.backends.triton.kernels.pages import dot_type, read_cache, slots_of
from attention_service.backends.triton.kernels.tiles import columns_for

_MOST_SCORES = 1 << 25  # held at a time
_SCORED = 128  # keys in one turn of a program's loop
_SCANNED = 4096  # scores, likewise


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """An int32 in the order of the scores, where a NaN counts as 0 and so does -0."""
    bits = tl.where(tl.abs(score) > 0, score, 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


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
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """A token's programs take tiles of its keys in turn."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    length = tl.load(positions + token) + 1
    first = tl.program_id(1) * KEYS
    if length <= TOP_K or first >= length:
        return

    head = tl.arange(0, ROWS)[None, :]
    dim = tl.arange(0, COLUMNS)[:, None]
    vectors = token * HEADS + head
    query = tl.load(q + vectors * SIZE + dim, (head < HEADS) & (dim < SIZE), 0).to(DOT)
    weight = tl.load(weights + vectors, head < HEADS, 0)
    pages = page_table + tl.load(table_starts + token)
    for at in range(first, length, tl.num_programs(1) * KEYS):
        place = at + tl.arange(0, KEYS)
        slots = slots_of(pages, tl.minimum(place, length - 1))
        key = read_cache(keys, key_scales, slots, SIZE, 0, COLUMNS)
        products = tl.maximum(tl.dot(key, query, input_precision="ieee"), 0)
        tl.store(ranks + row * stride + place, _rank(tl.sum(products * weight, 1)), place < length)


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
    SCANNED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ranks += row * stride
    chosen += (first_token + row) * TOP_K
    length = tl.load(positions + first_token + row) + 1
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
    weights: torch.Tensor,
    keys: Slots,
    step: StepTensors,
    top_k: int,
    processors: int,
) -> torch.Tensor:
    """[tokens, top_k], ascending and then 0. The step's own keys must be in the cache already."""
    tokens, heads = weights.shape
    tiles = triton.cdiv(max(length for _, length in step.runs), _SCORED)
    stride = tiles * _SCORED
    most_rows = min(tokens, max(1, _MOST_SCORES // stride))
    ranks = q.new_empty(most_rows, stride, dtype=torch.int32)  # only the real lengths are touched
    chosen = q.new_empty(tokens, top_k, dtype=torch.int32)
    for first in range(0, tokens, most_rows):
        rows = min(most_rows, tokens - first)
        _score[rows, min(tiles, triton.cdiv(4 * processors, rows))](
            *(q, weights, keys.data, keys.scales, ranks),
            *(step.positions, step.table_starts, step.page_table, first, stride),
            TOP_K=top_k,
            HEADS=heads,
            SIZE=keys.size,
            ROWS=triton.next_power_of_2(max(heads, 16)),
            COLUMNS=columns_for(keys.size),
            KEYS=_SCORED,
            DOT=dot_type(keys),
            num_warps=8,
            num_stages=2,
        )
        _select[(rows,)](
            ranks, chosen, step.positions, first, stride, top_k, _SCANNED, num_warps=16
        )
    return chosen
