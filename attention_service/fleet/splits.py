"""The two ways to divide experts among nodes. Each says what they keep, and gives routes."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from attention_service.fleet.node import Node
from attention_service.fleet.placement import Member, Placement, place
from attention_service.fleet.routes import Routes, Target
from moesplit.errors import MoesplitError
from moesplit.v1 import experts_pb2 as pb

log = logging.getLogger(__name__)

_UNLIMITED = 1 << 62


class Split(Protocol):
    @property
    def missing_bytes(self) -> int: ...

    def check(self, node: Node, description: pb.DescribeResponse) -> None:
        """Raises MoesplitError for a node that cannot take part."""

    def arrange(self, nodes: Sequence[Node]) -> None:
        """Sets each node's wish. For the fleet's thread."""

    def routes(self, nodes: Sequence[Node]) -> Routes:
        """Quick, and for any thread."""

    def is_spare(self, node: Node) -> bool: ...


def members_of(
    descriptions: Sequence[pb.DescribeResponse], addresses: Sequence[object]
) -> list[Member]:
    """Nodes that share a name are told apart by their addresses."""
    names = Counter(description.name for description in descriptions)
    return [
        Member(
            each.name if names[each.name] == 1 else f"{each.name}@{address}",
            each.capacity.memory_bytes if each.HasField("capacity") else _UNLIMITED,
            each.capacity.weight or 1.0,
            frozenset(layer.layer for layer in each.layers),
        )
        for each, address in zip(descriptions, addresses, strict=True)
    ]


def expert_bytes_of(descriptions: Sequence[pb.DescribeResponse], layers: range) -> dict[int, int]:
    sizes = dict.fromkeys(layers, 1)  # where no node says, there is no memory to count
    for each in descriptions:
        sizes |= zip(
            (layer.layer for layer in each.layers), each.capacity.expert_bytes, strict=False
        )
    return sizes


def _in_touch(nodes: Sequence[Node]) -> dict[Node, pb.DescribeResponse]:
    return {node: description for node in nodes if (description := node.description)}


def _troubles(nodes: Sequence[Node], otherwise: str) -> str:
    listed = [node for node in nodes if node.listed]
    troubles = [
        f"the expert node at {node.address} {problem}"
        for node in listed
        if (problem := "has drained" if node.released else node.problem)
    ]
    more = [f"and {len(troubles) - 3} more"] * (len(troubles) > 3)
    return "; ".join(troubles[:3] + more) or (otherwise if listed else "--experts names none")


class SplitByExperts:
    """Each node keeps some whole experts, and any node of a layer can stand in for another."""

    def __init__(self, layers: range, experts: int, replicas: int) -> None:
        self.missing_bytes = 0
        self._layers, self._experts, self._replicas = layers, experts, replicas
        self._last: tuple[object, Placement] | None = None
        self._scores: dict[Node, NDArray[np.float64]] = {}

    def check(self, node: Node, description: pb.DescribeResponse) -> None:
        """Any node of the model will do."""

    def is_spare(self, node: Node) -> bool:
        return False

    def arrange(self, nodes: Sequence[Node]) -> None:
        in_touch = _in_touch(nodes)
        descriptions = list(in_touch.values())
        # A leaver's name is free for its successor.
        stayers = {node: each for node, each in in_touch.items() if not node.leaving}
        members = members_of(list(stayers.values()), [node.address for node in stayers])
        staying = dict(zip(stayers, members, strict=True))
        inputs = (
            expert_bytes_of(descriptions, self._layers),
            self._experts,
            list(staying.values()),
            self._replicas,
        )
        if not self._last or self._last[0] != inputs:
            self._last = inputs, place(*inputs)
        placement = self._last[1]
        for node, ranks in zip(staying, placement.ranks, strict=True):
            node.assigned = ranks >= 0
        for node in set(nodes) - set(staying):
            node.assigned = np.zeros_like(node.assigned)

        # Other clients can take the memory that the placement counts on.
        lacking = np.isfinite(placement.scores).any(axis=0)
        for node in staying:
            lacking &= ~(node.assigned & (not node.is_at_rest or node.resident))
        self.missing_bytes = int(lacking.sum(axis=1) @ np.array(list(inputs[0].values())))

        # A node also keeps what it has until those that take it over are warm.
        unsettled = ~(placement.ranks == 0).any(axis=0)
        for node in staying:
            unsettled |= node.assigned & ~(node.resident & node.warmed)
        for node, ranks in zip(staying, placement.ranks, strict=True):
            tiers = [ranks == rank for rank in range(self._replicas)]
            # `resident` lags the wish: alone, it would bring back what is being evicted.
            node.wish_for([*tiers, node.resident & node.wished & ~node.assigned & unsettled])
        leavers = {
            node: self._scores[node] for node in in_touch if node.leaving and node in self._scores
        }
        self._scores = dict(zip(staying, placement.scores, strict=True)) | leavers

    def routes(self, nodes: Sequence[Node]) -> Routes:
        targets, covered = [], np.zeros(len(self._layers), np.bool_)
        for node, description in _in_touch(nodes).items():
            link, scores = node.link, self._scores.get(node)
            if link and not link.problem and not node.released and scores is not None:
                # The scores may still be those of a node that was here before, with other layers.
                held = np.isin(self._layers, [layer.layer for layer in description.layers])
                scores = np.where(held[:, None], scores, -np.inf)
                weight = description.capacity.weight or 1.0
                targets.append(
                    Target(
                        link,
                        weight,
                        node.resident,
                        node.assigned,
                        scores,
                        node.warmed,
                        node.leaving,
                    )
                )
                covered |= scores[:, 0] > -np.inf
        if covered.all():
            return Routes(self._layers, None, targets)
        layer = self._layers[int(covered.argmin())]
        cause = _troubles(nodes, "check their --layers")
        return Routes(self._layers, f"no expert node has layer {layer}: {cause}")


class SplitByWidth:
    """Each node keeps a strip of every expert. The first exchange fixes the set of names."""

    def __init__(self, layers: range, experts: int) -> None:
        self.missing_bytes = 0
        self._layers, self._experts = layers, experts
        self._names: list[str] = []  # replaced, never changed
        self._is_fixed = False
        self._spares: set[Node] = set()

    def check(self, node: Node, description: pb.DescribeResponse) -> None:
        if not description.HasField("capacity") or len(description.layers) != len(self._layers):
            raise MoesplitError(
                f"the expert node at {node.address} cannot take a strip; for --split width, "
                "start it from this release and without --layers"
            )

    def is_spare(self, node: Node) -> bool:
        return bool(self._names and node.description) and not node.assigned.any()

    def _named(self, nodes: Sequence[Node]) -> dict[str, Node]:
        """Of two with one name, the one that stays is the other's successor, once it is warm."""
        by_merit = sorted(_in_touch(nodes), key=lambda n: (not n.problem, n.warmed, not n.leaving))
        return {node.name: node for node in by_merit}

    def _choose_names(self, nodes: Sequence[Node]) -> None:
        """A file or a name may give its nodes one by one, so until then the set follows it."""
        self._is_fixed |= any(node.timings.exchanges for node in nodes)
        listed = [node for node in nodes if node.listed]
        names = sorted(self._named(listed))
        if not self._is_fixed and names and len(names) == len(listed) and names != self._names:
            self._names = names
            log.info("splitting every expert by width among %s", ", ".join(map(repr, names)))
        spares = {n for n in _in_touch(listed) if self._is_fixed and n.name not in self._names}
        for node in spares - self._spares:
            log.warning(
                "the expert node %r is spare, as the split by width is fixed; "
                "restart this service to take it in",
                node.name,
            )
        self._spares = spares

    def arrange(self, nodes: Sequence[Node]) -> None:
        self._choose_names(nodes)
        missing = {}
        for node in nodes:
            description = node.description
            takes_part = description is not None and node.name in self._names
            node.assigned = np.full_like(node.assigned, takes_part)
            if description and takes_part:
                node.wish_for([node.assigned], (self._names.index(node.name), len(self._names)))
                strip_bytes = (
                    sum(description.capacity.expert_bytes) * self._experts // len(self._names)
                )
                room = 0 if node.has_other_split else description.capacity.memory_bytes
                missing[node.name] = max(0, strip_bytes - room)
        self.missing_bytes = sum(missing.values())

    def routes(self, nodes: Sequence[Node]) -> Routes:
        named = self._named([node for node in nodes if not node.released])
        links = {
            name: link for name, node in named.items() if (link := node.link) and not link.problem
        }
        names = self._names
        if not (absent := [name for name in names if name not in links]) and names:
            return Routes(self._layers, None, strips=[links[name] for name in names])
        lack = f"needs the node {absent[0]!r}" if absent else "waits for all its nodes"
        cause = _troubles(
            nodes,
            "list a node with that --name, or restart this service to split anew"
            if absent
            else "each needs its own --name",
        )
        return Routes(self._layers, f"the split by width {lack}: {cause}")
