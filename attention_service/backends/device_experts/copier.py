"""Copies experts to the device on a stream of its own, from wherever that is cheapest."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.device_experts.local_nodes import LocalNodes
from attention_service.backends.device_experts.node_memory import Strip
from attention_service.backends.device_experts.own_file import OwnFile
from attention_service.backends.device_experts.split import Source
from attention_service.backends.device_experts.streams import Event, Stream, Transfers
from attention_service.backends.torch.experts import ExpertForm
from attention_service.memory.expert_memory import ExpertSizes

_STAGED_BYTES = 16 << 20  # at a time, unless one expert is more
_STAGED_PARTS = 512  # of a small model, so that its stages take under 1% of it


@dataclass(frozen=True, slots=True)
class Sources:
    forms: dict[int, ExpertForm]  # by layer
    file: OwnFile
    nodes: LocalNodes

    def of(self, layer: int) -> NDArray[np.int64]:
        """The Source that each of a layer's experts has at the moment."""
        shared, pinned = self.nodes.coverage(layer)
        last_resort = Source.NONE if self.file.problem else Source.FILE
        return np.select([pinned, shared], [Source.PINNED, Source.SHARED], last_resort)


@dataclass(slots=True)
class _Stage:
    """Pinned memory that experts pass through."""

    memory: Tensor
    drained: Event | None = None


class Copier:
    """For one thread."""

    def __init__(
        self,
        sources: Sources,
        sizes: ExpertSizes,
        transfers: Transfers,
        stream: Stream,
        threads: int,
    ) -> None:
        """`threads` work for experts that are not pinned."""
        self.stream = stream
        self.threads = threads
        self._sources = sources
        stage_bytes = max(*sizes.by_layer, min(_STAGED_BYTES, sizes.total_bytes // _STAGED_PARTS))
        self._stages = deque(_Stage(transfers.new_pinned(stage_bytes)) for _ in range(2))

    def copy(self, layer: int, experts: Sequence[int], targets: Sequence[Tensor]) -> list[Strip]:
        """The copies are right if the strips returned are current when the stream has run them.

        It blocks for experts that are not pinned. Raises Unreadable.
        """
        form = self._sources.forms[layer]
        nodes = self._sources.nodes
        read: list[Strip] = []
        shared: list[tuple[list[Strip], Tensor]] = []
        filed: list[tuple[int, Tensor]] = []
        pinned: list[tuple[Tensor, Tensor]] = []
        with nodes.pins_lock:
            for expert, target in zip(experts, targets, strict=True):
                strips = nodes.strips(layer, expert)
                read += strips
                if not strips:
                    filed.append((expert, target))
                elif all(strip.is_pinned for strip in strips):
                    pinned += _parts(form, target, strips)
                else:
                    shared.append((strips, target))
            self.stream.copy(pinned)

        at_once = len(self._stages[0].memory) // form.nbytes
        for first in range(0, len(shared), at_once):
            self._copy_shared(form, shared[first : first + at_once])
        for first in range(0, len(filed), at_once):
            self._copy_filed(layer, filed[first : first + at_once])
        return read

    def _copy_shared(self, form: ExpertForm, experts: list[tuple[list[Strip], Tensor]]) -> None:
        staged = self._next_stage(len(experts), form)
        for (strips, _), row in zip(experts, staged, strict=True):
            for place, part in _parts(form, row, strips):
                if self.threads > 1:
                    place.copy_(part)  # on all of torch's threads
                else:
                    place.numpy()[:] = part.numpy()
        self._drain(staged, [target for _, target in experts])

    def _copy_filed(self, layer: int, experts: list[tuple[int, Tensor]]) -> None:
        staged = self._next_stage(len(experts), self._sources.forms[layer])
        self._sources.file.read(layer, [expert for expert, _ in experts], self.threads, staged)
        self._drain(staged, [target for _, target in experts])

    def _next_stage(self, experts: int, form: ExpertForm) -> Tensor:
        self._stages.rotate()
        stage = self._stages[0]
        if stage.drained:
            stage.drained.synchronize()
        return stage.memory[: experts * form.nbytes].view(experts, -1)

    def _drain(self, staged: Tensor, targets: list[Tensor]) -> None:
        self.stream.copy(zip(targets, staged, strict=True))
        self._stages[0].drained = self.stream.record()


def _parts(form: ExpertForm, expert: Tensor, strips: list[Strip]) -> list[tuple[Tensor, Tensor]]:
    return [pair for s in strips for pair in form.strip_parts(expert, s.data, s.first, s.width)]
