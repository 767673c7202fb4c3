"""A local node's resident experts, mapped read-only. `Sharing` in experts.proto has the format."""

import math
import mmap
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.torch.experts import ExpertForm
from moesplit.net import memory_sharing
from moesplit.v1 import experts_pb2 as pb

warnings.filterwarnings("ignore", "The given buffer is not writable")  # nothing writes to it

_ENTRY = np.dtype([("generation", "u8"), ("offset", "u8"), ("first", "u4"), ("width", "u4")])
_PIECE_BYTES = 64 << 20  # pinned at a time, since the driver holds up other calls meanwhile

Generations: TypeAlias = NDArray[np.uint64]  # one for each of a layer's experts


@dataclass(frozen=True, slots=True)
class Strip:
    """All or part of an expert's width, where a node had it at one time."""

    data: Tensor
    first: int
    width: int
    is_pinned: bool
    generation: int
    live: Generations  # the node's own count, alone in a view

    @property
    def is_current(self) -> bool:
        """Whether all that has been copied from it so far is right."""
        return int(self.live[0]) == self.generation


class NodeMemory:
    def __init__(self, description: pb.DescribeResponse, forms: Mapping[int, ExpertForm]) -> None:
        """Raises OSError if the node is not on this host, and ValueError if it makes no sense."""
        self.name = description.name
        self._forms = forms
        descriptor = memory_sharing.request(description.sharing)
        try:
            mapping = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
        finally:
            os.close(descriptor)
        self._bytes = torch.frombuffer(mapping, dtype=torch.uint8)
        self._regions: dict[int, int] = {}
        self._entries: dict[int, NDArray[np.void]] = {}
        for layer, at in zip(description.layers, description.sharing.region_offsets, strict=True):
            self._regions[layer.layer] = at
            self._entries[layer.layer] = np.frombuffer(mapping, _ENTRY, layer.expert_count, at)
        # A node that moves an expert may free its pages. Those that were pinned would then live on,
        # with the old contents, so a pin counts only for the generation that it was made at.
        self.pinned_at = {layer: np.zeros_like(self.generations(layer)) for layer in self.layers}
        self.pins: dict[int, list[Tensor]] = {layer: [] for layer in self.layers}

    @property
    def layers(self) -> list[int]:
        return list(self._regions)

    def generations(self, layer: int) -> Generations:
        return np.array(self._entries[layer]["generation"])

    def widths(self, layer: int) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """Of each expert, how much is here, and how much is also pinned. It may change at once."""
        generations = self.generations(layer)
        widths = np.where(generations % 2 == 1, self._entries[layer]["width"], 0)
        return widths, np.where(generations == self.pinned_at[layer], widths, 0)

    def strip(self, layer: int, expert: int) -> Strip | None:
        entries = self._entries[layer]
        live = entries["generation"][expert : expert + 1]
        generation = int(live[0])
        _, offset, first, width = entries[expert].item()
        if generation % 2 == 0 or generation != live[0]:
            return None
        start = self._regions[layer] + offset
        data = self._bytes[start : start + self._forms[layer].strip_bytes(width)]
        is_pinned = generation == int(self.pinned_at[layer][expert])
        return Strip(data, first, width, is_pinned, generation, live)

    def pieces(self, layer: int, generations: Generations) -> Iterator[Tensor]:
        """Runs of whole pages that hold these experts. A copy must not span two."""
        extents = []
        for expert in np.flatnonzero(generations % 2).tolist():
            if strip := self.strip(layer, expert):
                start = int(strip.data.storage_offset())
                pages = math.ceil(len(strip.data) / mmap.PAGESIZE)
                extents.append((start, start + pages * mmap.PAGESIZE))
        runs: list[list[int]] = []
        for start, end in sorted(set(extents)):
            if runs and runs[-1][1] == start and end - runs[-1][0] <= _PIECE_BYTES:
                runs[-1][1] = end
            else:
                runs.append([start, end])
        return (self._bytes[start:end] for start, end in runs)
