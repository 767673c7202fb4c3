"""Decides from clients' Prepare calls which experts stay in memory, and loads them on a thread."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from expert_service.store import ExpertStore
from moesplit._kernels import MAX_STRIPS
from moesplit.errors import InvalidRequest, Overloaded
from moesplit.host import process
from moesplit.sizes import show_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.wire.expert_sets import ExpertSet, from_bitmap, to_bitmap

log = logging.getLogger(__name__)

LEASE_S = 10.0
_MAX_CLIENTS = 64
_MAX_TIERS = 16
_MAX_ID = 64
_BATCH_BYTES = 256 << 20  # loaded before the requests are looked at again
_RETRY_S = 5.0
_CHECK_FILES_S = 0.4

Strip: TypeAlias = tuple[int, int]  # which, and of how many
_WHOLE: Strip = (0, 1)


@dataclass(slots=True)
class _Lease:
    """What one client has asked for. It lapses after LEASE_S of silence."""

    heard_at: float
    wish: pb.PrepareRequest.Wish | None = None
    tiers: list[ExpertSet] = field(default_factory=list)
    strip: Strip = _WHOLE
    follows_weight: bool = False


class ExpertLoader:
    def __init__(self, store: ExpertStore, memory_bytes: int, weight: float | None = None) -> None:
        """Without a weight, it takes those that its clients measure."""
        self.memory_bytes = memory_bytes
        self.weight = weight or 1.0
        self._has_fixed_weight = weight is not None
        self.draining = False
        self._store = store
        self._changed = threading.Condition()
        self._leases: dict[str, _Lease] = {}  # in order of arrival
        self._ever_asked = False
        self._errand: Callable[[], None] | None = None
        self._failure: str | None = None  # of the last attempt to load
        self.resident: ExpertSet = np.zeros((len(store.layers), store.expert_count), np.bool_)
        self._wanted = self.resident.copy()
        self._requested = self.resident.copy()  # also what does not fit
        self._strip = self._wanted_strip = _WHOLE
        self._sizes = self._sizes_of(_WHOLE)
        self.expert_bytes: list[int] = self._sizes[:, 0].tolist()
        process.vital_thread("loader", self._work).start()

    @property
    def problem(self) -> str | None:
        """Why others should do this node's work."""
        return self._store.problem or self._failure

    @property
    def resident_bytes(self) -> int:
        return int(self._sizes[self.resident].sum())

    @property
    def loading(self) -> bool:
        return self._strip != self._wanted_strip or bool((self._wanted & ~self.resident).any())

    @property
    def clients(self) -> int:
        with self._changed:
            return sum(c.heard_at > time.monotonic() - LEASE_S for c in self._leases.values())

    def prepare(self, request: pb.PrepareRequest) -> pb.PrepareResponse:
        if not 0 < len(request.client_id) <= _MAX_ID:
            raise InvalidRequest(f"client_id must have 1 to {_MAX_ID} characters")
        if request.HasField("weight") and not 0 < request.weight < math.inf:
            raise InvalidRequest(f"a weight must be positive, not {request.weight}")
        with self._changed:
            self._ever_asked = True
            now = time.monotonic()
            client = self._leases.get(request.client_id) or _Lease(now)
            client.heard_at = now
            client.follows_weight = request.follows_weight
            has_new_wish = request.HasField("wish") and request.wish != client.wish
            layers = self._store.listed(request.with_prediction)
            if has_new_wish:
                self._read_wish(client, request.wish, layers)

            leases = {k: each for k, each in self._leases.items() if each.heard_at > now - LEASE_S}
            leases[request.client_id] = client
            if request.release:
                del leases[request.client_id]
            if len(leases) > _MAX_CLIENTS:
                raise Overloaded(f"the node already has {_MAX_CLIENTS} clients")
            has_other_clients = leases.keys() != self._leases.keys()
            self._leases = leases

            all_follow = all(each.follows_weight for each in leases.values())
            if request.HasField("weight") and all_follow and not self._has_fixed_weight:
                self.weight = request.weight

            asking = [each for each in leases.values() if each.wish is not None]
            if asking and (has_new_wish or has_other_clients):
                self._choose_experts(asking)
            resident = self.resident & (client.strip == self._strip)
            return pb.PrepareResponse(
                resident=to_bitmap(resident[:layers]),
                resident_bytes=self.resident_bytes,
                loading=self.loading,
                draining=self.draining,
                busy=self._store.native.running > 0,
                busy_ns=self._store.native.busy_ns,
                weight=0 if self._has_fixed_weight else self.weight,
            )

    def keep_all_unless_asked(self) -> None:
        """For clients that call only Exchange, as ExpertClient does."""
        with self._changed:
            if not self._ever_asked:
                self._ever_asked = True
                usual = np.ones_like(self.resident)
                usual[self._store.listed(with_prediction=False) :] = False
                self._choose_experts([_Lease(0, tiers=[usual])])

    def between_loads(self, errand: Callable[[], None]) -> None:
        """Has the loading thread call this soon, in the place of any other that waits."""
        with self._changed:
            self._errand = errand
            self._changed.notify()

    def _read_wish(self, client: _Lease, wish: pb.PrepareRequest.Wish, layers: int) -> None:
        strip = wish.strip, wish.strips or 1
        if len(wish.tiers) > _MAX_TIERS or not strip[0] < strip[1] <= MAX_STRIPS:
            raise InvalidRequest(
                f"a wish takes up to {_MAX_TIERS} tiers, and one of up to {MAX_STRIPS} strips"
            )
        tiers = [from_bitmap(tier, layers, self._store.expert_count) for tier in wish.tiers]
        client.tiers = [np.pad(tier, ((0, len(self.resident) - layers), (0, 0))) for tier in tiers]
        client.wish = wish
        client.strip = strip

    def _sizes_of(self, strip: Strip) -> NDArray[np.int64]:
        """They repeat from expert to expert, with the number of strips as their period."""
        count = self._store.expert_count
        period = range(min(strip[1], count))
        return np.array(
            [np.resize([c.nbytes(e, *strip) for e in period], count) for c in self._store.caches]
        )

    def _choose_experts(self, clients: list[_Lease]) -> None:
        strip = clients[0].strip
        sizes = self._sizes_of(strip)
        room = self.memory_bytes
        wanted = np.zeros_like(self.resident)
        for rank in range(_MAX_TIERS):
            tiers = [c.tiers[rank] for c in clients if c.strip == strip and rank < len(c.tiers)]
            if not tiers:
                break
            # Expert by expert, so that what does not fit is spread over the layers; but what is
            # here already goes first.
            experts, layers = np.nonzero((np.any(tiers, axis=0) & ~wanted).T)
            order = np.argsort(~self.resident[layers, experts], kind="stable")
            fitting = order[np.cumsum(sizes[layers[order], experts[order]]) <= room]
            wanted[layers[fitting], experts[fitting]] = True
            room -= sizes[layers[fitting], experts[fitting]].sum()
        self._wanted = wanted
        self._requested = np.any([wanted, *(tier for c in clients for tier in c.tiers)], axis=0)
        self._wanted_strip = strip
        self._changed.notify()

    def _has_work(self) -> bool:
        return bool(self._errand or self.loading or (self.resident & ~self._wanted).any())

    def _work(self) -> None:
        """It also checks the files, so that a mount that hangs does not hold up heartbeats."""
        is_comparing = False
        logged: str | None = None
        while True:
            with self._changed:
                has_work = self._changed.wait_for(
                    lambda: self._has_work() and not self._store.problem,
                    0 if is_comparing else _CHECK_FILES_S,
                )
            is_comparing = False
            try:
                is_comparing = self._store.compare_memory(_CHECK_FILES_S)
                self._store.check_files()
                if has_work:
                    self._catch_up()
                self._failure = None
            except RuntimeError as error:
                self._on_failure(error)
            problem = self._store.problem
            if problem and problem != logged:
                log.error("no longer serving: %s", problem)
            elif logged and not problem:
                log.info("serving again, since the file is as it was")
            logged = problem

    def _on_failure(self, error: RuntimeError) -> None:
        with suppress(RuntimeError):  # a change explains a failure
            self._store.check_files()
        if not self._store.problem:
            self._failure = f"cannot load experts: {error}"
            log.warning("cannot load experts, and will try again: %s", error)
            time.sleep(_RETRY_S)

    def _catch_up(self) -> None:
        began = time.monotonic()
        self._store.expect(self._requested)
        try:
            while self._advance():
                pass
        except MemoryError:
            log.warning("out of memory, so the other experts are read from disk; lower --memory")
            with self._changed:
                self._wanted &= self.resident
        if self._requested.any():
            self._store.expect(self._requested)
            self._store.settle()
        log.info(
            "holding %d experts in %s, after %.1f s",
            self.resident.sum(),
            show_size(self.resident_bytes),
            time.monotonic() - began,
        )

    def _advance(self) -> bool:
        """Does a little of the work, evicting before it loads. Says whether it loaded any."""
        caches = self._store.caches
        with self._changed:
            errand, self._errand = self._errand, None
        if errand:
            errand()
        with self._changed:
            reset = self._strip != self._wanted_strip
            if reset:
                self.resident[:] = False
                self._strip = self._wanted_strip
                self._sizes = self._sizes_of(self._strip)
            unwanted = self.resident & ~self._wanted
            missing = self._wanted & ~self.resident
            self.resident &= ~unwanted
        for cache in caches if reset else ():
            cache.reset(*self._strip)
        for layer, expert in np.argwhere(unwanted).tolist():
            caches[layer].evict(expert)
        if not missing.any():
            return False
        layer = int(missing.any(axis=1).argmax())
        experts = np.flatnonzero(missing[layer])
        sizes = self._sizes[layer, experts]
        experts = experts[np.cumsum(sizes) - sizes < _BATCH_BYTES]
        try:
            caches[layer].load(experts.tolist())
            self._store.check_files()  # only a check after the read vouches for it
        except RuntimeError:
            for expert in experts.tolist():
                caches[layer].evict(expert)
            raise
        with self._changed:
            self.resident[layer, experts] = True
        return True
