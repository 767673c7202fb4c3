"""The sparse indexer's scores, from keys in their pages. torch takes the top k."""

import torch
import triton
import triton.language as tl

from attention_service.backends.torch_cache import Slots
from attention_service.backends.torch_ops import StepTensors
from attention_service.backends.triton_kernels.attention import read_cache, read_queries
from attention_service.backends.triton_kernels.tiles import columns_for
from moesplit._kernels import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_LOWEST = tl.constexpr(-3e38)
_KEYS = 128


@triton.jit(do_not_specialize=["first_token", "length"])
def _score(
    q: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    page_table: tl.tensor,
    first_token: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Keys that a token cannot see get minus infinity, and all others more than that."""
    row = tl.program_id(0).to(tl.int64)
    token, first = first_token + row, tl.program_id(1) * KEYS
    position, place = tl.load(positions + token), first + tl.arange(0, KEYS)
    scores = tl.full((KEYS,), float("-inf"), tl.float32)
    if first <= position:
        head = tl.arange(0, ROWS)
        query = read_queries(q, token * HEADS + head, head < HEADS, SIZE, COLUMNS).to(DOT)
        seen = tl.minimum(place, position)
        pages = tl.load(page_table + tl.load(table_starts + token) + seen // _PAGE).to(tl.int64)
        key = read_cache(keys, key_scales, pages * _PAGE + seen % _PAGE, SIZE, COLUMNS)
        products = tl.maximum(tl.dot(query, tl.trans(key), input_precision="ieee"), 0)
        weight = tl.load(weights + token * HEADS + head, head < HEADS, 0)
        sums = tl.sum(products * weight[:, None], 0)
        scores = tl.where(place <= position, tl.where(sums > _LOWEST, sums, _LOWEST), scores)
    tl.store(out + row * length + place, scores, place < length)


def score_keys(
    q: torch.Tensor, weights: torch.Tensor, keys: Slots, step: StepTensors, rows: range, length: int
) -> torch.Tensor:
    """[rows, length]. The step's own keys must be in the cache already."""
    scores, heads = q.new_empty(len(rows), length), weights.shape[1]
    _score[len(rows), triton.cdiv(length, _KEYS)](
        *(q, weights, keys.data, keys.scales, scores),
        *(step.positions, step.table_starts, step.page_table, rows.start, length),
        HEADS=heads,
        SIZE=keys.size,
        ROWS=triton.next_power_of_2(max(heads, 16)),
        COLUMNS=columns_for(keys.size),
        KEYS=_KEYS,
        DOT=tl.float32 if keys.data.dtype == torch.float32 else tl.float16,
    )
    return scores
