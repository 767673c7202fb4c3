"""Where each expert's work can go at one moment. A Routes is replaced, never changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attention_service.fleet.link import Link
from moesplit.arrays import Ints
from moesplit.expert_sets import ExpertSet

# What reading an expert's weights costs, in tokens: below that a node waits for its memory.
_WEIGHTS_IN_TOKENS = 6
# From the best claim to an expert's work to the worst.
_WARM, _WARM_BUT_LEAVING, _COLD, _LAST_RESORT, _NONE = range(5)


@dataclass(frozen=True, slots=True)
class Target:
    """A node that can take work. Arrays are [layers, experts]."""

    link: Link
    weight: float
    resident: ExpertSet
    assigned: ExpertSet
    scores: NDArray[np.float64]  # -inf where it lacks the layer
    warmed: bool
    leaving: bool


class Table:
    """One layer's routes."""

    def __init__(self, targets: Sequence[Target], row: int) -> None:
        self.links = [target.link for target in targets]
        self.weights = [target.weight for target in targets]
        scores = np.array([target.scores[row] for target in targets])
        assigned = np.array([target.assigned[row] for target in targets])
        claims = np.where(scores > -np.inf, [_claims(target, row) for target in targets], _NONE)
        best = claims == claims.min(axis=0)
        best &= assigned | ~(best & assigned).any(axis=0)  # the others are about to evict it
        self.first: Ints = np.where(best, scores, -np.inf).argmax(axis=0).astype(np.int32)
        # Work that is read from disk stays with one node, whose page cache then has it.
        best &= (claims <= _WARM_BUT_LEAVING) | (np.arange(len(targets))[:, None] == self.first)
        self._choices = (
            [np.flatnonzero(column).tolist() for column in best.T]
            if best.sum() > len(self.first)
            else None
        )
        # Those that can do the whole layer, if the others can do none of it.
        wholes = np.flatnonzero(best.all(axis=1))
        self.whole: list[int] = (
            wholes.tolist() if best.sum() == len(wholes) * len(self.first) else []
        )
        self.sole = self.links[self.whole[0]] if len(self.whole) == 1 else None

    def owners(self, ids: Ints) -> Ints:
        """For each expert, the index of its node in this step. Replicas get even work."""
        if (choices := self._choices) is None:
            return self.first
        counts = np.bincount(ids.ravel() + 1)[1:].tolist()  # an id of -1 is an empty slot
        owners, loads, weights = self.first.copy(), [0.0] * len(self.links), self.weights
        # Experts without a choice go first, and then the busiest.
        for _, less, expert in sorted((len(choices[e]), -n, e) for e, n in enumerate(counts) if n):
            cost = _WEIGHTS_IN_TOKENS - less
            _, node = min(
                [((loads[node] + cost) / weights[node], node) for node in choices[expert]]
            )
            owners[expert] = node
            loads[node] += cost
        return owners


def _claims(target: Target, row: int) -> NDArray[np.int_]:
    if not target.warmed:
        return np.full(target.resident.shape[1], _LAST_RESORT)
    if target.leaving:
        return np.where(target.resident[row], _WARM_BUT_LEAVING, _LAST_RESORT)
    return np.where(target.resident[row], _WARM, _COLD)


class Routes:
    def __init__(
        self,
        layers: range,
        problem: str | None,
        targets: Sequence[Target] = (),
        strips: Sequence[Link] = (),
    ) -> None:
        self.problem = problem  # why some expert has no node
        self.strips = strips  # with a split by width, the link for each strip
        self._layers, self._targets = layers, targets
        self._tables: dict[int, Table] = {}

    def table(self, layer: int) -> Table:
        """Made on first use, so that a failover waits only for the layer that it is in."""
        if (table := self._tables.get(layer)) is None:
            table = self._tables[layer] = Table(self._targets, layer - self._layers.start)
        return table
