"""One expert node, and the thread that keeps in touch with it.

A thin end is silent while it computes, so liveness is the Prepare call on the node's other port,
which answers at once however long a prefill or a load takes.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import grpc
import numpy as np

from attention_service.fleet.link import Link, Timings
from attention_service.fleet.node_state import TRANSITIONS, NodeState
from attention_service.fleet.utilisation import Utilisation
from moesplit.errors import MoesplitError, Unavailable
from moesplit.host import process
from moesplit.host.cores import overlap
from moesplit.net import channels
from moesplit.net.address import Address
from moesplit.net.exchange_call import open_exchange
from moesplit.net.security import Security
from moesplit.v1 import experts_pb2 as pb
from moesplit.v1.experts_pb2_grpc import ExpertsStub
from moesplit.wire.expert_sets import ExpertSet, from_bitmap, to_bitmap

log = logging.getLogger(__name__)

# A frozen node is noticed within the sum of these two.
HEARTBEAT_S = 0.4
ANSWER_TIMEOUT_S = 2.0
_EAGER_HEARTBEAT_S = 0.05  # while it is loading, or before its first connection
IDLE_TIMEOUT_S = 30.0  # for an exchange's reply, while the node computes nothing and sends nothing
EXCHANGE_TIMEOUT_S = 600.0  # for an exchange's reply, whatever the node says
_FLOODED = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.CANCELLED  # refused, or evicted


@dataclass(frozen=True, slots=True)
class NodeSettings:
    """What all of a fleet's nodes have in common."""

    client_id: str
    layers: Sequence[int]
    with_prediction: bool  # the last layer is the prediction block's
    experts: int
    wire: str
    security: Security
    cores: pb.Cores  # this service's
    admit: Callable[["Node", pb.DescribeResponse], None]  # sets `description`, or raises
    on_change: Callable[[], None]


@dataclass(frozen=True, slots=True, eq=False)
class Residency:
    """The experts that a node is asked to keep in memory. It goes out as Prepare's `wish`."""

    tiers: list[ExpertSet]  # the most wanted first
    strip: tuple[int, int]  # which, and of how many


class Node:
    def __init__(self, address: Address, settings: NodeSettings) -> None:
        self.address = address
        self.timings = Timings()
        self._settings = settings

        # Its own thread writes these.
        self.state = NodeState.NEW
        self.description: pb.DescribeResponse | None = None  # while it is in touch and accepted
        self.name = ""  # the last that it gave
        self.link: Link | None = None
        self.refusal: MoesplitError | None = None  # while it is REFUSED
        self.losses = 0
        self.utilisation = Utilisation()
        self.draining = False
        self.loading = False
        self.warmed = False  # it has once held all that it was asked to
        self.resident: ExpertSet = np.zeros((len(settings.layers), settings.experts), np.bool_)
        self.resident_bytes = 0
        self.shares_cores = False  # with this service
        self._last_weight: float | None = None  # of those that follow its speed
        self._why_unlinked = "is not connected yet"
        self._instance_id = ""
        self._acknowledged: Residency | None = None

        # The fleet's thread writes these.
        self.listed = True
        self.may_leave = False  # nothing depends on it any longer
        self.assigned: ExpertSet = np.zeros_like(self.resident)
        self.residency: Residency | None = None
        self._proposed_weight: float | None = None

        self._channels = channels.Renewing(channels.channel, address, settings.security)
        self._wake = threading.Event()
        self._closing = False
        self._thread = process.vital_thread("node", self._watch)

    @property
    def problem(self) -> str | None:
        """Why it cannot take work."""
        link = self.link
        return link.problem if link else self._why_unlinked

    @property
    def leaving(self) -> bool:
        return self.draining or not self.listed

    @property
    def has_acknowledged(self) -> bool:
        """Whether `loading` and `resident` are its answer to the latest residency."""
        return self.residency is not None and self.residency is self._acknowledged

    @property
    def is_settled(self) -> bool:
        """Whether it holds all of the latest residency that it is going to."""
        return self.has_acknowledged and not self.loading

    @property
    def has_other_split(self) -> bool:
        """Whether its memory is taken by strips that an earlier client asked for."""
        return self.is_settled and self.resident_bytes > 0 and not self.resident.any()

    @property
    def requested(self) -> ExpertSet:
        """All that the latest residency names. Before the first, whatever it holds may stay."""
        residency = self.residency
        return np.logical_or.reduce(residency.tiers) if residency else np.ones_like(self.resident)

    def start(self) -> None:
        self._thread.start()

    def ask_to_keep(self, tiers: list[ExpertSet], strip: tuple[int, int] = (0, 1)) -> None:
        last = self.residency
        if not (last and last.strip == strip and np.array_equal(last.tiers, tiers)):
            self.residency = Residency(tiers, strip)
            self.wake()

    def propose(self, weight: float) -> None:
        """The node publishes it, so that all of its clients place by the same weights."""
        self._proposed_weight = weight
        self.wake()

    def ask_for_load(self, timeout_s: float) -> "grpc.Future[pb.GetLoadResponse]":
        """For any thread. Raises ValueError once the node is closed."""
        return ExpertsStub(self._channels.current).GetLoad.future(
            pb.GetLoadRequest(with_prediction=self._settings.with_prediction),
            timeout=timeout_s,
            metadata=self._settings.security.metadata,
        )

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        """Its thread tells the node, and ends."""
        self._closing = True
        self.wake()

    def join(self) -> None:
        self._thread.join(0.3)

    def _watch(self) -> None:
        while not self._closing:
            self._wake.clear()
            before = self._snapshot()
            try:
                self._poll()
            except MoesplitError as error:
                self._lose_touch(error)
            if self._snapshot() != before:
                self._settings.on_change()
            is_starting = self.state is NodeState.DOWN and not (self.losses or self.may_leave)
            self._wake.wait(_EAGER_HEARTBEAT_S if self.loading or is_starting else HEARTBEAT_S)
        self._disconnect(NodeState.CLOSED, "is disconnected")
        for channel in self._channels.all:
            channel.close()

    def _snapshot(self) -> tuple[object, ...]:
        """All that the fleet must hear of when it changes."""
        return (
            self.state,
            self.link,
            self.problem,
            self.draining,
            self.warmed,
            self.loading,
            self.has_acknowledged,
            self.has_other_split,
            self._last_weight,
            self.resident.tobytes(),
        )

    def _enter(self, state: NodeState) -> None:
        assert state in TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state

    def _poll(self) -> None:
        if self.may_leave and self.description:
            self._disconnect(NodeState.RELEASED, "has drained")
        if self.link and (self.link.problem or self.link.has_hung_up()):
            self._drop_link(NodeState.RECONNECTING, "closed its connection")
        if self.link:
            self._heartbeat()
            self._check_exchange(self.link)
        else:
            self._connect()

    def _connect(self) -> None:
        settings = self._settings
        try:
            description = ExpertsStub(self._channels.current).Describe(
                pb.DescribeRequest(with_prediction=settings.with_prediction),
                timeout=ANSWER_TIMEOUT_S,
                metadata=settings.security.metadata,
            )
        except grpc.RpcError as error:
            raise self._explain(error) from None
        if description.instance_id != self._instance_id:
            self._start_afresh(description.instance_id)
            if self._last_weight and description.capacity.weight_is_measured:
                # It has forgotten its weight, and its experts would move away and back.
                description.capacity.weight = self._proposed_weight = self._last_weight
        if self.may_leave:
            return
        self.name = description.name
        self.shares_cores = (
            overlap(description.cores, settings.cores)
            if description.HasField("cores")
            else self.address.is_on_this_host()
        )
        settings.admit(self, description)
        self._heartbeat()
        is_compact = settings.wire == "compact"
        if settings.wire == "auto":
            is_compact = not self.address.is_on_this_host()
        call = open_exchange(self._channels.current, self.address, description, settings.security)
        self.link = Link(call, is_compact, self.timings)
        self.refusal = None
        self._enter(NodeState.CONNECTED)
        log.info("connected to the expert node %r at %s", self.name, self.address)

    def _start_afresh(self, instance_id: str) -> None:
        """A new process is at this address, and knows nothing of what the last was asked."""
        self._instance_id = instance_id
        self.residency = None
        self.warmed = self.draining = self.may_leave = False
        self.resident = np.zeros_like(self.resident)
        self.utilisation = Utilisation()

    def _explain(self, error: grpc.RpcError) -> MoesplitError:
        """Unavailable stands for what may pass, and anything else for a refusal."""
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return MoesplitError(f"{self.address} is not an expert node")
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return MoesplitError(f"the expert node at {self.address} says: {error.details()}")
        return Unavailable(str(channels.translate(error, self.address)))

    def _prepare(self, request: pb.PrepareRequest) -> pb.PrepareResponse:
        request.client_id = self._settings.client_id
        request.with_prediction = self._settings.with_prediction
        return ExpertsStub(self._channels.current).Prepare(
            request, timeout=ANSWER_TIMEOUT_S, metadata=self._settings.security.metadata
        )

    def _heartbeat(self) -> None:
        assert self.description
        rows = [self._settings.layers.index(layer.layer) for layer in self.description.layers]
        residency = self.residency
        weight, self._proposed_weight = self._proposed_weight, None
        request = pb.PrepareRequest(follows_weight=True, weight=weight)
        if residency:
            request.wish.tiers.extend(to_bitmap(tier[rows]) for tier in residency.tiers)
            request.wish.strip, request.wish.strips = residency.strip
        try:
            reply = self._prepare(request)
        except grpc.RpcError as error:
            if error.code() in _FLOODED and self.link:
                return  # it is flooded with calls, but alive
            raise self._explain(error) from None

        resident = np.zeros_like(self.resident)
        resident[rows] = from_bitmap(reply.resident, len(rows), self._settings.experts)
        self.resident = resident
        self.resident_bytes = reply.resident_bytes
        if 0 < reply.weight < math.inf:
            self._last_weight = self.description.capacity.weight = reply.weight
        self.loading = reply.loading
        self.draining = reply.draining
        is_current = residency is not None and residency is self.residency
        awaits_its_share = reply.loading and (self.assigned & ~resident).any()
        if is_current and not awaits_its_share:
            self.warmed = True
        self._acknowledged = residency
        self.utilisation.observe(reply)

    def _check_exchange(self, link: Link) -> None:
        waited_s = link.blocked_s
        idle_s = min(link.stalled_s(), self.utilisation.idle_s)
        if idle_s > IDLE_TIMEOUT_S or waited_s > EXCHANGE_TIMEOUT_S:
            problem = f"left an exchange unanswered for {waited_s:.0f} s"
            self._drop_link(NodeState.RECONNECTING, problem)

    def _drop_link(self, state: NodeState, problem: str) -> None:
        """Enters a state without a link. The fleet hears at once, since a step may be waiting."""
        self._enter(state)
        link = self.link
        if link is None:
            return
        link.close(problem)
        self._why_unlinked = link.problem or problem
        self.link = None
        self._settings.on_change()
        is_loss = state not in (NodeState.RELEASED, NodeState.CLOSED)
        self.losses += is_loss
        level = logging.WARNING if is_loss else logging.INFO
        log.log(level, "the expert node at %s %s", self.address, self._why_unlinked)

    def _lose_touch(self, error: MoesplitError) -> None:
        self.description = None
        self.loading = False
        self.utilisation = Utilisation()
        if isinstance(error, Unavailable):
            if self.state is NodeState.RELEASED and self.may_leave:
                return  # it has gone, as it was free to
            state = NodeState.DOWN
            problem = f"is down ({error})"
            self.refusal = None
        else:
            state = NodeState.REFUSED
            problem = f"is refused: {error}"
            if self.link is None and problem != self._why_unlinked:
                log.warning("%s", error)
            self.refusal = error.with_traceback(None)
        self._drop_link(state, problem)
        self._why_unlinked = problem

    def _disconnect(self, state: NodeState, reason: str) -> None:
        was_in_touch = self.description is not None
        self.description = None
        self._drop_link(state, reason)
        self.loading = False
        if was_in_touch:
            with suppress(grpc.RpcError):  # the node forgets a silent client by itself
                self._prepare(pb.PrepareRequest(release=True))
