"""The two ways to divide experts among nodes. Each says what they keep, and gives routes."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from attention_service.fleet.link import Link
from attention_service.fleet.node import Node
from attention_service.fleet.placement import Member, Placement, place
from attention_service.fleet.routes import Routes, Target
from moesplit.errors import MoesplitError
from moesplit.v1 import experts_pb2 as pb

log = logging.getLogger(__name__)

_CROWDED_S = 2.0  # by then, other clients have heard of the same change in the nodes


class Split(Protocol):
    @property
    def missing_bytes(self) -> int: ...

    def check(self, node: Node, description: pb.DescribeResponse) -> None:
        """Raises MoesplitError for a node that cannot take part."""

    def arrange(self, nodes: Sequence[Node]) -> None:
        """Tells each node what to keep. For the fleet's thread."""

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
            each.capacity.memory_bytes,
            each.capacity.weight or 1.0,
            frozenset(layer.layer for layer in each.layers),
        )
        for each, address in zip(descriptions, addresses, strict=True)
    ]


def expert_bytes_of(
    descriptions: Sequence[pb.DescribeResponse], layers: Sequence[int]
) -> dict[int, int]:
    sizes = dict.fromkeys(layers, 1)  # for layers that no node has
    for each in descriptions:
        sizes |= zip(
            (layer.layer for layer in each.layers), each.capacity.expert_bytes, strict=False
        )
    return sizes


def in_touch_with(nodes: Sequence[Node]) -> dict[Node, pb.DescribeResponse]:
    """Each description is read once, since the node's thread may clear it."""
    descriptions = {node: node.description for node in nodes}
    return {node: description for node, description in descriptions.items() if description}


def _working_link(node: Node) -> Link | None:
    link = node.link
    return link if link and not link.problem else None


def _problems(nodes: Sequence[Node], otherwise: str) -> str:
    listed = [node for node in nodes if node.listed]
    if not listed:
        return "--experts names none, and none has joined"
    problems = []
    for node in listed:
        problem = "has drained" if node.may_leave else node.problem
        if problem:
            problems.append(f"the expert node at {node.address} {problem}")
    if len(problems) > 3:
        problems[3:] = [f"and {len(problems) - 3} more"]
    return "; ".join(problems) or otherwise


class SplitByExperts:
    """Each node keeps some whole experts, and any node of a layer can stand in for another."""

    def __init__(
        self, layers: Sequence[int], experts: int, replicas: int, block: int | None = None
    ) -> None:
        """`block` is the layer that only drafts need."""
        self._is_optional = np.equal(layers, -1 if block is None else block)
        self._unplaced_bytes = 0
        self._unheld_bytes = 0  # also counts what other clients crowd out
        self._crowded_since = 0.0
        self._layers = layers
        self._experts = experts
        self._replicas = replicas
        self._placement: Placement | None = None
        self._placed_for: object = None  # the arguments that gave it
        self._scores: dict[Node, NDArray[np.float64]] = {}

    @property
    def missing_bytes(self) -> int:
        has_lasted = time.monotonic() >= self._crowded_since + _CROWDED_S
        return self._unheld_bytes if has_lasted else self._unplaced_bytes

    def check(self, node: Node, description: pb.DescribeResponse) -> None:
        """Any node of the model will do."""

    def is_spare(self, node: Node) -> bool:
        return False

    def arrange(self, nodes: Sequence[Node]) -> None:
        in_touch = in_touch_with(nodes)
        descriptions = list(in_touch.values())
        # A leaver's name is free for its successor.
        stayers = {node: each for node, each in in_touch.items() if not node.leaving}
        members = members_of(list(stayers.values()), [node.address for node in stayers])
        staying = dict(zip(stayers, members, strict=True))
        expert_bytes = expert_bytes_of(descriptions, self._layers)
        placement = self._place(expert_bytes, members)
        for node, ranks in zip(staying, placement.ranks, strict=True):
            node.assigned = ranks >= 0
        for node in set(nodes) - set(staying):
            node.assigned = np.zeros_like(node.assigned)

        # A node also keeps what it has until those that take it over are warm.
        unsettled = ~(placement.ranks == 0).any(axis=0)
        for node in staying:
            unsettled |= node.assigned & ~(node.resident & node.warmed)
        for node, ranks in zip(staying, placement.ranks, strict=True):
            tiers = [ranks == rank for rank in range(self._replicas)]
            # `resident` lags the request: alone, it would bring back what is being evicted.
            node.ask_to_keep([*tiers, node.resident & node.requested & ~node.assigned & unsettled])

        self._count_missing(list(staying), placement, np.array(list(expert_bytes.values())))
        leavers = {
            node: self._scores[node] for node in in_touch if node.leaving and node in self._scores
        }
        self._scores = dict(zip(staying, placement.scores, strict=True)) | leavers

    def _count_missing(
        self, nodes: Sequence[Node], placement: Placement, sizes: NDArray[np.int64]
    ) -> None:
        """Other clients can take the memory that the placement counts on.

        That shows only once a node has loaded what it can of its request.
        """
        unplaced = np.isfinite(placement.scores).any(axis=0)
        unheld = unplaced.copy()
        for node in nodes:
            unplaced &= ~node.assigned
            unheld &= ~(node.assigned & node.resident if node.is_settled else node.assigned)
        if self._unheld_bytes == self._unplaced_bytes:
            self._crowded_since = time.monotonic()
        self._unplaced_bytes = int(unplaced.sum(axis=1) @ sizes)
        self._unheld_bytes = int(unheld.sum(axis=1) @ sizes)

    def _place(self, expert_bytes: dict[int, int], members: list[Member]) -> Placement:
        if self._placement is None or self._placed_for != (expert_bytes, members):
            self._placement = place(expert_bytes, self._experts, members, self._replicas)
            self._placed_for = expert_bytes, members
        return self._placement

    def routes(self, nodes: Sequence[Node]) -> Routes:
        targets = []
        covered = np.zeros(len(self._layers), np.bool_)
        for node, description in in_touch_with(nodes).items():
            link = _working_link(node)
            scores = self._scores.get(node)
            if link is None or node.may_leave or scores is None:
                continue
            # The scores may still be those of a node that was here before, with other layers.
            held = np.isin(self._layers, [layer.layer for layer in description.layers])
            scores = np.where(held[:, None], scores, -np.inf)
            weight = description.capacity.weight or 1.0
            targets.append(
                Target(
                    link, weight, node.resident, node.assigned, scores, node.warmed, node.leaving
                )
            )
            covered |= scores[:, 0] > -np.inf
        if (covered | self._is_optional).all():
            return Routes(self._layers, None, targets, lacks_block=not covered.all())
        layer = self._layers[int(covered.argmin())]
        cause = _problems(nodes, "check their --layers")
        return Routes(self._layers, f"no expert node has layer {layer}: {cause}")


class SplitByWidth:
    """Each node keeps a strip of every expert. The first exchange fixes the set of names."""

    def __init__(self, layers: Sequence[int], experts: int, block: int | None = None) -> None:
        self.missing_bytes = 0
        self._needed_layers = len(layers) - (block is not None)
        self._layers = layers
        self._experts = experts
        self._names: list[str] = []  # replaced, never changed
        self._is_fixed = False
        self._spares: set[Node] = set()

    def check(self, node: Node, description: pb.DescribeResponse) -> None:
        if sum(not layer.predicts for layer in description.layers) != self._needed_layers:
            raise MoesplitError(
                f"the expert node at {node.address} cannot take a strip; for --split width, "
                "start it without --layers"
            )

    def is_spare(self, node: Node) -> bool:
        return bool(self._names and node.description) and not node.assigned.any()

    def _named(self, nodes: Sequence[Node]) -> dict[str, Node]:
        """Of two with one name, the one that stays is the other's successor, once it is warm."""
        by_merit = sorted(
            in_touch_with(nodes), key=lambda n: (not n.problem, n.warmed, not n.leaving)
        )
        return {node.name: node for node in by_merit}

    def _choose_names(self, nodes: Sequence[Node]) -> None:
        """A file or a name may give its nodes one by one, so until then the set follows it."""
        self._is_fixed |= any(node.timings.exchanges for node in nodes)
        listed = [node for node in nodes if node.listed]
        names = sorted(self._named(listed))
        if not self._is_fixed and names and len(names) == len(listed) and names != self._names:
            self._names = names
            log.info("splitting every expert by width among %s", ", ".join(map(repr, names)))
        spares = {n for n in in_touch_with(listed) if self._is_fixed and n.name not in self._names}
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
                node.ask_to_keep([node.assigned], (self._names.index(node.name), len(self._names)))
                strip_bytes = (
                    sum(description.capacity.expert_bytes) * self._experts // len(self._names)
                )
                room = 0 if node.has_other_split else description.capacity.memory_bytes
                missing[node.name] = max(0, strip_bytes - room)
        self.missing_bytes = sum(missing.values())

    def routes(self, nodes: Sequence[Node]) -> Routes:
        named = self._named([node for node in nodes if not node.may_leave])
        links = {name: _working_link(node) for name, node in named.items()}
        names = self._names
        strips = [links.get(name) for name in names]
        absent = [name for name, link in zip(names, strips, strict=True) if link is None]
        if names and not absent:
            described = in_touch_with([named[name] for name in names]).values()
            lacks_block = any(len(each.layers) < len(self._layers) for each in described)
            return Routes(self._layers, None, (), list(filter(None, strips)), lacks_block)
        lack = f"needs the node {absent[0]!r}" if absent else "waits for all its nodes"
        cause = _problems(
            nodes,
            "list a node with that --name, or restart this service to split anew"
            if absent
            else "each needs its own --name",
        )
        return Routes(self._layers, f"the split by width {lack}: {cause}")
