"""A step's indices on the device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.states import StateIndices
from moesplit._kernels import PAGE_TOKENS

_QUERY_ROWS = 64  # at a time, which bounds the memory of the scores


def parts_of(run: range) -> list[slice]:
    return [slice(first, min(first + _QUERY_ROWS, run.stop)) for first in run[::_QUERY_ROWS]]


@dataclass(frozen=True, slots=True)
class StepTensors:
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where in the cache each token's key and value go
    table_starts: Tensor  # [tokens], where each token's sequence starts in page_table
    page_table: Tensor  # the sequences' pages, in one row
    output_rows: Tensor
    states: StateIndices
    # The rows of each sequence, and a length that it does not exceed. The host knows these.
    runs: list[tuple[range, int]]
    decoding: int  # so many leading runs have one token each
    windowed: "StepTensors | None" = None  # with the window layers' own slots and table_starts
    horizons: Tensor | None = None  # [tokens], the last position that each sees in a window

    def for_window(self, window: int) -> "StepTensors":
        if window and self.windowed:
            return replace(self.windowed, runs=self.runs, horizons=self.horizons)
        return self if window or self.horizons is None else replace(self, horizons=None)

    def sequences(self, cache: Slots) -> Iterator[tuple[Tensor, Tensor, list[slice]]]:
        """For each: the numbers of its vectors, their slots, and its rows in small parts."""
        for run, length in self.runs:
            places = torch.arange(max(1, length // cache.ratio), device=self.positions.device)
            lasts = ((places + 1) * cache.ratio - 1).clamp(max=length - 1)
            pages = self.page_table.index_select(
                0, self.table_starts[run.start] + lasts // PAGE_TOKENS
            ).clamp(max=cache.page_count - 1)  # in a graph, a length reaches into other tables
            yield places, cache.slots_of(pages * PAGE_TOKENS + lasts % PAGE_TOKENS), parts_of(run)
