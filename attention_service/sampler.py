"""Picks the next token from one row of logits."""

import math
import random
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moesplit.arrays import Floats
from moesplit.errors import InvalidRequest, MoesplitError

_GREEDY_BELOW = 1e-20  # dividing by a smaller temperature would overflow
_DRAW_BLOCK = 512


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InvalidRequest(f"temperature must be 0 or more, not {self.temperature:g}")
        for name, value in (("top_p", self.top_p), ("min_p", self.min_p)):
            if not 0 <= value <= 1:
                raise InvalidRequest(f"{name} must be from 0 to 1, not {value:g}")


class Sampler:
    """Draws once for each token from a generator of its own, so other requests cannot affect it."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = random.Random(sampling.seed)

    def sample(self, logits: Floats) -> int:
        sampling = self._sampling
        best = int(logits.argmax())  # finds a NaN, if there is one
        top = logits[best]
        if not math.isfinite(top):
            raise MoesplitError("the model's output is not a number; its file may be damaged")
        if sampling.temperature < _GREEDY_BELOW:
            return best

        ids = None
        if 0 < sampling.top_k < len(logits):
            ids = _likeliest(logits, sampling.top_k)
            logits = logits[ids]
        weights = logits - top
        weights *= 1 / sampling.temperature
        np.exp(weights, out=weights)  # the likeliest weighs 1
        if sampling.top_p < 1 or sampling.min_p > 0:
            kept = _truncate(weights, sampling.top_p, sampling.min_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        index = _draw(weights, self._random.random())
        return index if ids is None else int(ids[index])


def _likeliest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the largest values, largest first, and the lowest first among equals."""
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def _truncate(weights: Floats, top_p: float, min_p: float) -> NDArray[np.intp]:
    if top_p == 1:
        return np.flatnonzero(weights >= min_p)
    total = float(weights.sum())
    # Weights below this cannot add up to the share that top-p drops, so they need no sorting.
    floor = min(1.0, (1 - top_p) * total / len(weights))
    candidates = np.flatnonzero(weights >= max(floor, min_p))
    candidates = candidates[np.argsort(-weights[candidates], kind="stable")]
    running = np.cumsum(weights[candidates], dtype=np.float64)
    return candidates[: np.searchsorted(running, top_p * total) + 1]


def _draw(weights: Floats, uniform: float) -> int:
    """Picks a block and then a token in it, because a running sum of a whole vocabulary is slow."""
    totals = np.add.reduceat(weights, np.arange(0, len(weights), _DRAW_BLOCK))
    block, uniform = _locate(totals, uniform)
    first = block * _DRAW_BLOCK
    return first + _locate(weights[first : first + _DRAW_BLOCK], uniform)[0]


def _locate(weights: Floats, fraction: float) -> tuple[int, float]:
    """The entry at this fraction of the total weight, and how far into that entry it lies."""
    running = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 1e-12) * running[-1]
    index = int(running.searchsorted(target, side="right"))
    before = running[index - 1] if index else 0.0
    return index, float((target - before) / weights[index])


def logprobs(logits: Floats, chosen: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The chosen token's logprob, and the ids and logprobs of the `count` likeliest."""
    top = logits.max()
    log_total = float(top) + math.log(np.exp(logits - top).sum())
    ids = _likeliest(logits, min(count, len(logits))).tolist() if count else []
    return float(logits[chosen]) - log_total, [(i, float(logits[i]) - log_total) for i in ids]
