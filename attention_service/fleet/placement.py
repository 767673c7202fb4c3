"""Which node keeps which expert: a pure function of the model and the nodes.

Attention services that see the same nodes agree without talking, whatever their release. So any
change here is a change of protocol, and tests pin the results.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    memory_bytes: int
    weight: float
    layers: frozenset[int]


@dataclass(frozen=True, slots=True)
class Placement:
    """Arrays are [members, layers, experts], with members and layers in the order given."""

    ranks: NDArray[np.int8]  # which copy of an expert a member keeps, from 0; -1 for none
    scores: NDArray[np.float64]  # the highest is next in line; -inf where a member lacks the layer
    missing_bytes: int  # for the experts that no member keeps


def _scores(member: Member, layers: Sequence[int], experts: int) -> NDArray[np.float64]:
    """Weighted rendezvous hashing."""
    scores = np.full((len(layers), experts), -np.inf)
    for row, layer in enumerate(layers):
        if layer in member.layers:
            digest = hashlib.shake_128(f"{layer}/{member.name}".encode()).digest(4 * experts)
            scores[row] = member.weight / -np.log((np.frombuffer(digest, "<u4") + 0.5) / 2**32)
    return scores


def _shares(total: float, weights: list[float], limits: list[float]) -> list[float]:
    """Divides by weight, and passes on to the others what is beyond someone's limit."""
    shares = [0.0] * len(weights)
    weight_left = sum(weights)
    for index in sorted(range(len(weights)), key=lambda i: limits[i] / weights[i]):
        shares[index] = min(
            limits[index], total * weights[index] / max(weight_left, weights[index])
        )
        total = total - shares[index]
        weight_left = weight_left - weights[index]
    return shares


class _Assigner:
    """Assigns one copy of the experts of some layers that the same members have."""

    def __init__(
        self, weights: list[float], free: list[int], limits: list[float], total: int
    ) -> None:
        self._free = free
        self._parts = [share / total for share in _shares(total, weights, limits)]
        self._owed = [0.0] * len(free)  # in bytes; rounding in one layer is made up in the next

    def assign(
        self, scores: NDArray[np.float64], ranks: NDArray[np.int8], size: int, rank: int
    ) -> None:
        """The best pairs of a member and an expert go first, until a member has its quota."""
        experts = scores.shape[1]
        free = self._free
        taken = (ranks >= 0).tolist()
        # A later copy needs the one before it.
        open_ = ((ranks >= 0).sum(axis=0) == rank).tolist()
        quotas = self._quotas(size, experts, sum(open_))
        pairs = [divmod(pair, experts) for pair in np.argsort(-scores, None, "stable").tolist()]
        left = sum(quotas)
        for strict in (True, False):  # the last places may be with members that have the expert
            for member, expert in pairs:
                if not left:
                    return
                has_room = quotas[member] > 0 if strict else free[member] >= size
                if open_[expert] and has_room and not taken[member][expert]:
                    ranks[member, expert] = rank
                    open_[expert] = False
                    quotas[member] -= 1
                    free[member] -= size
                    self._owed[member] -= size
                    left -= 1

    def _quotas(self, size: int, experts: int, most: int) -> list[int]:
        self._owed = [
            o + part * experts * size for o, part in zip(self._owed, self._parts, strict=True)
        ]
        owed = list(self._owed)
        quotas = [0] * len(self._owed)
        everything = sum(self._parts) > 1 - 1e-9
        for _ in range(most if everything else min(most, round(sum(owed) / size))):
            able = [m for m, free in enumerate(self._free) if free >= (quotas[m] + 1) * size]
            if not able:
                break
            member = max(able, key=owed.__getitem__)
            quotas[member] += 1
            owed[member] -= size
        return quotas


def place(
    expert_bytes: Mapping[int, int], experts: int, members: Sequence[Member], replicas: int
) -> Placement:
    """`expert_bytes` is one expert's memory, by layer. Names must differ.

    Every layer is divided by the members' weights, as far as their memory goes. First copies of all
    experts come before any second.
    """
    layers = list(expert_bytes)
    sizes = list(expert_bytes.values())
    shape = len(members), len(layers), experts
    scores = np.array([_scores(member, layers, experts) for member in members]).reshape(shape)
    ranks = np.full(shape, -1, np.int8)
    free = [member.memory_bytes for member in members]
    by_name = sorted(range(len(members)), key=lambda index: members[index].name)
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, layer in enumerate(layers):
        groups[tuple(index for index in by_name if layer in members[index].layers)].append(row)

    for rank in range(replicas):
        for holders, rows in sorted(groups.items(), key=lambda group: len(group[0])):
            if len(holders) <= rank:
                continue
            total = sum(sizes[row] for row in rows) * experts
            own_free = [free[m] for m in holders]
            held = [
                sum(int((ranks[m, row] >= 0).sum()) * sizes[row] for row in rows) for m in holders
            ]
            limits = [
                float(min(room, total - own)) for room, own in zip(own_free, held, strict=True)
            ]
            assigner = _Assigner([members[m].weight for m in holders], own_free, limits, total)
            for row in rows:
                own_ranks = ranks[holders, row]
                assigner.assign(scores[holders, row], own_ranks, sizes[row], rank)
                ranks[holders, row] = own_ranks
            for member, room in zip(holders, own_free, strict=True):
                free[member] = room
    return Placement(ranks, scores, int((~(ranks == 0).any(axis=0)).sum(axis=1) @ np.array(sizes)))
