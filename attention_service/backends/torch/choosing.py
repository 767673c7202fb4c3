"""The indexers' scores and choices, in plain torch."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.step import StepTensors
from attention_service.ops import Grouping

# Of a few tokens at a time, [choosers of those, candidates]. What one cannot choose has -inf.
Scores: TypeAlias = Iterator[Tensor]


def _candidates(positions: Tensor, grouping: Grouping) -> Tensor:
    return (positions[:, None] + int(not grouping.keeps_own)) // grouping.size


def weighted_scores(step: StepTensors, q: Tensor, weights: Tensor | None, cache: Slots) -> Scores:
    heads = q.unflatten(1, (-1, cache.size))
    for places, slots, parts in step.sequences(cache):
        [keys] = cache.read(slots)
        for rows in parts:
            products = (heads[rows] @ keys.T).relu()
            scores = products.sum(1) if weights is None else (weights[rows, None] @ products)[:, 0]
            is_beyond = places >= _candidates(step.positions[rows], Grouping(cache.ratio))
            yield scores.nan_to_num().masked_fill(is_beyond, -torch.inf)


def block_scores(step: StepTensors, q: Tensor, cache: Slots, block: int) -> Scores:
    heads = q.unflatten(1, (-1, cache.size))
    for places, slots, parts in step.sequences(cache):
        [keys] = cache.read(slots)
        for rows in parts:
            products = functional.pad(heads[rows] @ keys.T, (0, -len(places) % block))
            scores = products.unflatten(2, (-1, block)).amax(3).nan_to_num()
            candidates = _candidates(step.positions[rows], Grouping(block, keeps_own=True))
            is_beyond = places[: scores.shape[2]] >= candidates
            yield scores.masked_fill(is_beyond[:, None], -torch.inf).flatten(0, 1)


def best_of(parts: Iterable[Tensor], top_k: int) -> Tensor:
    """They ascend, and the filler is 0."""
    chosen = []
    for scores in parts:
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
        best = best.masked_fill(scores.gather(1, best) == -torch.inf, 0).int()
        chosen.append(functional.pad(best, (0, top_k - best.shape[1])))
    return torch.cat(chosen)


def left_out(chosen: Tensor, places: Tensor, positions: Tensor, grouping: Grouping) -> Tensor:
    """[tokens, choosers, places]. Filler comes only where every candidate is chosen anyway."""
    ids = torch.unflatten(chosen, 1, (grouping.choosers, -1)).long()
    groups = places // grouping.size
    is_left = ids.new_ones(*ids.shape[:2], len(places), dtype=torch.bool).scatter(2, ids, False)
    return is_left[:, :, groups] & (groups < _candidates(positions, grouping))[:, None]
