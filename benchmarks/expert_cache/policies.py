"""The caches that are compared. Each yields, for every token, its hits and the bytes it filled.

A trace is [tokens, layers, top_k], and hits have the shape of one token's choices.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from attention_service.backends.device_experts.policy import CachePolicy, Fill, fill_budget
from attention_service.memory.expert_memory import ExpertSizes
from moesplit.arrays import Ints

Replay: TypeAlias = Iterator[tuple[NDArray[np.bool_], int]]


def _flat(trace: Ints, sizes: ExpertSizes) -> Ints:
    """Numbers the experts of all layers in one row."""
    return trace + (np.arange(trace.shape[1], dtype=np.int32) * sizes.experts)[:, None]


def _best(ranks: NDArray[np.float64], sizes: ExpertSizes, cache_bytes: int) -> NDArray[np.bool_]:
    """Those of the lowest rank that fit."""
    order = np.argsort(ranks, kind="stable")
    held = np.zeros(len(ranks), np.bool_)
    held[order] = np.cumsum(np.repeat(sizes.by_layer, sizes.experts)[order]) <= cache_bytes
    return held


def ours(trace: Ints, sizes: ExpertSizes, cache_bytes: int) -> Replay:
    """As in the service, a fill is planned as a step starts, and serves from the next one."""
    policy = CachePolicy(sizes.by_layer, sizes.experts, sizes.slots(cache_bytes))
    budget = fill_budget(sizes.by_layer, trace.shape[2])
    fills: list[Fill] = policy.first_fills()
    for choices in trace:
        for fill in fills:
            policy.finish(fill)
        fills = policy.plan(budget)
        hits = np.take_along_axis(policy.table, choices, 1) >= 0
        uses = np.zeros_like(policy.table)
        np.put_along_axis(uses, choices, 1, 1)
        policy.observe(uses)
        yield hits, sum(sizes.by_layer[fill.row] for fill in fills)


def fixed_list(trace: Ints, sizes: ExpertSizes, cache_bytes: int, sample: Ints) -> Replay:
    """The experts that another text used most."""
    counts = np.bincount(_flat(sample, sizes).ravel(), minlength=trace.shape[1] * sizes.experts)
    held = _best(-counts.astype(np.float64), sizes, cache_bytes)
    for choices in _flat(trace, sizes):
        yield held[choices], 0


def least_recently_used(trace: Ints, sizes: ExpertSizes, cache_bytes: int) -> Replay:
    """Every miss is filled, at once."""
    held: OrderedDict[int, int] = OrderedDict()
    room = cache_bytes
    for choices in _flat(trace, sizes):
        hits = np.zeros(choices.shape, np.bool_)
        filled = 0
        for row, experts in enumerate(choices.tolist()):
            size = sizes.by_layer[row]
            hits[row] = [expert in held for expert in experts]
            for expert in sorted(experts, key=held.__contains__, reverse=True):
                if expert not in held:
                    held[expert] = size
                    room -= size
                    filled += size
                held.move_to_end(expert)
                while room < 0:
                    room += held.popitem(last=False)[1]
        yield hits, filled


def best_possible(trace: Ints, sizes: ExpertSizes, cache_bytes: int) -> Replay:
    """Belady's: knowing the future, it keeps those of its experts and misses that are due first."""
    turns = _flat(trace, sizes).reshape(-1, trace.shape[2])  # one for each token and layer
    due = np.full(trace.shape[1] * sizes.experts, np.inf)
    due_again = np.empty(turns.shape)
    for turn in reversed(range(len(turns))):
        due_again[turn] = due[turns[turn]]
        due[turns[turn]] = turn
    held = _best(due, sizes, cache_bytes)
    for first in range(0, len(turns), trace.shape[1]):
        hits = np.zeros(trace.shape[1:], np.bool_)
        filled = 0
        for row, size in enumerate(sizes.by_layer):
            experts = turns[first + row]
            hits[row] = held[experts]
            due[experts] = due_again[first + row]
            held[experts] = True
            held &= _best(np.where(held, due, np.inf), sizes, cache_bytes)
            filled += size * int((held[experts] & ~hits[row]).sum())
        yield hits, filled
