"""A prompt's experts pass through two buffers: one is filled while the other is multiplied."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.base import Action, Backend, StaleWeights
from attention_service.backends.device_experts.copier import Copier, Sources
from attention_service.backends.device_experts.node_memory import Strip
from attention_service.backends.device_experts.own_file import Unreadable
from attention_service.backends.device_experts.policy import EMPTY
from attention_service.backends.device_experts.split import Source, Split, device_work, node_work
from attention_service.backends.device_experts.streams import Event, Transfers
from attention_service.backends.torch.experts import ExpertOps, ExpertStack, Products
from attention_service.memory.expert_memory import ExpertMemory
from attention_service.ops import Routing
from moesplit._kernels import MissFilter, Pending
from moesplit.arrays import Ints


@dataclass(slots=True)
class _Buffer:
    memory: Tensor
    slots: Tensor  # as in a stack
    emptied: Event | None = None  # its last products are done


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
    ) -> None:
        """`cached` has the cache's stack for each layer."""
        sizes = memory.sizes
        self.cached = cached
        self.ops = ops
        self.sources = sources
        self.split = Split(always=memory.streaming == "always")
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
        if buffer.emptied:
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


@dataclass(slots=True)
class _LayerWork:
    products: Products
    groups: list[Group]
    spans: list[tuple[Event, Event]]  # of the device's products
    device_work: float
    node_work: float
    nodes_before_ns: int
    pending: Pending | None = None


class StreamedStep:
    """The model's view of the experts during one step."""

    def __init__(
        self,
        streamer: Streamer,
        backend: Backend,
        table: Ints,
        misses: MissFilter,
        nodes_ns: Callable[[], int],
        after_layer: Action,
    ) -> None:
        """`table` is the cache's. `nodes_ns` gives the time so far that exchanges have taken."""
        self._streamer = streamer
        self._backend = backend
        self._is_cached = dict(zip(streamer.cached, table != EMPTY, strict=True))
        self._misses = misses
        self._nodes_ns = nodes_ns
        self._after_layer = after_layer
        self._work: _LayerWork | None = None  # of the last layer sent
        self._ahead: list[Group] = []  # for the next layer
        self._copies_end_at = 0.0  # an estimate

    def send(self, layer: int, hidden: Tensor, routing: Routing, outputs_only: bool) -> None:
        streamer = self._streamer
        cached = streamer.cached[layer]
        states, ids, weights = self._backend.to_host(
            "exchange", hidden, routing.ids, routing.weights
        )
        products = streamer.ops.start(hidden, routing, len(cached.slots), in_parts=True)
        is_first = self._work is None
        self.finish()

        tokens = np.bincount(ids.ravel(), minlength=len(cached.slots))
        ahead, self._ahead = self._ahead, []
        on_device = self._is_cached[layer].copy()
        for group in ahead:
            on_device[group.experts] = True
        sources = streamer.sources.of(layer)
        chosen = np.empty(0, np.intp)
        if not outputs_only:
            streamer.tokens[layer] = tokens
            backlog_s = max(0.0, self._copies_end_at - time.monotonic())
            chosen = streamer.split.choose(
                tokens, on_device, sources, cached.form.nbytes, backlog_s, probes=is_first
            )
        on_device[chosen] = True

        work = self._work = _LayerWork(
            products,
            ahead,
            [streamer.timed_multiply(products, cached)],
            device_work(tokens[on_device], cached.form.nbytes).sum(),
            node_work(tokens[~on_device], cached.form.nbytes).sum(),
            self._nodes_ns(),
        )
        work.spans += [streamer.multiply(products, group) for group in ahead]

        def start_nodes() -> None:
            if len(ids):
                work.pending = self._misses.send(layer, states, ids, weights, on_device)

        # Sending blocks this thread, and so do copies that are not pinned. Others only get queued.
        blocks = (sources[chosen] != Source.PINNED).any()
        if blocks:
            start_nodes()
        for source, experts in self._groups(layer, chosen, sources):
            work.groups.append(self._fetch(layer, experts, source))
            work.spans.append(streamer.multiply(products, work.groups[-1]))
        pinned = sum(len(group.experts) for group in work.groups if group.source == Source.PINNED)
        self._fetch_ahead(layer + 1, pinned)
        if not blocks:
            start_nodes()

    def receive(self) -> Tensor:
        work = self._work
        assert work is not None
        sums, _ = self._backend.from_host(work.products.hidden)
        if work.pending:
            work.pending.receive(sums)
        nodes_s = (self._nodes_ns() - work.nodes_before_ns) / 1e9
        self._streamer.split.nodes.observe(work.node_work, nodes_s)
        self._after_layer()
        node_sums = torch.from_numpy(sums) if work.node_work else None
        return self._streamer.ops.total(work.products, node_sums)

    def finish(self) -> None:
        """Waits for the device, and checks and times the last layer. Raises StaleWeights."""
        self._backend.wait()
        work, self._work = self._work, None
        if work is None:
            return
        if not all(strip.is_current for group in work.groups for strip in group.strips):
            raise StaleWeights("a node moved an expert during its copy")
        split = self._streamer.split
        for group in work.groups:
            seconds = group.started.elapsed_time(group.filled) / 1000
            split.copies[group.source].observe(group.stack.memory.numel(), seconds)
        seconds = sum(start.elapsed_time(end) for start, end in work.spans) / 1000
        split.device.observe(work.device_work, seconds)

    def _groups(
        self, layer: int, experts: NDArray[np.intp], sources: NDArray[np.int64]
    ) -> Iterator[tuple[Source, NDArray[np.intp]]]:
        size = self._streamer.group_size(layer)
        for source in Source:
            alike = experts[sources[experts] == source]
            for first in range(0, len(alike), size):
                yield source, alike[first : first + size]

    def _fetch(self, layer: int, experts: NDArray[np.intp], source: Source) -> Group:
        group = self._streamer.fetch(layer, experts, source)
        if source == Source.PINNED:
            seconds = group.stack.memory.numel() / self._streamer.split.copies[source].value
            self._copies_end_at = max(self._copies_end_at, time.monotonic()) + seconds
        return group

    def _fetch_ahead(self, layer: int, streamed: int) -> None:
        """Keeps the copies going through the next layer's attention, before its choices are known.

        They are of the experts that its last prompt used most, and a little fewer than this layer
        `streamed`, so that their number can fall. The last layer has too few tokens for any.
        """
        streamer = self._streamer
        if layer + 1 not in streamer.cached:
            return
        sources = streamer.sources.of(layer)
        experts = np.flatnonzero(~self._is_cached[layer] & (sources == Source.PINNED))
        experts = experts[np.argsort(-streamer.tokens[layer][experts], kind="stable")]
        count = min(streamed * 3 // 4, 2 * streamer.group_size(layer))
        for source, group in self._groups(layer, experts[:count], sources):
            self._ahead.append(self._fetch(layer, group, source))
