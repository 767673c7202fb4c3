"""A prompt's experts pass through two buffers: one is filled while the other is multiplied."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.base import StaleWeights
from attention_service.backends.device_experts.copier import Copier, Sources
from attention_service.backends.device_experts.node_memory import Strip
from attention_service.backends.device_experts.own_file import Unreadable
from attention_service.backends.device_experts.policy import EMPTY
from attention_service.backends.device_experts.split import Source, Split
from attention_service.backends.device_experts.streams import Event, Transfers
from attention_service.backends.torch.experts import ExpertOps, ExpertStack, Products
from attention_service.memory.expert_memory import ExpertMemory


@dataclass(slots=True)
class _Buffer:
    memory: Tensor
    slots: Tensor  # as in a stack
    emptied: Event  # its last products are done


@dataclass(frozen=True, slots=True)
class Group:
    """Experts on their way into a buffer."""

    experts: NDArray[np.intp]
    source: Source
    buffer: _Buffer
    stack: ExpertStack
    strips: list[Strip]  # that were read from nodes
    started: Event
    filled: Event


class Streamer:
    def __init__(
        self,
        memory: ExpertMemory,
        cached: dict[int, ExpertStack],
        ops: ExpertOps,
        transfers: Transfers,
        sources: Sources,
        copier: Copier,
        split: Split,
    ) -> None:
        """`cached` has the cache's stack for each layer."""
        sizes = memory.sizes
        self.cached = cached
        self.ops = ops
        self.sources = sources
        self.split = split
        self.streamed_bytes = 0
        # Each expert's tokens in its layer's last prompt.
        self.tokens = {layer: np.zeros(sizes.experts, np.int64) for layer in cached}
        self._transfers = transfers
        self._copier = copier
        self._buffers = deque(
            _Buffer(
                torch.empty(sizes.buffer_bytes, dtype=torch.uint8, device=transfers.device),
                torch.empty(sizes.experts, dtype=torch.int32, device=transfers.device),
                transfers.compute_stream().record(),  # torch may have just freed this memory
            )
            for _ in range(2)
        )

    def group_size(self, layer: int) -> int:
        return len(self._buffers[0].memory) // self.cached[layer].form.nbytes

    def fetch(self, layer: int, experts: NDArray[np.intp], source: Source) -> Group:
        """Takes the buffer of the group before the last, whose products must be queued already."""
        self._buffers.rotate()
        buffer = self._buffers[0]
        cached = self.cached[layer]
        memory = buffer.memory[: len(experts) * cached.form.nbytes].view(len(experts), -1)
        slots = np.full(len(buffer.slots), EMPTY, np.int32)
        slots[experts] = range(len(experts))

        stream = self._copier.stream
        stream.wait(buffer.emptied)
        started = stream.record()
        stream.upload(buffer.slots, slots)
        try:
            strips = self._copier.copy(layer, experts.tolist(), memory.unbind())
        except Unreadable as error:
            raise StaleWeights(str(error)) from None
        self.streamed_bytes += memory.numel()
        stack = replace(cached, memory=memory, slots=buffer.slots)
        return Group(experts, source, buffer, stack, strips, started, stream.record())

    def multiply(self, products: Products, group: Group) -> tuple[Event, Event]:
        """Returns the start and the end of the work."""
        self._transfers.compute_stream().wait(group.filled)
        started, group.buffer.emptied = self.timed_multiply(products, group.stack)
        return started, group.buffer.emptied

    def timed_multiply(self, products: Products, stack: ExpertStack) -> tuple[Event, Event]:
        stream = self._transfers.compute_stream()
        started = stream.record()
        self.ops.multiply(products, stack)
        return started, stream.record()
