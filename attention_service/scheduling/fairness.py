"""Whose turn it is, when several parties want places. `shares` counts those that each has."""

from collections import Counter
from collections.abc import Hashable

from attention_service.scheduling.sequence import Sequence


def in_turns(waiting: list[Sequence], shares: Counter[Hashable]) -> list[Sequence]:
    """By how many of its party would run before each, and then by arrival."""
    ahead = shares.copy()
    turns = {}
    for sequence in waiting:
        turns[sequence] = ahead[sequence.party]
        ahead[sequence.party] += 1
    return sorted(waiting, key=turns.__getitem__)


def is_owed(sequence: Sequence, shares: Counter[Hashable]) -> bool:
    """Whether another party would still run as many, after giving it a place."""
    return max(shares.values(), default=0) >= shares[sequence.party] + 2
