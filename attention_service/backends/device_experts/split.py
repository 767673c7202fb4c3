"""Divides a prompt's experts between the device and the nodes, by rates measured while serving."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What reading an expert's weights costs, in tokens. A product's work is in bytes times tokens.
_NODE_READ_TOKENS, _DEVICE_READ_TOKENS = 6, 16
# With fewer, a node only waits for the memory that a copy would have to read too.
_LEAST_TOKENS = 8
_KEPT = 0.8  # of earlier measurements, at each new one


class Source(IntEnum):
    PINNED = 0  # a local node's memory, which the device reads by itself
    SHARED = 1  # the same, through a buffer
    FILE = 2
    NONE = 3


@dataclass(slots=True)
class Rate:
    """Work in a second. It starts as a guess, which the first measurement replaces."""

    guess: float
    work: float = 0.0
    seconds: float = 0.0

    def observe(self, work: float, seconds: float) -> None:
        if work > 0 and seconds > 0:
            self.work = _KEPT * self.work + work
            self.seconds = _KEPT * self.seconds + seconds

    @property
    def value(self) -> float:
        return self.work / self.seconds if self.seconds else self.guess


def node_work(tokens: NDArray[np.int64], expert_bytes: int) -> NDArray[np.float64]:
    return np.where(tokens > 0, tokens + _NODE_READ_TOKENS, 0.0) * expert_bytes


def device_work(tokens: NDArray[np.int64], expert_bytes: int) -> NDArray[np.float64]:
    return np.where(tokens > 0, tokens + _DEVICE_READ_TOKENS, 0.0) * expert_bytes


@dataclass(frozen=True, slots=True)
class Demand:
    """One layer's, in one step. The arrays have an entry for each expert."""

    tokens: NDArray[np.int64]
    top_k: int
    on_device: NDArray[np.bool_]  # cached, or on its way already
    sources: NDArray[np.int64]
    expert_bytes: int


def _running(start: float, steps: NDArray[Any]) -> NDArray[np.float64]:
    """The total before the first step, and after each."""
    return np.cumsum(np.concatenate([[start], steps]))


class Split:
    def __init__(self, always: bool) -> None:
        """`always` streams every expert that it can."""
        self._always = always
        self.copies = {
            Source.PINNED: Rate(12e9),
            Source.SHARED: Rate(6e9),
            Source.FILE: Rate(2e9),
        }
        self.device = Rate(5e12)
        self.nodes = Rate(3e11)
        self.wire = Rate(2e5)  # tokens, to the nodes and back

    def choose(
        self, demand: Demand, backlog_s: float = 0.0, probes: bool = False
    ) -> NDArray[np.intp]:
        """The experts to copy, so that copies, products and nodes are all done soonest.

        Earlier copies still need `backlog_s`. `probes` leaves each side some work, without which a
        rate that was once bad would stay so.
        """
        tokens = demand.tokens
        can_copy = ~demand.on_device & (demand.sources != Source.NONE)
        candidates = np.flatnonzero(can_copy & (tokens > 0))
        if self._always or not len(candidates):
            return candidates
        rates = np.array([rate.value for rate in self.copies.values()])
        copy_s = demand.expert_bytes / rates[demand.sources[candidates]]
        is_busy = tokens[candidates] >= _LEAST_TOKENS
        order = np.lexsort([copy_s / node_work(tokens[candidates], 1), ~is_busy])
        candidates = candidates[order]

        seconds = np.maximum(_running(backlog_s, copy_s[order]), self._work_s(demand, candidates))
        count = int(seconds[: is_busy.sum() + 1].argmin())
        if probes:
            count = max(1, min(count, len(candidates) - 1))
        return candidates[:count]

    def _work_s(self, demand: Demand, candidates: NDArray[np.intp]) -> NDArray[np.float64]:
        """Of the device or the nodes, whichever is slower, by the number of candidates taken."""
        tokens = demand.tokens
        on_device = demand.on_device
        device_s = device_work(tokens, demand.expert_bytes) / self.device.value
        node_s = node_work(tokens, demand.expert_bytes) / self.nodes.value
        # A token is sent if any of its choices is left.
        left = _running(tokens[~on_device].sum(), -tokens[candidates]) / tokens.sum()
        sent = tokens.sum() / demand.top_k * (1 - (1 - left) ** demand.top_k)
        seconds: NDArray[np.float64] = np.maximum(
            _running(device_s[on_device].sum(), device_s[candidates]),
            _running(node_s[~on_device].sum(), -node_s[candidates]) + sent / self.wire.value,
        )
        return seconds
