"""Divides a prompt's experts between the device and the nodes, by rates measured while serving."""

from dataclasses import dataclass
from enum import IntEnum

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

    def choose(
        self,
        tokens: NDArray[np.int64],
        on_device: NDArray[np.bool_],
        sources: NDArray[np.int64],
        expert_bytes: int,
        backlog_s: float = 0.0,
        probes: bool = False,
    ) -> NDArray[np.intp]:
        """The experts to copy, so that copies, products and nodes are all done soonest.

        The arrays have an entry for each expert. Earlier copies still need `backlog_s`. `probes`
        leaves each side some work, without which a rate that was once bad would stay so.
        """
        least = 1 if self._always or probes else _LEAST_TOKENS
        candidates = np.flatnonzero(~on_device & (tokens >= least) & (sources != Source.NONE))
        if self._always or not len(candidates):
            return candidates
        rates = np.array([rate.value for rate in self.copies.values()])
        copy_s = expert_bytes / rates[sources[candidates]]
        node_s = node_work(tokens, expert_bytes) / self.nodes.value
        device_s = device_work(tokens, expert_bytes) / self.device.value
        order = np.argsort(copy_s / node_s[candidates], kind="stable")
        candidates = candidates[order]

        def running(start: float, steps: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.cumsum(np.concatenate([[start], steps]))

        # Each by the number of candidates taken.
        seconds = np.max(
            [
                running(backlog_s, copy_s[order]),
                running(device_s[on_device].sum(), device_s[candidates]),
                running(node_s[~on_device].sum(), -node_s[candidates]),
            ],
            axis=0,
        )
        count = int(seconds.argmin())
        if probes:
            count = min(
                count, len(candidates) - 1, int((tokens[candidates] >= _LEAST_TOKENS).sum())
            )
        return candidates[: max(count, probes)]
