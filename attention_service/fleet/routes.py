"""Where each expert's work can go at one moment. A Routes is replaced, never changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attention_service.fleet.link import Link
from moesplit import _kernels
from moesplit.errors import Unavailable
from moesplit.wire.expert_sets import ExpertSet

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


def _choices(targets: Sequence[Target], row: int) -> list[list[int]]:
    """For each of a layer's experts, the targets that may compute it."""
    scores = np.array([target.scores[row] for target in targets])
    assigned = np.array([target.assigned[row] for target in targets])
    claims = np.where(scores > -np.inf, [_claims(target, row) for target in targets], _NONE)
    best = claims == claims.min(axis=0)
    best &= assigned | ~(best & assigned).any(axis=0)  # the others are about to evict it
    first = np.where(best, scores, -np.inf).argmax(axis=0)
    # Work that is read from disk stays with one node, whose page cache then has it.
    best &= (claims <= _WARM_BUT_LEAVING) | (np.arange(len(targets))[:, None] == first)
    return [np.flatnonzero(column).tolist() for column in best.T]


def _claims(target: Target, row: int) -> NDArray[np.int_]:
    if not target.warmed:
        return np.full(target.resident.shape[1], _LAST_RESORT)
    if target.leaving:
        return np.where(target.resident[row], _WARM_BUT_LEAVING, _LAST_RESORT)
    return np.where(target.resident[row], _WARM, _COLD)


class Routes(_kernels.Routes):
    def __init__(
        self,
        layers: Sequence[int],
        problem: str | None,
        targets: Sequence[Target] = (),
        strips: Sequence[Link] = (),
        lacks_block: bool = False,
    ) -> None:
        """`problem` says why some expert has no node. `strips` is for a split by width."""
        super().__init__(problem, strips)
        self.lacks_block = lacks_block or bool(problem)  # the last layer, which only drafts need
        self._layers = layers
        self._targets = targets

    def make_table(self, layer: int) -> _kernels.Table:
        """Native code asks once for each layer, when it first gets there."""
        if self.lacks_block and layer == self._layers[-1]:
            raise Unavailable("no expert node has the prediction block")
        links = [target.link for target in self._targets]
        weights = [target.weight for target in self._targets]
        return _kernels.Table(links, weights, _choices(self._targets, self._layers.index(layer)))
