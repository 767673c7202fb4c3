"""The expert nodes together: keeps them connected, and spreads each layer's work over them."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from attention_service import placement
from attention_service.node import Node
from moesplit.address import Address
from moesplit.arrays import Floats, Ints, bytes_of
from moesplit.checkpoint import Checkpoint
from moesplit.errors import MoesplitError, Unavailable
from moesplit.exchange import Request
from moesplit.expert_layers import ExpertLayer
from moesplit.v1 import experts_pb2 as pb

log = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 0.5
_PATIENCE_S = 10.0  # before saying again that a node is missing


class Fleet:
    def __init__(
        self,
        checkpoint: Checkpoint,
        addresses: Sequence[Address],
        on_health: Callable[[bool], None] = lambda healthy: None,
    ) -> None:
        self._model = {i: ExpertLayer.find(checkpoint, i).outline() for i in checkpoint.moe_layers}
        self.nodes = [Node(address) for address in addresses]
        self._on_health = on_health
        self._lock = threading.Lock()  # for the descriptions and the health
        self._descriptions: dict[Address, pb.DescribeResponse] = {}
        # For each layer, its nodes, each with a mask of the experts that it computes.
        self._shares: dict[int, list[tuple[Node, NDArray[np.bool_]]]] = {}
        self._sent: list[tuple[Node, NDArray[np.intp] | None]] = []  # with its rows, unless all
        self._closed = threading.Event()

    def connect(self) -> None:
        """Waits for every node, refuses any with other weights, and then keeps watch."""
        for node in self.nodes:
            remind_at = time.monotonic() + 3
            while node.problem:
                try:
                    self._join(node)
                except Unavailable as error:
                    if time.monotonic() > remind_at:
                        log.info("waiting for an expert node to start or load: %s", error)
                        remind_at += _PATIENCE_S
                    time.sleep(0.05)
        self._on_health(True)
        for node in self.nodes:
            threading.Thread(target=self._watch, args=[node], name="watch", daemon=True).start()

    def require_ready(self) -> None:
        for node in self.nodes:
            if problem := node.problem:
                raise Unavailable(f"the expert node at {node.address} {problem}")

    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> None:
        shares, top_k = self._shares[layer], ids.shape[1]
        if len(shares) > 1:
            masks = [(node, mask[ids]) for node, mask in shares]
            shares = [(node, chosen) for node, chosen in masks if chosen.any()]
        if len(shares) == 1:
            node = shares[0][0]
            node.send(
                Request(layer, top_k, bytes_of(ids), bytes_of(weights), bytes_of(hidden), False)
            )
            self._sent = [(node, None)]
            return
        self._sent = []
        for node, chosen in shares:
            rows = np.flatnonzero(chosen.any(axis=1))
            slots = bytes_of(np.where(chosen, ids, -1)[rows])
            node.send(
                Request(layer, top_k, slots, bytes_of(weights[rows]), bytes_of(hidden[rows]), True)
            )
            self._sent.append((node, rows))

    def collect(self, sums: Floats) -> None:
        node, rows = self._sent[0]
        if rows is None:
            bytes_of(sums)[:] = node.receive(sums.nbytes)
            return
        total = np.zeros(sums.shape, np.float64)
        failure = None
        for node, rows in self._sent:
            assert rows is not None
            try:
                part = node.receive(len(rows) * total[0].nbytes)
                total[rows] += np.frombuffer(part, np.float64).reshape(len(rows), -1)
            except MoesplitError as error:  # read on, or the others' replies would be left waiting
                failure = error
        if failure:
            raise failure
        sums[:] = total

    def close(self) -> None:
        self._closed.set()
        for node in self.nodes:
            node.close()

    def _join(self, node: Node) -> None:
        description = node.describe()
        with self._lock:
            # Nodes that are down may come back with another file, as all do in an upgrade.
            up = {n.address: self._descriptions[n.address] for n in self.nodes if not n.problem}
            placement.check_weights(node.address, description, self._model, up)
            known = self._descriptions | {node.address: description}
            if len(known) == len(self.nodes):
                owners = placement.place(self._model, [known[n.address] for n in self.nodes])
                self._shares = {
                    layer: [(self.nodes[i], owner == i) for i in sorted(set(owner.tolist()))]
                    for layer, owner in owners.items()
                }
            self._descriptions = known
            node.connect(description)
        log.info("connected to the expert node %r at %s", description.name, node.address)

    def _watch(self, node: Node) -> None:
        try:
            while True:
                while not node.problem:
                    node.check(_CHECK_INTERVAL_S)
                if self._closed.is_set():
                    return
                log.warning("the expert node at %s %s", node.address, node.problem)
                self._report_health()
                self._rejoin(node)
                self._report_health()
        except ValueError:  # grpcio's word for a closed channel
            if not self._closed.is_set():
                raise

    def _rejoin(self, node: Node) -> None:
        while node.problem and not self._closed.wait(_CHECK_INTERVAL_S):
            try:
                self._join(node)
            except Unavailable:
                node.problem = "is down"
            except MoesplitError as error:
                if node.problem != (problem := f"is refused: {error}"):
                    log.warning("%s", error)
                node.problem = problem

    def _report_health(self) -> None:
        with self._lock:
            self._on_health(not any(node.problem for node in self.nodes))
