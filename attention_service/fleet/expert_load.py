"""Adds up the nodes' counts of tokens by expert, on the thread of whoever asks."""

import threading
import time
from contextlib import suppress

import grpc
import numpy as np
from numpy.typing import NDArray

from attention_service.fleet.fleet import Fleet
from attention_service.fleet.node import Node
from moesplit.v1 import inference_pb2 as pb

_FRESH_S = 1.5  # however many are watching, the nodes are asked no more often
_TIMEOUT_S = 0.5


class ExpertLoadCounter:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._experts = fleet.experts_per_layer
        self._lock = threading.Lock()
        self._counts: dict[Node, NDArray[np.uint64]] = {}  # the last that each gave
        self._load = pb.ExpertLoad()
        self._stale_at = 0.0

    def load(self) -> pb.ExpertLoad:
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._ask_nodes()
                self._load = self._total()
                self._stale_at = time.monotonic() + _FRESH_S
            return self._load

    def _zeros(self) -> NDArray[np.uint64]:
        layers = self._fleet.layers
        return np.zeros((layers[-1] + 1 - layers[0], self._experts), "<u8")

    def _ask_nodes(self) -> None:
        nodes = self._fleet.nodes
        first = self._fleet.layers[0]
        calls = []
        self._counts = {node: self._counts[node] for node in nodes if node in self._counts}
        for node in nodes:
            if description := node.description:
                rows = [layer.layer - first for layer in description.layers]
                with suppress(ValueError):  # it has just been closed
                    calls.append((node, rows, node.ask_for_load(_TIMEOUT_S)))
        for node, rows, call in calls:
            # It may be gone, or restarted with other layers.
            with suppress(grpc.RpcError, ValueError):
                counts = self._zeros()
                tokens = np.frombuffer(call.result().tokens, "<u8")
                counts[rows] = tokens.reshape(len(rows), self._experts)
                self._counts[node] = counts

    def _total(self) -> pb.ExpertLoad:
        # With a split by width, the node of every strip counts the same token.
        combine = np.maximum if self._fleet.config.by_width else np.add
        total = self._zeros()
        for counts in self._counts.values():
            combine(total, counts, out=total)
        return pb.ExpertLoad(
            first_layer=self._fleet.layers[0],
            experts_per_layer=self._experts,
            tokens=total.tobytes(),
        )
