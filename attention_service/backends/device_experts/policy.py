"""Decides which experts the cache holds. It handles integers alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from moesplit.arrays import Ints

EMPTY = -1
# An expert's score estimates the share of the next steps that will use it. It is the mean of the
# shares in the last few steps and in the last few hundred, since text has both moods and habits.
_HALF_LIVES = (12, 200)  # in steps
# A fill reads the host's memory as a miss does, so a newcomer must be ahead by so much.
_MARGIN = 0.06


@dataclass(frozen=True, slots=True)
class Fill:
    row: int  # of the table: the layer, counted from the first with experts
    expert: int
    slot: int  # among those of the expert's size


class CachePolicy:
    """Layers whose experts have one size share a pool of slots.

    A fill's slot is in no table from `plan` to `finish`.
    """

    def __init__(self, sizes: Sequence[int], experts: int, slots: Mapping[int, int]) -> None:
        """`sizes` has the bytes of one expert of each layer, and `slots` a count for each size."""
        self.table: Ints = np.full((len(sizes), experts), EMPTY, np.int32)  # each expert's slot
        self._experts = experts
        self._decays = np.float32(0.5) ** (1 / np.array(_HALF_LIVES, np.float32))[:, None]
        self._shares = np.zeros((len(_HALF_LIVES), self.table.size), np.float32)
        self._used = np.empty(0, np.intp)  # by the last step, as indices into the flat table
        self._sizes = np.repeat(sizes, experts)
        self._occupants = {size: np.full(count, EMPTY) for size, count in slots.items()}

    def first_fills(self) -> list[Fill]:
        """One for every slot, spread evenly over the layers."""
        fills = []
        for size, occupants in self._occupants.items():
            members = np.flatnonzero(self._sizes == size).reshape(-1, self._experts)
            chosen = np.sort(members.T.ravel()[: len(occupants)])
            fills += [self._fill(index, slot) for slot, index in enumerate(chosen.tolist())]
        return fills

    def observe(self, uses: Ints) -> None:
        """One step's. An expert is read once, however many of the step's tokens chose it."""
        used = np.flatnonzero(uses)
        if len(used):
            self._used = used
            self._shares *= self._decays
            self._shares[:, used] += 1 - self._decays
            self._shares += 1e-20  # or they would sink to denormals, which are slow

    def plan(self, budget_bytes: int) -> list[Fill]:
        """Evicts to make room for the best of the last step's misses. No fill may be unfinished."""
        scores = np.append(self._shares.mean(axis=0), np.float32(-1))  # the last is that of EMPTY
        missed = self._used[self.table.ravel()[self._used] == EMPTY]
        missed = missed[np.argsort(-scores[missed], kind="stable")]
        swaps: list[tuple[float, int, int]] = []  # the gain, the newcomer and its slot
        for size, occupants in self._occupants.items():
            count = min(max(1, budget_bytes // size), len(occupants))
            newcomers = missed[self._sizes[missed] == size][:count]
            if not len(newcomers):
                continue
            held = scores[occupants]
            slots = np.argpartition(held, len(newcomers) - 1)[: len(newcomers)]
            slots = slots[np.argsort(held[slots])]
            gains = scores[newcomers] - held[slots]
            pays = gains > _MARGIN
            swaps += zip(*(each[pays].tolist() for each in (gains, newcomers, slots)), strict=True)

        fills: list[Fill] = []
        for _, index, slot in sorted(swaps, reverse=True):
            size = int(self._sizes[index])
            budget_bytes -= size
            if fills and budget_bytes < 0:
                break
            self._evict(size, slot)
            fills.append(self._fill(index, slot))
        return fills

    def finish(self, fill: Fill) -> None:
        """A fill that failed is never finished, and leaves its slot empty."""
        index = fill.row * self._experts + fill.expert
        self._occupants[self._sizes[index]][fill.slot] = index
        self.table[fill.row, fill.expert] = fill.slot

    def _evict(self, size: int, slot: int) -> None:
        occupants = self._occupants[size]
        if occupants[slot] != EMPTY:
            self.table.ravel()[occupants[slot]] = EMPTY
            occupants[slot] = EMPTY

    def _fill(self, index: int, slot: int) -> Fill:
        return Fill(*divmod(index, self._experts), slot)


def fill_budget(sizes: Sequence[int], top_k: int) -> int:
    """The bytes that one step may start to fill: an eighth of the experts that a token reads."""
    return sum(sizes) * top_k // 8
