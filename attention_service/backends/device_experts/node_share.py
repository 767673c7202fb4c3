"""The nodes' share of a streamed layer. Only its tokens cross the wire, and then PCIe."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from attention_service.backends.base import Exchanger, Nodes, Pending
from attention_service.backends.device_experts.split import Split
from attention_service.backends.device_experts.streams import Transfers
from attention_service.backends.torch.experts import NodeSums
from moesplit.arrays import Floats, Ints
from moesplit.config.groups import MAX_STEP_TOKENS


@dataclass(frozen=True, slots=True)
class Sent:
    """Dropping it gives up the answer."""

    pending: Pending
    tokens: NDArray[np.intp]
    work: float
    sending_s: float
    computed_before_ns: int


class NodeShare:
    def __init__(self, nodes: Nodes, split: Split, transfers: Transfers) -> None:
        self._nodes = nodes
        self._split = split
        self._exchanger: Exchanger | None = None
        self._hidden: Floats = np.empty((0, 0), np.float32)  # kept, since fresh pages are slow
        self._rows = transfers.new_pinned(4 * MAX_STEP_TOKENS).view(torch.int32)

    def start_step(self, exchanger: Exchanger) -> None:
        self._exchanger = exchanger

    def send(
        self, layer: int, hidden: Floats, ids: Ints, weights: Floats, work: float
    ) -> Sent | None:
        """A negative id is a choice that the device computes. None if all are."""
        assert self._exchanger
        started_at = time.monotonic()
        tokens = np.flatnonzero((ids >= 0).any(axis=1))
        if not len(tokens):
            return None
        if len(self._hidden) < len(hidden):
            self._hidden = np.empty_like(hidden)
        # Without a mode, numpy would gather into a temporary first.
        gathered = hidden.take(tokens, axis=0, out=self._hidden[: len(tokens)], mode="clip")
        before_ns, _ = self._nodes.spent_ns()
        pending = self._exchanger.send(layer, gathered, ids[tokens], weights[tokens])
        return Sent(pending, tokens, work, time.monotonic() - started_at, before_ns)

    def receive(self, sent: Sent, sums: Floats) -> NodeSums:
        """`sums` is pinned, and has a row for each of the layer's tokens."""
        started_at = time.monotonic()
        sent.pending.receive(sums[: len(sent.tokens)])
        blocked_s = sent.sending_s + time.monotonic() - started_at
        computed_s = (self._nodes.spent_ns()[0] - sent.computed_before_ns) / 1e9
        self._split.nodes.observe(sent.work, computed_s)
        self._split.wire.observe(len(sent.tokens), max(blocked_s - computed_s, sent.sending_s))

        rows = self._rows[: len(sums)]
        rows.numpy()[:] = -1
        rows.numpy()[sent.tokens] = np.arange(len(sent.tokens))
        return NodeSums(torch.from_numpy(sums), rows)
