"""Divides each layer of a prompt's step among the cache, the buffers and the nodes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.base import Action, Backend, StaleWeights
from attention_service.backends.device_experts.node_share import NodeShare, Sent
from attention_service.backends.device_experts.policy import EMPTY
from attention_service.backends.device_experts.split import (
    Demand,
    Source,
    device_work,
    node_work,
)
from attention_service.backends.device_experts.streaming import Group, Streamer
from attention_service.backends.device_experts.streams import Event
from attention_service.backends.torch.experts import Products
from attention_service.ops import Routing
from moesplit._kernels import MissFilter
from moesplit.arrays import Ints


@dataclass(slots=True)
class _LayerWork:
    products: Products
    groups: list[Group]
    spans: list[tuple[Event, Event]]  # of the device's products
    device_work: float
    sent: Sent | None = None


class StreamedStep:
    """The model's view of the experts during one step."""

    def __init__(
        self,
        streamer: Streamer,
        backend: Backend,
        table: Ints,
        misses: MissFilter,
        nodes: NodeShare,
        after_layer: Action,
    ) -> None:
        """`table` is the cache's. `misses` only counts."""
        self._streamer = streamer
        self._backend = backend
        self._is_cached = dict(zip(streamer.cached, table != EMPTY, strict=True))
        self._misses = misses
        self._nodes = nodes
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

        if len(ids):
            self._misses.count(layer, ids)
        tokens = np.bincount(ids.ravel(), minlength=len(cached.slots))
        ahead, self._ahead = self._ahead, []
        on_device = self._is_cached[layer].copy()
        for group in ahead:
            on_device[group.experts] = True
        sources = streamer.sources.of(layer)
        size = cached.form.nbytes
        chosen = np.empty(0, np.intp)
        if not outputs_only:
            streamer.tokens[layer] = tokens
            backlog_s = max(0.0, self._copies_end_at - time.monotonic())
            demand = Demand(tokens, ids.shape[1], on_device, sources, size)
            chosen = streamer.split.choose(demand, backlog_s, probes=is_first)
        on_device[chosen] = True

        spans = [streamer.timed_multiply(products, cached)]
        spans += [streamer.multiply(products, group) for group in ahead]
        work = self._work = _LayerWork(
            products, ahead, spans, device_work(tokens[on_device], size).sum()
        )

        def start_nodes() -> None:
            left = np.where(on_device[ids], -1, ids)
            left_work = node_work(tokens[~on_device], size).sum()
            work.sent = self._nodes.send(layer, states, left, weights, left_work)

        # Sending blocks this thread, and so do copies that are not pinned. Others only get queued.
        blocks = (sources[chosen] != Source.PINNED).any()
        if blocks:
            start_nodes()
        self._stream(work, layer, chosen, sources)
        if not blocks:
            start_nodes()

    def receive(self) -> Tensor:
        work = self._work
        assert work is not None
        sums, _ = self._backend.from_host(work.products.hidden)
        node_sums = self._nodes.receive(work.sent, sums) if work.sent else None
        self._after_layer()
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

    def _stream(
        self, work: _LayerWork, layer: int, chosen: NDArray[np.intp], sources: NDArray[np.int64]
    ) -> None:
        for source, experts in self._groups(layer, chosen, sources):
            work.groups.append(self._fetch(layer, experts, source))
            work.spans.append(self._streamer.multiply(work.products, work.groups[-1]))
        pinned = sum(len(group.experts) for group in work.groups if group.source == Source.PINNED)
        later = [each for each in self._streamer.cached if each > layer]
        if len(later) > 1:  # the last layer has too few tokens for any
            self._fetch_ahead(later[0], pinned)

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
        `streamed`, so that their number can fall.
        """
        streamer = self._streamer
        sources = streamer.sources.of(layer)
        experts = np.flatnonzero(~self._is_cached[layer] & (sources == Source.PINNED))
        experts = experts[np.argsort(-streamer.tokens[layer][experts], kind="stable")]
        count = min(streamed * 3 // 4, 2 * streamer.group_size(layer))
        for source, group in self._groups(layer, experts[:count], sources):
            self._ahead.append(self._fetch(layer, group, source))
