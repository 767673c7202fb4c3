"""Turns the time that nodes take for their work into weights."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_FIRST_WINDOW_NS = 10**9  # of computing, on the busiest node
_LONGEST_WINDOW_NS = 512 * 10**9
_LEAST_SHARE = 0.02  # of the window, for a node to be judged
_LEAST_GAIN = 1.1
_WIDEST_RATIO = 16  # so that the slowest still gets work to be measured by


@dataclass(frozen=True, slots=True)
class Reading:
    """A node's weight, and its counters."""

    weight: float
    cost: int
    compute_ns: int


class Speeds(Generic[Key]):
    """Experts move only if that would have been a tenth faster in two windows running.

    Each move doubles the window, so nodes whose speeds swing end up judged by their averages.
    """

    def __init__(self) -> None:
        self._window_ns = _FIRST_WINDOW_NS
        self._start: Mapping[Key, Reading] = {}
        self._overloaded: set[Key] = set()  # in the last window

    def restart(self) -> None:
        """What has been counted so far says nothing of their speeds."""
        self._start = {}
        self._overloaded = set()

    def observe(self, readings: Mapping[Key, Reading]) -> dict[Key, float]:
        """New weights, if any are due. Their sum stays as it was."""
        start = self._start
        if readings.keys() != start.keys() or any(
            readings[node].weight != start[node].weight for node in start
        ):
            self._start = readings
            self._overloaded = set()
            return {}
        spent_ns = {node: readings[node].compute_ns - start[node].compute_ns for node in start}
        if max(spent_ns.values(), default=0) < self._window_ns:
            return {}
        self._start = readings
        speeds = {
            node: (readings[node].cost - start[node].cost) / ns
            for node, ns in spent_ns.items()
            if ns >= _LEAST_SHARE * self._window_ns
        }
        least = max(speeds.values()) / _WIDEST_RATIO
        speeds = {node: max(speed, least) for node, speed in speeds.items()}
        scale = sum(readings[node].weight for node in speeds) / sum(speeds.values())
        weights = {node: float(f"{speed * scale:.3g}") for node, speed in speeds.items()}

        overloads = {node: readings[node].weight / weight for node, weight in weights.items()}
        overloaded = {node for node, ratio in overloads.items() if ratio >= _LEAST_GAIN}
        if overloaded.isdisjoint(self._overloaded):
            self._overloaded = overloaded
            return {}
        self._overloaded = set()
        self._window_ns = min(2 * self._window_ns, _LONGEST_WINDOW_NS)
        return weights
