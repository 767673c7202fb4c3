"""Reads the paged cache from within a kernel."""

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.cache import Slots
from attention_service.backends.triton.kernels.tiles import spread
from attention_service.batch import Q8_BLOCK
from moesplit._kernels import PAGE_TOKENS

_BLOCK, _PAGE = tl.constexpr(Q8_BLOCK), tl.constexpr(PAGE_TOKENS)


@triton.jit
def slots_of(pages: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """`pages` points at one sequence's part of the page table."""
    return tl.load(pages + positions // _PAGE).to(tl.int64) * _PAGE + positions % _PAGE


@triton.jit
def entry_slots(pages: tl.tensor, entries: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    """The same, where there is an entry for every few tokens."""
    return slots_of(pages, (entries + 1) * RATIO - 1) // (RATIO if RATIO < _PAGE else _PAGE)


@triton.jit
def read_cache(
    data: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[places, COLUMNS] from the column FIRST on, in the type that `dot_type` gives."""
    dim = FIRST + tl.arange(0, COLUMNS)[None, :]
    if scales is None:
        values = tl.load(data + places[:, None] * SIZE + dim, dim < SIZE, 0)
    else:
        BLOCKS: tl.constexpr = (SIZE + _BLOCK - 1) // _BLOCK
        block = FIRST // _BLOCK + tl.arange(0, COLUMNS // _BLOCK)[None, :]
        codes = tl.load(data + places[:, None] * (BLOCKS * _BLOCK) + dim, dim < SIZE, 0)
        scale = tl.load(scales + places[:, None] * BLOCKS + block, block < BLOCKS, 0)
        values = codes.to(tl.float16) * spread(scale, _BLOCK)
        # This sum of one term keeps Triton from moving the scaling into the product that follows,
        # where every warp would repeat it and run out of registers.
        values = tl.sum(values[:, :, None], 2)
    return values


def dot_type(cache: Slots) -> tl.dtype:
    return tl.float32 if cache.data.dtype == torch.float32 else tl.float16
