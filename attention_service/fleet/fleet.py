"""The expert nodes together: follows who is there, and keeps placement and routes fresh."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from attention_service.fleet.dispatch import Dispatcher
from attention_service.fleet.membership import Membership
from attention_service.fleet.node import Node, NodeSettings
from attention_service.fleet.node_checks import check_capacity, check_distinct, check_weights
from attention_service.fleet.routes import Routes
from attention_service.fleet.splits import Split, SplitByExperts, SplitByWidth
from moesplit.errors import MoesplitError
from moesplit.host import process
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.sizes import show_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer

log = logging.getLogger(__name__)

_MEMBERSHIP_S = 1.0
_QUIET_S = 1.0  # without an exchange, after which a node that nobody can replace may leave
_REMIND_S = 10.0
_OTHER_SPLIT = "; they hold another attention service's split, so give both one --split and list"


@dataclass(frozen=True, slots=True)
class Spread:
    replicas: int = 1
    split: str = "experts"
    wire: str = "auto"

    def __post_init__(self) -> None:
        if self.split == "width" and self.replicas > 1:
            raise MoesplitError(
                "--split width keeps one copy of each strip, so it takes no --replicas"
            )


class Fleet:
    def __init__(
        self,
        checkpoint: Checkpoint,
        sources: Sequence[Address | str],
        spread: Spread | None = None,
        security: Security | None = None,
    ) -> None:
        layers, experts = checkpoint.moe_layers, checkpoint.size("expert_count")
        self.spread = spread = spread or Spread()
        self.layers, self.expert_count = layers, len(layers) * experts
        self.nodes: list[Node] = []  # replaced, never changed
        self.failure: MoesplitError | None = None  # a mistake in the command, found at the start
        self.on_change: Callable[[], None] = lambda: None
        self._model = {index: ExpertLayer.find(checkpoint, index).outline() for index in layers}
        self._membership = Membership(sources)
        self.arrangement: Split = (
            SplitByWidth(layers, experts)
            if spread.split == "width"
            else SplitByExperts(layers, experts, spread.replicas)
        )
        self._changed, self._closed = threading.Event(), threading.Event()
        self._settings = NodeSettings(
            secrets.token_hex(8),
            layers,
            experts,
            spread.wire,
            security or Security(),
            self._admit,
            self._changed.set,
        )
        self._lock = threading.Lock()  # for admissions, and for publishing routes
        self._listed: list[Address] | None = None
        self._arranged = self._ever_warm = False
        self._said = "", 0, time.monotonic() - _REMIND_S + 3  # the outage, missing bytes, and when
        self._traffic = 0, 0.0  # exchanges, and when that number last changed
        routes = Routes(layers, "the expert nodes are not connected yet")
        self.dispatcher = Dispatcher(routes, self._reroute)
        self.send = self.dispatcher.send
        self.spent_ns = self.dispatcher.spent_ns

    def outage(self) -> str | None:
        """Why some expert has no node."""
        problem = self.dispatcher.routes.problem
        return problem and "; ".join([problem, *self._membership.problems.values()])

    def problem(self) -> str | None:
        """Why the service is not ready. Before the nodes are first warm it works, but slowly."""
        if (outage := self.outage()) or self._ever_warm:
            return outage
        return f"the expert nodes are loading: {self.cold_experts()} experts are not in memory yet"

    def cold_experts(self) -> int:
        held = [
            node.resident
            for node in self.nodes
            if not node.problem and not self.arrangement.is_spare(node)
        ]
        combine = np.all if self.spread.split == "width" else np.any
        return self.expert_count - (int(combine(held, axis=0).sum()) if held else 0)

    def start(self) -> None:
        for name, work in ("membership", self._follow_membership), ("fleet", self._run):
            threading.Thread(target=work, name=name, daemon=True).start()

    def wake(self) -> None:
        """Has `on_change` called soon."""
        self._changed.set()

    def connect(self) -> None:
        """Starts, and waits until every listed node is warm."""
        self.start()
        while self.problem() or not all(node.warmed and not node.loading for node in self.nodes):
            if self.failure:
                raise self.failure
            time.sleep(0.01)
        self._reroute()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._changed.set()
        for node in self.nodes:
            node.close()
        for node in self.nodes:
            node.join()

    def _admit(self, node: Node, description: pb.DescribeResponse) -> None:
        with self._lock:
            # Nodes that are down may come back with another file, as all do in an upgrade.
            others = {n.address: d for n in self.nodes if n is not node and (d := n.description)}
            check_distinct(node.address, description, others)
            check_capacity(node.address, description)
            check_weights(node.address, description, self._model, others)
            self.arrangement.check(node, description)
            node.description = description

    def _reroute(self) -> None:
        with self._lock:
            if self._arranged:
                self.dispatcher.routes = self.arrangement.routes(self.nodes)
        for node in self.nodes:
            if node.link and node.link.problem:
                node.wake()

    def _follow_membership(self) -> None:
        """On a thread of its own, since looking up a name can hang."""
        while True:
            if (listed := self._membership.addresses()) != self._listed:
                self._listed = listed
                self._changed.set()
            if self._membership.is_fixed or self._closed.wait(_MEMBERSHIP_S):
                return

    def _run(self) -> None:
        while True:
            leaving = any(node.leaving and node.description for node in self.nodes)
            changed = self._changed.wait(0.1 if leaving else _REMIND_S / 4)
            self._changed.clear()
            if self._closed.is_set():
                return
            if self._listed is not None and (changed or leaving):
                self._update(self._listed)
            self._report()

    def _update(self, listed: list[Address]) -> None:
        self._enlist(listed)
        # Until all have had their chance, a placement would only make the first load too much, or
        # give the others a share that is meant for a successor.
        if all(node.tried for node in self.nodes) or (
            self._arranged and all(node.listed for node in self.nodes)
        ):
            self.arrangement.arrange(self.nodes)
            self._arranged = True
            self._release_leavers()
        elif not self._arranged:
            return
        self._reroute()
        if not self._ever_warm:
            self._check_start()
        self.on_change()

    def _enlist(self, listed: list[Address]) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            for node in self.nodes:
                node.listed = node.address in listed
                node.released &= node.leaving
            gone = [node for node in self.nodes if not node.listed and not node.description]
            known = {node.address for node in self.nodes}
            fresh = [Node(address, self._settings) for address in listed if address not in known]
            self.nodes = [node for node in self.nodes if node not in gone] + fresh
            for node in gone:
                node.close()
            for node in fresh:
                node.start()

    def _release_leavers(self) -> None:
        """A node may go when others are warm with its experts, or when nothing is running."""
        if (exchanges := self.dispatcher.exchanges) != self._traffic[0] or any(
            n.link and n.link.waited_s for n in self.nodes
        ):
            self._traffic = exchanges, time.monotonic()
        staying = [node for node in self.nodes if not node.leaving]
        leavers = [
            node for node in self.nodes if node.leaving and node.description and not node.released
        ]
        if (
            leavers
            and self.arrangement.routes(staying).problem
            and time.monotonic() - self._traffic[1] < _QUIET_S
        ):
            return
        for node in leavers:
            heirs = [
                n
                for n in staying
                if n.link and (n.assigned & node.resident & ~(n.resident & n.warmed)).any()
            ]
            if not any(heir.loading or not heir.heard_wish for heir in heirs):
                node.released = True
                node.wake()

    def _check_start(self) -> None:
        outage, nodes = self.outage(), self.nodes
        if not outage and all(node.warmed for node in nodes if node.link and node.assigned.any()):
            self._ever_warm = True
        # With a file or a name, the right nodes may yet be listed.
        if self._membership.is_fixed and not process.is_restart():
            if refusal := next((node.trouble for node in nodes if node.refused), None):
                self.failure = MoesplitError(refusal.removeprefix("is refused: "))
            elif outage and all(node.link and node.heard_wish for node in nodes):
                self.failure = MoesplitError(outage)

    def _report(self) -> None:
        outage, missing, now = self.outage() or "", self.arrangement.missing_bytes, time.monotonic()
        said_outage, said_missing, said_at = self._said
        if outage and ((self._ever_warm and not said_outage) or now - said_at > _REMIND_S):
            log.warning("waiting for expert nodes: %s", outage)
            said_outage, said_at = outage, now
        elif said_outage and not outage:
            log.info("every expert has a node")
            said_outage = ""
        if missing != said_missing and missing:
            log.warning(
                "degraded: the nodes lack %s of memory, so some experts are read from disk%s",
                show_size(missing),
                _OTHER_SPLIT * any(node.link and node.has_other_split for node in self.nodes),
            )
        self._said = said_outage, missing, said_at
