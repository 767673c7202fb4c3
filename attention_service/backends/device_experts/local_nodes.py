"""Follows the nodes that share their memory with this process, and pins it in the background."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.device_experts.node_memory import Generations, NodeMemory, Strip
from attention_service.backends.device_experts.streams import PinningRefused, Stream, Transfers
from attention_service.backends.torch.experts import ExpertForm
from moesplit.net import memory_sharing
from moesplit.v1 import experts_pb2 as pb

log = logging.getLogger(__name__)

RETRY_S = 10.0
_TRIED_BYTES = 1 << 16


def _obstacle(node: pb.DescribeResponse, own: Mapping[int, pb.ExpertLayer]) -> str | None:
    if not node.HasField("sharing"):
        return "it offers none"
    if node.sharing.version != memory_sharing.VERSION:
        return f"it has version {node.sharing.version} of the format"
    if any(layer != own.get(layer.layer) for layer in node.layers):
        return "its file is another quantisation"
    return None


class LocalNodes:
    """One thread calls `follow` and `pin`, and any may read."""

    def __init__(
        self,
        transfers: Transfers,
        forms: Mapping[int, ExpertForm],
        own: Mapping[int, pb.ExpertLayer],
        streams: Sequence[Stream],
    ) -> None:
        """`own` describes this service's file. Only these `streams` copy from the nodes."""
        # Held from finding a pinned strip until its copy is in a stream.
        self.pins_lock = threading.Lock()
        self._transfers = transfers
        self._forms = forms
        self._own = own
        self._streams = streams
        self._nodes: dict[str, NodeMemory] = {}  # by instance; replaced, never changed
        self._retry_at: dict[str, float] = {}  # of the instances that have shared nothing
        self._seen: dict[tuple[NodeMemory, int], Generations] = {}
        self._may_pin = True
        self._trial_stream = transfers.new_stream()
        self._trial = torch.empty(_TRIED_BYTES, dtype=torch.uint8, device=transfers.device)

    def coverage(self, layer: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The experts that seem to be whole in the nodes' memory, and those that are pinned too."""
        widths = np.zeros((2, self._own[layer].expert_count), np.int64)
        for node in self._nodes.values():
            if layer in node.pins:
                widths += node.widths(layer)
        shared, pinned = widths >= self._forms[layer].width
        return shared, pinned

    def strips(self, layer: int, expert: int) -> list[Strip]:
        """Those that make up an expert, pinned if they can be. Empty if a part is missing."""
        nodes = [node for node in self._nodes.values() if layer in node.pins]
        found = filter(None, (node.strip(layer, expert) for node in nodes))
        strips: list[Strip] = []
        end = 0
        for strip in sorted(found, key=lambda s: (s.first, -s.width, not s.is_pinned)):
            if strip.first == end:
                strips.append(strip)
                end += strip.width
        return strips if end == self._forms[layer].width else []

    def follow(self, descriptions: Iterable[pb.DescribeResponse]) -> None:
        """Lets go of nodes that have left, since a mapping would keep their memory alive."""
        listed = {each.instance_id: each for each in descriptions}
        gone = [node for instance, node in self._nodes.items() if instance not in listed]
        self._nodes = {key: node for key, node in self._nodes.items() if key in listed}
        self._retry_at = {key: at for key, at in self._retry_at.items() if key in listed}
        for node in gone:
            for layer in node.layers:
                self._unpin(node, layer)
                self._seen.pop((node, layer), None)
        for instance in listed.keys() - self._nodes.keys():
            if time.monotonic() >= self._retry_at.get(instance, 0):
                self._attach(listed[instance])

    def pin(self, is_stopping: Callable[[], bool] = lambda: False) -> None:
        """Pins each layer that has changed, but not since the last call."""
        for node in self._nodes.values():
            for layer in node.layers:
                if not self._may_pin or is_stopping():
                    return
                now = node.generations(layer)
                before = self._seen.get((node, layer))
                self._seen[node, layer] = now
                is_steady = before is not None and np.array_equal(now, before)
                if is_steady and not np.array_equal(now, node.pinned_at[layer]):
                    self._pin_layer(node, layer, now)

    def _attach(self, description: pb.DescribeResponse) -> None:
        obstacle = _obstacle(description, self._own)
        pause_s = math.inf
        try:
            if not obstacle:
                node = NodeMemory(description, self._forms)
                self._nodes = self._nodes | {description.instance_id: node}
                log.info("copying experts from the memory of the node %r", node.name)
                return
        except (FileNotFoundError, ConnectionRefusedError):
            obstacle = "it is on another host, or in another container without --share-folder"
        except OSError as error:  # it may be busy, or short of descriptors
            obstacle = str(error)
            pause_s = RETRY_S
        except ValueError as error:
            obstacle = str(error)
        is_news = description.instance_id not in self._retry_at
        self._retry_at[description.instance_id] = time.monotonic() + pause_s
        if not is_news:
            return
        log.warning(
            "the node %r shares no memory (%s), so its experts come from this service's own file. "
            "That takes CPU time for every copy, and a second copy of them in the page cache or "
            "else the disk's time",
            description.name,
            obstacle,
        )

    def _pin_layer(self, node: NodeMemory, layer: int, generations: Generations) -> None:
        self._unpin(node, layer)
        pieces = list(node.pieces(layer, generations))
        if not np.array_equal(generations, node.generations(layer)):
            return  # the pieces may overlap
        try:
            for piece in pieces:
                self._transfers.pin(piece)
                node.pins[layer].append(piece)
            is_right = not pieces or self._arrives(pieces[0][:_TRIED_BYTES])
            if not is_right and np.array_equal(generations, node.generations(layer)):
                raise PinningRefused("a copy from pinned memory came out wrong")
        except PinningRefused as refusal:
            self._may_pin = False
            self._unpin(node, layer)
            log.warning(
                "cannot pin layer %d of the node %r (%s). Experts that are not pinned go through "
                "a buffer, which takes CPU time and slows their copies",
                layer,
                node.name,
                refusal,
            )
            return
        node.pinned_at[layer] = generations

    def _arrives(self, memory: Tensor) -> bool:
        trial = self._trial[: len(memory)]
        self._trial_stream.copy([(trial, memory)])
        self._trial_stream.record().synchronize()
        return torch.equal(trial.cpu(), memory)

    def _unpin(self, node: NodeMemory, layer: int) -> None:
        with self.pins_lock:
            node.pinned_at[layer] = np.zeros_like(node.pinned_at[layer])
        pins = node.pins[layer]
        if pins:
            for stream in self._streams:
                stream.record().synchronize()
        while pins:
            self._transfers.unpin(pins.pop())
