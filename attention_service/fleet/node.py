"""One expert node, and the thread that keeps in touch with it.

A thin end is silent while it computes, so liveness is the Prepare call on the node's other port,
which answers at once however long a prefill or a load takes.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import grpc
import numpy as np

from attention_service.fleet.link import Link, Timings
from moesplit.errors import MoesplitError, Unavailable
from moesplit.net import channels
from moesplit.net.address import Address
from moesplit.net.exchange_call import open_exchange
from moesplit.net.security import Security
from moesplit.v1 import experts_pb2 as pb
from moesplit.v1.experts_pb2_grpc import ExpertsStub
from moesplit.wire.expert_sets import ExpertSet, from_bitmap, to_bitmap

log = logging.getLogger(__name__)

# A frozen node is noticed within the sum of these two.
BEAT_S, ANSWER_TIMEOUT_S = 0.4, 2.0
_EAGER_BEAT_S = 0.05  # while it is loading, or before its first connection
# For an exchange without a reply: while the node says that it computes nothing, and at all.
IDLE_TIMEOUT_S, EXCHANGE_TIMEOUT_S = 30.0, 600.0
_FLOODED = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.CANCELLED  # refused, or thrown out


@dataclass(frozen=True, slots=True)
class NodeSettings:
    """What all of a fleet's nodes have in common."""

    client_id: str
    layers: range
    experts: int
    wire: str
    security: Security
    admit: Callable[["Node", pb.DescribeResponse], None]  # sets `description`, or raises
    on_change: Callable[[], None]


class Node:
    def __init__(self, address: Address, settings: NodeSettings) -> None:
        self.address, self._settings = address, settings
        self.timings, self.losses, self.load = Timings(), 0, 0.0
        # Its own thread writes these.
        self.description: pb.DescribeResponse | None = None  # while it is in touch and accepted
        self.name = ""  # the last that it gave
        self.link: Link | None = None
        self.trouble = "is not connected yet"  # why it has no link
        self.tried = self.refused = self.draining = self.loading = False
        self.warmed = False  # it has once held all that it was asked to
        self.resident: ExpertSet = np.zeros((len(settings.layers), settings.experts), np.bool_)
        self.resident_bytes = 0
        # The fleet's thread writes these.
        self.listed, self.released = True, False
        self.assigned: ExpertSet = np.zeros_like(self.resident)
        self._wish: tuple[list[ExpertSet], tuple[int, int]] | None = None

        self._channel = channels.channel(address, settings.security)
        self._instance, self._busy = "", (time.monotonic(), 0)
        self._idle_since_ns = 0
        self._answered: object = None
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._watch, name="node", daemon=True)

    @property
    def problem(self) -> str | None:
        """Why it cannot take work."""
        link = self.link
        return link.problem if link else self.trouble

    @property
    def leaving(self) -> bool:
        return self.draining or not self.listed

    @property
    def heard_wish(self) -> bool:
        """Whether `loading` and `resident` are its answer to the latest wish."""
        return self._wish is not None and self._wish is self._answered

    @property
    def is_at_rest(self) -> bool:
        """Whether it holds all of the latest wish that it is going to."""
        return self.heard_wish and not self.loading

    @property
    def has_other_split(self) -> bool:
        """Whether its memory is taken by strips that an earlier client asked for."""
        return self.is_at_rest and self.resident_bytes > 0 and not self.resident.any()

    @property
    def wished(self) -> ExpertSet:
        """All that the latest wish names. Before the first, whatever it holds may stay."""
        wish = self._wish
        return np.logical_or.reduce(wish[0]) if wish else np.ones_like(self.resident)

    def start(self) -> None:
        self._thread.start()

    def wish_for(self, tiers: list[ExpertSet], strip: tuple[int, int] = (0, 1)) -> None:
        if not (self._wish and self._wish[1] == strip and np.array_equal(self._wish[0], tiers)):
            self._wish = tiers, strip
            self.wake()

    def ask_for_load(self, timeout_s: float) -> "grpc.Future[pb.GetLoadResponse]":
        """For any thread. Raises ValueError once the node is closed."""
        return ExpertsStub(self._channel).GetLoad.future(
            pb.GetLoadRequest(), timeout=timeout_s, metadata=self._settings.security.metadata
        )

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        """Its thread tells the node, and ends."""
        self._closed = True
        self.wake()

    def join(self) -> None:
        self._thread.join(0.3)

    def _watch(self) -> None:
        while not self._closed:
            self._wake.clear()
            before = self._state()
            try:
                self._attend()
            except MoesplitError as error:
                self._lose_touch(error)
            self.tried = True
            if self._state() != before:
                self._settings.on_change()
            eager = self.loading or not (self.link or self.refused or self.losses or self.released)
            self._wake.wait(_EAGER_BEAT_S if eager else BEAT_S)
        self._let_go("was let go")
        self._channel.close()

    def _state(self) -> tuple[object, ...]:
        flags = (
            self.tried,
            self.draining,
            self.warmed,
            self.loading,
            self.heard_wish,
            self.has_other_split,
            self.description is None,
        )
        return self.link, self.problem, *flags, self.resident.tobytes()

    def _attend(self) -> None:
        if self.released and self.description:
            self._let_go("has drained")
        if self.link and (self.link.problem or self.link.has_hung_up()):
            self._drop_link("closed its connection")
        if self.link:
            self._beat()
            self._check_exchange(self.link)
        else:
            self._connect()

    def _connect(self) -> None:
        settings = self._settings
        try:
            description = ExpertsStub(self._channel).Describe(
                pb.DescribeRequest(), timeout=ANSWER_TIMEOUT_S, metadata=settings.security.metadata
            )
        except grpc.RpcError as error:
            raise self._explain(error) from None
        if description.instance_id != self._instance:
            self._instance, self._wish = description.instance_id, None
            self.warmed = self.draining = self.released = False
            self._busy, self.resident = (time.monotonic(), 0), np.zeros_like(self.resident)
        if self.released:
            return
        self.name = description.name
        settings.admit(self, description)
        self._beat()
        compact = settings.wire == "compact" or (
            settings.wire == "auto" and not self.address.is_on_this_host()
        )
        call = open_exchange(self._channel, self.address, description, settings.security)
        self.link = Link(call, compact and description.HasField("capacity"), self.timings)
        self.refused = False
        log.info("connected to the expert node %r at %s", self.name, self.address)

    def _explain(self, error: grpc.RpcError) -> MoesplitError:
        """Unavailable stands for what may pass, and anything else for a refusal."""
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return MoesplitError(f"{self.address} is not an expert node")
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return MoesplitError(f"the expert node at {self.address} says: {error.details()}")
        return Unavailable(str(channels.translate(error, self.address)))

    def _prepare(self, request: pb.PrepareRequest, timeout_s: float) -> pb.PrepareResponse:
        request.client_id, stub = self._settings.client_id, ExpertsStub(self._channel)
        return stub.Prepare(request, timeout=timeout_s, metadata=self._settings.security.metadata)

    def _beat(self) -> None:
        assert self.description
        rows = [layer.layer - self._settings.layers.start for layer in self.description.layers]
        request, wish = pb.PrepareRequest(), self._wish
        if wish:
            tiers, (strip, strips) = [to_bitmap(tier[rows]) for tier in wish[0]], wish[1]
            request.wish.CopyFrom(pb.PrepareRequest.Wish(tiers=tiers, strip=strip, strips=strips))
        try:
            state = self._prepare(request, ANSWER_TIMEOUT_S)
        except grpc.RpcError as error:
            if error.code() in _FLOODED and self.link:
                return  # it is flooded with calls, but alive
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise self._explain(error) from None
            # A node of the first release holds all of its experts.
            state = pb.PrepareResponse(
                resident=to_bitmap(np.ones_like(self.resident[rows])), busy=True
            )
        resident = np.zeros_like(self.resident)
        resident[rows] = from_bitmap(state.resident, len(rows), self._settings.experts)
        self.resident, self.resident_bytes = resident, state.resident_bytes
        self.loading, self.draining = state.loading, state.draining
        self.warmed |= (
            bool(wish)
            and wish is self._wish
            and not (state.loading and (self.assigned & ~resident).any())
        )
        self._answered = wish
        if state.busy:
            self._idle_since_ns = time.perf_counter_ns()
        if (elapsed_s := time.monotonic() - self._busy[0]) > 1 or not self._busy[1]:
            share = (state.busy_ns - self._busy[1]) / 1e9 / elapsed_s if self._busy[1] else 0.0
            self.load = (
                1.0 if state.busy and state.busy_ns and not share else min(1.0, max(0.0, share))
            )
            self._busy = time.monotonic(), state.busy_ns or 1

    def _check_exchange(self, link: Link) -> None:
        if waited_s := link.waited_s:
            idle_s = min(waited_s, (time.perf_counter_ns() - self._idle_since_ns) / 1e9)
            if idle_s > IDLE_TIMEOUT_S or waited_s > EXCHANGE_TIMEOUT_S:
                self._drop_link(f"left an exchange unanswered for {waited_s:.0f} s")

    def _drop_link(self, problem: str, lost: bool = True) -> None:
        """The node keeps its place in the fleet for as long as it is in touch."""
        if link := self.link:
            link.close(problem)
            self.trouble, self.link = link.problem or problem, None
            self._settings.on_change()
            self.losses += lost
            level = logging.WARNING if lost else logging.INFO
            log.log(level, "the expert node at %s %s", self.address, self.trouble)

    def _lose_touch(self, error: MoesplitError) -> None:
        refused = not isinstance(error, Unavailable)
        trouble = f"is refused: {error}" if refused else f"is down ({error})"
        self._drop_link(trouble)
        if refused and trouble != self.trouble:
            log.warning("%s", error)
        if refused or not self.released:
            self.trouble = trouble
        self.description, self.refused, self.loading, self.load = None, refused, False, 0.0

    def _let_go(self, reason: str) -> None:
        in_touch, self.description = self.description, None
        self._drop_link(reason, lost=False)
        self.loading = False
        with suppress(grpc.RpcError):  # the node forgets a silent client by itself
            if in_touch:
                self._prepare(pb.PrepareRequest(release=True), ANSWER_TIMEOUT_S)
