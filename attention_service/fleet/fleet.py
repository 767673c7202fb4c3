"""The expert nodes together: follows who is there, and keeps placement and routes fresh."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from attention_service.fleet.dispatch import Dispatcher
from attention_service.fleet.joiners import Joiners
from attention_service.fleet.membership import MAX_NODES, Membership
from attention_service.fleet.node import Node, NodeSettings
from attention_service.fleet.node_checks import check_capacity, check_distinct, check_weights
from attention_service.fleet.node_state import NodeState
from attention_service.fleet.routes import Routes
from attention_service.fleet.speeds import Reading, Speeds
from attention_service.fleet.splits import Split, SplitByExperts, SplitByWidth, in_touch_with
from moesplit.config.groups import FleetConfig
from moesplit.errors import InvalidRequest, MoesplitError
from moesplit.host import process
from moesplit.host.cores import own_cores
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.sizes import show_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_bytes import layer_key
from moesplit.weights.expert_layers import ExpertLayer

log = logging.getLogger(__name__)

_MEMBERSHIP_S = 1.0
_QUIET_S = 1.0  # without an exchange, after which a node that nobody can replace may leave
_FIRST_REMINDER_S = 3.0  # of an outage; at the start, nodes get so long without a warning
_REMIND_S = 10.0
_SPEEDS_S = 0.5
_NO_BLOCK = (
    "the expert nodes lack the prediction block; they need release 0.2.0 or later, "
    "and any mtp-*.gguf beside their model"
)
_OTHER_SPLIT = "; they hold another attention service's split, so give both one --split and list"


def _is_taking_over(node: Node, leaver: Node) -> bool:
    """Whether a node is still on its way to holding some of the leaver's experts."""
    inherited = node.assigned & leaver.resident
    is_cold = (inherited & ~(node.resident & node.warmed)).any()
    return bool(node.link and is_cold and not node.is_settled)


class Fleet:
    def __init__(
        self,
        checkpoint: Checkpoint,
        sources: Sequence[Address | str],
        config: FleetConfig | None = None,
        security: Security | None = None,
        accepts_nodes: bool = False,
    ) -> None:
        layers = checkpoint.moe_layers
        experts = checkpoint.size("expert_count")
        self.config = config or FleetConfig()
        self.layers = layers
        self.experts_per_layer = experts
        self._block = block = checkpoint.prediction_layer
        self.nodes: list[Node] = []  # replaced, never changed
        self.failure: MoesplitError | None = None  # a mistake in the command, found at the start
        self.is_needed = True  # or the nodes are asked to keep nothing. Cleared only before `start`
        self.on_change: Callable[[], None] = lambda: None
        self.split: Split = (
            SplitByWidth(layers, experts, block)
            if self.config.by_width
            else SplitByExperts(layers, experts, self.config.replicas, block)
        )
        self._model = {index: ExpertLayer.find(checkpoint, index).outline() for index in layers}
        self._membership = Membership(sources)
        self._joiners = Joiners(MAX_NODES) if accepts_nodes else None
        self._is_fixed = self._membership.is_fixed and not accepts_nodes
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._settings = NodeSettings(
            client_id=secrets.token_hex(8),
            layers=layers,
            with_prediction=block is not None,
            experts=experts,
            wire=self.config.wire,
            security=security or Security(),
            cores=own_cores(),
            admit=self._admit,
            on_change=self._changed.set,
        )
        self._lock = threading.Lock()  # for admissions, and for publishing routes
        self._listed: list[Address] | None = None
        self._speeds: Speeds[Node] = Speeds()
        self._arranged = False
        self._ever_warm = False
        self._last_exchanges = 0
        self._last_traffic_at = 0.0
        self._outage_is_logged = False
        self._next_reminder_at = time.monotonic() + _FIRST_REMINDER_S
        self._logged_missing_bytes = 0
        self._logged_block_problem: str | None = None

        routes = Routes(layers, "the expert nodes are not connected yet")
        self.dispatcher = Dispatcher(routes, self._reroute)
        self.send = self.dispatcher.send
        self.spent_ns = self.dispatcher.spent_ns

    @property
    def expert_count(self) -> int:
        return (len(self.layers) - bool(self.block_problem())) * self.experts_per_layer

    def block_problem(self) -> str | None:
        """Why the prediction block, if it is in use, cannot run."""
        if self._block is None or not (self.is_needed and self.dispatcher.routes.lacks_block):
            return None
        return self.dispatcher.routes.problem or _NO_BLOCK

    def outage(self) -> str | None:
        """Why some expert has no node."""
        problem = self.dispatcher.routes.problem if self.is_needed else None
        return problem and "; ".join([problem, *self._membership.problems.values()])

    def problem(self) -> str | None:
        """Why the service is not ready. Before the nodes are first warm it works, but slowly."""
        outage = self.outage()
        if outage or self._ever_warm or not self.is_needed:
            return outage
        return f"the expert nodes are loading: {self.cold_experts()} experts are not in memory yet"

    def is_awaited(self) -> bool:
        """Whether a step is waiting for a node."""
        links = [node.link for node in self.nodes]
        return any(link and link.blocked_s for link in links)

    def descriptions(self) -> list[pb.DescribeResponse]:
        """Of the nodes that are in touch and accepted."""
        return list(filter(None, (node.description for node in self.nodes)))

    def shares_cores(self) -> list[bool]:
        """For each node that is in touch, whether it computes where this service does."""
        return [node.shares_cores for node in self.nodes if node.link]

    def fingerprint(self) -> bytes:
        """Of all that decides the nodes' sums. Their file need not be this service's."""
        nodes = in_touch_with(self.nodes) if self.is_needed else {}
        layers = {layer.layer: layer for each in nodes.values() for layer in each.layers}
        links = {node: node.link for node in nodes}
        roundings = {
            f"{nodes[node].instruction_set} {link.compact}" for node, link in links.items() if link
        }
        strips = len(self.dispatcher.routes.strips)
        return str([strips, sorted(roundings), sorted(map(layer_key, layers.values()))]).encode()

    def cold_experts(self) -> int:
        if not self.is_needed:
            return 0
        held = [
            node.resident
            for node in self.nodes
            if not node.problem and not self.split.is_spare(node)
        ]
        combine = np.all if self.config.by_width else np.any
        count = self.expert_count
        return count - (int(combine(held, axis=0).ravel()[:count].sum()) if held else 0)

    def start(self) -> None:
        for name, work in ("membership", self._follow_membership), ("fleet", self._run):
            process.vital_thread(name, work).start()

    def join(self, address: Address, instance_id: str, hops: int) -> None:
        """For a node that announces itself. Any thread may call it."""
        if self._joiners is None:
            raise InvalidRequest(
                "the attention service lacks --accept-nodes, so it takes only those of --experts"
            )
        known = in_touch_with(self.nodes)
        if not any(said.instance_id == instance_id for said in known.values()):
            self._joiners.add(address)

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
            in_touch = in_touch_with([other for other in self.nodes if other is not node])
            others = {other.address: said for other, said in in_touch.items()}
            check_distinct(node.address, description, others)
            check_capacity(node.address, description)
            check_weights(node.address, description, self._model, others)
            self.split.check(node, description)
            node.description = description

    def _reroute(self) -> None:
        with self._lock:
            if self._arranged:
                self.dispatcher.routes = self.split.routes(self.nodes)
        for node in self.nodes:
            link = node.link
            if link and link.problem:
                node.wake()

    def _follow_membership(self) -> None:
        """On a thread of its own, since looking up a name can hang."""
        while True:
            listed = self._membership.addresses()
            if self._joiners:
                in_touch = {node.address for node in in_touch_with(self.nodes)}
                listed = list(dict.fromkeys([*listed, *self._joiners.addresses(in_touch)]))
            if listed != self._listed:
                self._listed = listed
                self._changed.set()
            if self._is_fixed or self._closed.wait(_MEMBERSHIP_S):
                return

    def _run(self) -> None:
        while True:
            leaving = any(node.leaving and node.description for node in self.nodes)
            changed = self._changed.wait(0.1 if leaving else _SPEEDS_S)
            self._changed.clear()
            if self._closed.is_set():
                return
            if self._listed is not None and (changed or leaving):
                self._update(self._listed)
            self._follow_speeds()
            self._log_problems()

    def _follow_speeds(self) -> None:
        """A node that is loading, or reads experts from disk, is not at its own speed."""
        working = {node: said for node, said in in_touch_with(self.nodes).items() if node.link}
        is_steady = all(node.is_settled and not node.leaving for node in working)
        if self.config.by_width or self.split.missing_bytes or not is_steady:
            self._speeds.restart()
            return
        readings = {
            node: Reading(said.capacity.weight, node.timings.cost, node.timings.compute_ns)
            for node, said in working.items()
            if said.capacity.weight_is_measured and said.capacity.weight
        }
        for node, weight in self._speeds.observe(readings).items():
            log.info(
                "by its speed, the expert node %r should have a weight of %g", node.name, weight
            )
            node.propose(weight)

    def _update(self, listed: list[Address]) -> None:
        self._enlist(listed)
        if not self.is_needed:
            self._release_leavers()
            self.on_change()
            return
        # Until all have had their chance, a placement would only make the first load too much, or
        # give the others a share that is meant for a successor.
        all_tried = all(node.state is not NodeState.NEW for node in self.nodes)
        none_unlisted = all(node.listed for node in self.nodes)
        if all_tried or (self._arranged and none_unlisted):
            self.split.arrange(self.nodes)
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
                node.may_leave &= node.leaving
            gone = [node for node in self.nodes if not node.listed and not node.description]
            known = {node.address for node in self.nodes}
            fresh = [Node(address, self._settings) for address in listed if address not in known]
            self.nodes = [node for node in self.nodes if node not in gone] + fresh
            for node in gone:
                node.close()
            for node in fresh:
                node.start()

    def _quiet_s(self) -> float:
        """How long there has been no exchange, as far as this thread has seen."""
        exchanges = self.dispatcher.exchanges
        links = [node.link for node in self.nodes]
        if exchanges != self._last_exchanges or any(link and link.waited_s for link in links):
            self._last_exchanges = exchanges
            self._last_traffic_at = time.monotonic()
        return time.monotonic() - self._last_traffic_at

    def _release_leavers(self) -> None:
        """A node may go when others are warm with its experts, or when nothing is running."""
        is_quiet = self._quiet_s() >= _QUIET_S
        staying = [node for node in self.nodes if not node.leaving]
        leavers = [node for node in self.nodes if node.leaving and node.description]
        leavers = [node for node in leavers if not node.may_leave]
        if leavers and self.split.routes(staying).problem and not is_quiet:
            return
        for leaver in leavers:
            if not any(_is_taking_over(node, leaver) for node in staying):
                leaver.may_leave = True
                leaver.wake()

    def _check_start(self) -> None:
        outage = self.outage()
        nodes = self.nodes
        if not outage and all(node.warmed for node in nodes if node.link and node.assigned.any()):
            self._ever_warm = True
        # With a file or a name, the right nodes may yet be listed.
        if not self._is_fixed or process.is_restart():
            return
        refusal = next(filter(None, (node.refusal for node in nodes)), None)
        if refusal:
            self.failure = refusal
        elif outage and all(node.link and node.has_acknowledged for node in nodes):
            self.failure = MoesplitError(outage)

    def _log_problems(self) -> None:
        outage = self.outage()
        now = time.monotonic()
        is_news = self._ever_warm and not self._outage_is_logged
        if outage and (is_news or now > self._next_reminder_at):
            log.warning("waiting for expert nodes: %s", outage)
            self._outage_is_logged = True
            self._next_reminder_at = now + _REMIND_S
        elif self._outage_is_logged and not outage:
            log.info("every expert has a node")
            self._outage_is_logged = False

        if not outage:  # without nodes, nothing can be said of their memory
            self._log_memory()
            self._log_block()

    def _log_block(self) -> None:
        problem = self.block_problem()
        if problem and problem != self._logged_block_problem:
            log.warning("the model gives no drafts, since %s", problem)
        self._logged_block_problem = problem

    def _log_memory(self) -> None:
        missing_bytes = self.split.missing_bytes
        if missing_bytes and missing_bytes != self._logged_missing_bytes:
            has_other_split = any(node.link and node.has_other_split for node in self.nodes)
            log.warning(
                "degraded: the nodes lack %s of memory, so some experts are read from disk%s",
                show_size(missing_bytes),
                _OTHER_SPLIT if has_other_split else "",
            )
        elif self._logged_missing_bytes and not missing_bytes:
            log.info("no longer degraded: the nodes have memory for every expert")
        self._logged_missing_bytes = missing_bytes
