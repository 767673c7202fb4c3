"""What the attention kernels share: an online softmax over keys that are split among programs.

A program takes a tile of one sequence's tokens and of the heads that share keys, so that each key
is read once for the tile. In decode a tile is one token, and its keys are split. A captured step
has a fixed grid, so the length that is read on the device decides how many of the programs work,
and how many results are merged.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.step import StepTensors
from attention_service.backends.triton.kernels.tiles import columns_for
from attention_service.ops import UNGROUPED, Grouping

NO_WINDOW = 2**31 - 1
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet gives no NaN
_MOST_SPLITS = 64
_SHARE_STEP = tl.constexpr(64)  # a split's keys are a multiple of this, and so of every tile's


@triton.jit
def _keys_left_out(position: tl.tensor, TOP_K: tl.constexpr, GROUPING: tl.constexpr) -> tl.tensor:
    candidates = (position + (0 if GROUPING.keeps_own else 1)) // GROUPING.size
    return tl.maximum(candidates - TOP_K, 0) * GROUPING.size


@triton.jit
def key_range(
    start: tl.tensor,
    count: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPING: tl.constexpr,
) -> tl.tuple:
    """For `count` tokens from the position `start`: their first key, the end, and a split's share.

    With TOP_K there is one token, and keys are counted by their places among those that it sees.
    """
    low = tl.maximum(0, start + 1 - window)
    end = start + count
    if TOP_K > 0:
        end -= _keys_left_out(start, TOP_K, GROUPING)
    return low, end, tl.cdiv(tl.cdiv(end - low, _SHARE_STEP), splits) * _SHARE_STEP


@triton.jit
def chosen_positions(
    chosen: tl.tensor,
    places: tl.tensor,
    position: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPING: tl.constexpr,
) -> tl.tensor:
    """Of the keys at these places. `chosen` points at the groups that one token has chosen."""
    SIZE: tl.constexpr = GROUPING.size
    skipped = _keys_left_out(position, TOP_K, GROUPING)
    is_chosen = places < tl.where(skipped > 0, TOP_K * SIZE, 0)
    groups = tl.load(chosen + places // SIZE, is_chosen, 0)
    return tl.where(is_chosen, groups * SIZE + places % SIZE, places + skipped)


@triton.jit
def softmax_step(scores: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The new keys' weights, a factor on the sums so far, and the new top and total."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    kept = tl.exp(top - new_top)
    weights = tl.exp(scores - new_top[:, None])
    return weights, kept[:, None], new_top, total * kept + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["window", "splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPING: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    vector = tl.program_id(0)
    split = tl.arange(0, SPLITS)[:, None]
    dim = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    low, end, share = key_range(
        tl.load(positions + vector // HEADS), 1, window, splits, TOP_K, GROUPING
    )
    written = split < tl.cdiv(end - low, share)
    logs = tl.load(log_sums + vector * splits + split, written, float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    values = tl.load(parts + (vector * splits + split) * SIZE + dim, written & (dim < SIZE), 0)
    merged = tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights)
    if gate is not None:
        merged *= tl.sigmoid(tl.load(gate + vector * SIZE + dim, dim < SIZE, 0))
    tl.store(out + vector * SIZE + dim, merged, dim < SIZE)


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int  # for its tokens' heads, with padding
    tokens: int
    heads: int

    @classmethod
    def fitting(cls, most_rows: int, group: int, one_token: bool) -> "Tile":
        """`group` heads share their keys."""
        if one_token:
            rows = min(most_rows, max(16, triton.next_power_of_2(group)))
            return cls(rows, 1, min(group, rows))
        heads = min(group, most_rows)
        return cls(most_rows, most_rows // heads, heads)


@dataclass(frozen=True, kw_only=True)
class SplitAttention(ABC):
    """One layer's call. The step's own keys must be in the cache already."""

    q: torch.Tensor
    cache: tuple[Slots, ...]
    scale: float
    step: StepTensors
    window: int = NO_WINDOW
    chosen: torch.Tensor | None = None
    grouping: Grouping = UNGROUPED
    gate: torch.Tensor | None = None

    @abstractmethod
    def tile(self, is_decode: bool) -> Tile: ...

    @abstractmethod
    def launch(
        self, run: range, tile: Tile, splits: int, out: torch.Tensor, log_sums: torch.Tensor | None
    ) -> None:
        """out: [tokens, heads, splits, size], normalised within each split.

        log_sums: [tokens, heads, splits], their weights, if they are to be merged.
        """

    @property
    def top_k(self) -> int:
        return 0 if self.chosen is None else self.chosen.shape[1] // self.grouping.choosers

    @property
    def heads(self) -> int:
        return self.q.shape[1] // self.cache[0].size

    @property
    def group(self) -> int:
        return self.heads // self.cache[0].heads

    def tiles_per_token(self, tile: Tile) -> int:
        return self.cache[0].heads * -(-self.group // tile.heads)

    def run(self, processors: int) -> torch.Tensor:
        out = torch.empty_like(self.q)
        if self.step.decoding:
            self._decode(out, processors)
        for run, _ in self.step.runs:
            if run.start >= self.step.decoding:
                self.launch(run, self.tile(is_decode=False), 1, out, None)
        return out

    def _decode(self, out: torch.Tensor, processors: int) -> None:
        tokens = self.step.decoding
        size = self.cache[0].size
        tile = self.tile(is_decode=True)
        # The count depends on no length, so a captured step serves every one.
        splits = 4 * processors // (tokens * self.tiles_per_token(tile))
        splits = max(1, min(_MOST_SPLITS, splits))
        parts = out.new_empty(tokens, self.heads, splits, size)
        log_sums = out.new_empty(tokens, self.heads, splits)
        self.launch(range(tokens), tile, splits, parts, log_sums)
        columns = min(128, columns_for(size))
        _merge[tokens * self.heads, triton.cdiv(size, columns)](
            *(parts, log_sums, self.gate, out, self.step.positions, self.window, splits),
            TOP_K=self.top_k,
            GROUPING=self.grouping,
            HEADS=self.heads,
            SIZE=size,
            SPLITS=_MOST_SPLITS,
            COLUMNS=columns,
        )
