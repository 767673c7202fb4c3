"""Puts the cache, the streaming and their sources together, as the graph runner sees them."""

import logging
import threading
import time
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from attention_service.backends.base import Action, Backend, Exchanger, Nodes
from attention_service.backends.device_experts.cache import ExpertCache
from attention_service.backends.device_experts.copier import Copier, Sources
from attention_service.backends.device_experts.local_nodes import LocalNodes
from attention_service.backends.device_experts.node_share import NodeShare
from attention_service.backends.device_experts.own_file import OwnFile
from attention_service.backends.device_experts.policy import fill_budget
from attention_service.backends.device_experts.split import Source, Split
from attention_service.backends.device_experts.streamed_step import StreamedStep
from attention_service.backends.device_experts.streaming import Streamer
from attention_service.backends.device_experts.streams import Transfers
from attention_service.backends.torch.experts import (
    ExpertForm,
    ExpertOps,
    ExpertVectors,
    NodeSums,
    Products,
)
from attention_service.batch import StepBatch
from attention_service.memory.expert_memory import LEAST_STREAMED_TOKENS, ExpertMemory
from attention_service.ops import Routing
from moesplit._kernels import MissFilter
from moesplit.arrays import Floats
from moesplit.sizes import show_size
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer

log = logging.getLogger(__name__)

_FOLLOW_S = 0.25
_RETRY_S = 60.0


class TorchDeviceExperts:
    """Until `start`, the cache stays as it is, and no other thread uses the device."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        memory: ExpertMemory,
        ops: ExpertOps,
        transfers: Transfers,
        nodes: Nodes,
        threads: int,
        filler: Executor | None = None,
    ) -> None:
        """`threads` read the file for the first fills, and for prompts.

        With a `filler`, no thread is started: the caller must also call `sources.nodes.follow`
        and `pin` itself.
        """
        started_at = time.monotonic()
        layers = [ExpertLayer.find(checkpoint, index) for index in checkpoint.moe_layers]
        forms = {layer.index: ExpertForm.of(layer) for layer in layers}
        self.ops = ops
        self.transfers = transfers
        self.holds_all = memory.holds_all
        self._memory = memory
        self._nodes = nodes
        self._split = Split(always=memory.streaming == "always")
        self._node_share = NodeShare(nodes, self._split, transfers)
        self.top_k = checkpoint.top_k
        self._fill_budget = fill_budget(memory.sizes.by_layer, self.top_k)
        self._is_serving = False
        self._unseen_hits = 0
        self._filler = filler or ThreadPoolExecutor(1, "filler")
        self._stopping = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="local nodes", daemon=True)

        streams = [transfers.new_stream(), transfers.new_stream()]
        own = {layer.index: layer.describe() for layer in layers}
        own_file = OwnFile(layers, checkpoint.files)
        self.sources = Sources(forms, own_file, LocalNodes(transfers, forms, own, streams))
        if not (self.holds_all or filler):
            self._follower.start()  # now, so that the nodes have few experts to move
        fill_copier, prompt_copier = (
            Copier(self.sources, memory.sizes, transfers, stream, threads) for stream in streams
        )
        vectors = {layer.index: ExpertVectors.of(layer, transfers.device) for layer in layers}
        self.cache = ExpertCache(memory, forms, vectors, transfers, fill_copier, self._filler)
        fill_copier.threads = 1  # the nodes need the cores
        self.streamer = None
        if memory.buffer_bytes:
            stacks = self.cache.stacks
            self.streamer = Streamer(
                memory, stacks, ops, transfers, self.sources, prompt_copier, self._split
            )
        self._misses = self._new_filter()
        self._second_misses = self._new_filter()
        layers[0].router.release()
        log.info(
            "%s has a cache of %d experts in %s, %.0f%% of all, after %.1f s",
            transfers.device,
            sum(memory.slots.values()),
            show_size(memory.cache_bytes),
            100 * memory.share,
            time.monotonic() - started_at,
        )

    def start(self) -> None:
        """Forgets the steps so far, which were trials."""
        self.cache.uses[:] = 0
        self._misses = self._new_filter()
        self._second_misses = self._new_filter()
        self._unseen_hits = 0
        if self.streamer:
            self.streamer.streamed_bytes = 0
        self._is_serving = True

    def start_step(self, batch: StepBatch, nodes: Exchanger) -> Exchanger:
        if self.holds_all:
            self._unseen_hits += len(batch.output_rows) * self.top_k * len(self.cache.stacks)
        elif self._is_serving:
            # Without the file, a fill could evict an expert and then find no other.
            self.cache.advance(0 if self.sources.file.problem else self._fill_budget)
        self._node_share.start_step(nodes)
        self._misses.start_step(nodes, batch.output_rows)
        return self._misses

    def second_half(self, batch: StepBatch, nodes: Exchanger) -> Exchanger:
        self._second_misses.start_step(nodes, batch.output_rows)
        return self._second_misses

    def streams(self, batch: StepBatch) -> bool:
        return bool(self.streamer and np.diff(batch.seq_starts).max() >= LEAST_STREAMED_TOKENS)

    def streamed_step(
        self, batch: StepBatch, backend: Backend, after_layer: Action
    ) -> StreamedStep | None:
        if not (self.streamer and self.streams(batch)):
            return None
        return StreamedStep(
            self.streamer, backend, self.cache.table, self._misses, self._node_share, after_layer
        )

    def multiply(self, layer: int, hidden: Tensor, routing: Routing) -> Products:
        stack = self.cache.stacks[layer]
        products = self.ops.start(hidden, routing, len(stack.slots), in_parts=False)
        self.ops.multiply(products, stack)
        return products

    def total(self, products: Products, node_sums: Floats | None) -> Tensor:
        nodes = None if node_sums is None else NodeSums(torch.from_numpy(node_sums))
        return self.ops.total(products, nodes)

    def status(self) -> pb.DeviceExperts:
        sources = np.array([self.sources.of(layer) for layer in self.cache.stacks])
        return pb.DeviceExperts(
            slots=sum(self._memory.slots.values()),
            cache_bytes=self._memory.cache_bytes,
            hits=self._misses.hits + self._second_misses.hits + self._unseen_hits,
            misses=self._misses.misses + self._second_misses.misses,
            fills=self.cache.fills,
            filled_bytes=self.cache.filled_bytes,
            buffer_bytes=self._memory.buffer_bytes,
            streamed_bytes=self.streamer.streamed_bytes if self.streamer else 0,
            shared=float(np.mean(sources <= Source.SHARED)),
            pinned=float(np.mean(sources == Source.PINNED)),
        )

    def close(self) -> None:
        self._stopping.set()
        self._filler.shutdown()
        if self._follower.is_alive():
            self._follower.join()
        self.sources.nodes.follow([])

    def _new_filter(self) -> MissFilter:
        return MissFilter(list(self.cache.stacks), self.cache.table, self.cache.uses)

    def _follow(self) -> None:
        pause_s = 0.0
        while not self._stopping.wait(pause_s):
            pause_s = _FOLLOW_S
            try:
                self.sources.nodes.follow(self._nodes.descriptions())
                if self._is_serving:  # pinning would break a graph's capture
                    self.sources.nodes.pin(self._stopping.is_set)
            except Exception as error:  # copies are only slower without it
                log.warning("cannot follow the local nodes' memory for now: %s", error)
                pause_s = _RETRY_S
