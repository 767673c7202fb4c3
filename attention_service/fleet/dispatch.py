"""Sends one layer's work to the nodes, adds up their replies, and sends again what is lost."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import geometric_mean
from time import perf_counter_ns

import numpy as np

from attention_service.fleet.link import Link, Lost
from attention_service.fleet.routes import Routes, Table
from attention_service.scheduling.costs import ENOUGH_TOKENS
from moesplit import _kernels, budget
from moesplit.arrays import Floats, Ints, bytes_of
from moesplit.errors import Unavailable
from moesplit.exchange import BF16, F32, F64, INT8_BLOCKS, Request

_SPARE_ATTEMPTS = 4  # beyond one for each node


class Uncovered(Unavailable):
    """Some expert has no node at the moment. The step can be run again when it has."""


@dataclass(slots=True)
class _Piece:
    """One message."""

    link: Link
    rows: Ints  # ascending
    ids: Ints  # of those rows, with -1 where another piece has the expert
    whole: bool  # no other piece has a part of these rows
    sum_dtype: int
    strip: tuple[int, int] = (0, 1)


def _selector(rows: Ints) -> slice | Ints:
    """A slice where that will do, since it copies nothing."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first + 1 == len(rows) else rows


def _adjust_paces(links: list[Link]) -> None:
    """Moves tokens towards the nodes that finished first, since other work may slow a machine."""
    usual_ns = geometric_mean([link.compute_ns + 1 for link in links])
    for link in links:
        link.pace = min(2.0, max(0.5, link.pace * (usual_ns / (link.compute_ns + 1)) ** 0.5))


class Dispatcher:
    """For the engine's thread. The arrays given to `send` must stay as they are until `collect`."""

    def __init__(self, hidden_size: int, routes: Routes, reroute: Callable[[], None]) -> None:
        """`reroute` replaces `routes`, leaving out links that are broken."""
        self.routes, self._reroute = routes, reroute
        self.exchanges = 0
        # Nodes work side by side, so only the slowest in each exchange counts as the experts' time.
        # The hop is what else `send` and `collect` took; a shared expert runs between the two.
        self._experts_ns = self._hop_ns = self._sending_ns = 0
        self._row_bytes = {
            kind: _kernels.row_bytes(kind, hidden_size) for kind in (F32, F64, BF16, INT8_BLOCKS)
        }
        self._most_rows = {
            kind: min(_kernels.MAX_TOKENS, budget.PIECE_BYTES // size)
            for kind, size in self._row_bytes.items()
        }
        self._sole: Link | None = None
        self._flying: deque[_Piece] = deque()  # at most one for each link
        self._queued: dict[Link, deque[_Piece]] = {}  # has the links with one flying
        self._racing: list[Link] = []  # those among which the tokens were divided
        self._partial = _kernels.PartialSums()
        self._packed: np.ndarray | None = None

    def spent_ns(self) -> tuple[int, int]:
        """On the experts and on the hop, in all the exchanges that were answered."""
        return self._experts_ns, self._hop_ns

    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> "Dispatcher":
        began_ns = perf_counter_ns()
        self._layer, self._hidden, self._ids, self._weights = layer, hidden, ids, weights
        self._packed, routes = None, self.routes
        self.exchanges += 1
        if routes.problem:
            raise Uncovered(routes.problem)
        # One node that does it all is the usual case, and every call here shows in the hop.
        sole = None if routes.strips else routes.table(layer).sole
        if sole and not sole.compact and len(hidden) <= self._most_rows[F32]:
            self._sole = sole
            sole.send(
                Request(layer, ids.shape[1], bytes_of(ids), bytes_of(weights), bytes_of(hidden))
            )
        else:
            self._launch(self._pieces(routes, np.arange(len(ids), dtype=np.int32), ids, True))
        self._sending_ns = perf_counter_ns() - began_ns
        return self

    def receive(self, sums: Floats) -> None:
        """Raises Unavailable, with no reply left owing."""
        began_ns, self._losses = perf_counter_ns(), 0
        if sole := self._sole:
            self._sole = None
            try:
                bytes_of(sums)[:] = sole.receive(sums.nbytes)
                experts_ns = sole.compute_ns
            except Lost:
                rows = np.arange(len(sums), dtype=np.int32)
                self._send_again([_Piece(sole, rows, self._ids, True, F32)])
                experts_ns = self._gather(sums)
        else:
            experts_ns = self._gather(sums)
        self._experts_ns += experts_ns
        if (hop_ns := self._sending_ns + perf_counter_ns() - began_ns - experts_ns) > 0:
            self._hop_ns += hop_ns

    def _gather(self, sums: Floats) -> int:
        """Adds up the pieces. Returns the longest that one node computed for, in nanoseconds."""
        failure = None
        computed_ns: dict[Link, int] = {}
        self._partial.start(*sums.shape)
        while self._flying:
            piece = self._flying.popleft()
            try:
                reply = piece.link.receive(len(piece.rows) * self._row_bytes[piece.sum_dtype])
            except Lost:
                lost = [piece, *self._queued.pop(piece.link)]
                try:
                    if not failure:
                        self._send_again(lost)
                except Unavailable as error:
                    failure = error
                continue
            computed_ns[piece.link] = computed_ns.get(piece.link, 0) + piece.link.compute_ns
            if piece.whole and piece.sum_dtype == F32:
                sums[_selector(piece.rows)] = np.frombuffer(reply, np.float32).reshape(
                    len(piece.rows), -1
                )
            else:
                self._partial.add(piece.rows, reply, piece.sum_dtype)
            if (waiting := self._queued[piece.link]) and not failure:
                self._fly(waiting.popleft())
            else:
                del self._queued[piece.link]
        if failure:
            raise failure
        self._partial.finish(sums)
        racing, self._racing = self._racing, []
        if len(racing) > 1 and not self._losses:
            _adjust_paces(racing)
        return max(computed_ns.values()) if computed_ns else 0

    def _send_again(self, lost: list[_Piece]) -> None:
        self._reroute()
        routes, self._losses = self.routes, self._losses + 1
        if routes.problem:
            raise Uncovered(routes.problem)
        if self._losses > _SPARE_ATTEMPTS + len(routes.strips or routes.table(self._layer).links):
            raise Unavailable(
                f"node after node fails in layer {self._layer}; the last {lost[0].link.problem}"
            )
        for piece in lost:
            if not routes.strips:
                self._launch(self._pieces(routes, piece.rows, piece.ids, piece.whole))
            elif piece.strip[1] == len(routes.strips):
                self._launch(
                    self._cut(
                        routes.strips[piece.strip[0]], piece.rows, piece.ids, False, piece.strip
                    )
                )
            else:
                raise Uncovered("the split by width changed during the exchange")

    def _pieces(self, routes: Routes, rows: Ints, ids: Ints, whole: bool) -> list[_Piece]:
        if count := len(routes.strips):
            return [
                p
                for index, link in enumerate(routes.strips)
                for p in self._cut(link, rows, ids, False, (index, count))
            ]
        table = routes.table(self._layer)
        enough = ids.size >= ENOUGH_TOKENS * len(table.whole) * len(table.first)
        if table.sole or (table.whole and whole and enough):
            return self._by_tokens(table, rows, ids, whole)
        owners = np.where(ids < 0, -1, table.owners(ids)[ids])
        nodes = (
            set(owners.ravel().tolist()) - {-1}
            if ids.size <= 64
            else np.unique(owners[owners >= 0]).tolist()
        )
        pieces = []
        for node in sorted(nodes):
            mine = owners == node
            used, own_ids = mine.any(axis=1), np.where(mine, ids, np.int32(-1))
            pieces += self._cut(
                table.links[node], rows[used], own_ids[used], whole and len(nodes) == 1
            )
        return pieces

    def _by_tokens(self, table: Table, rows: Ints, ids: Ints, whole: bool) -> list[_Piece]:
        """Where each node has every expert, this sends a token to one node only."""
        self._racing = [table.links[node] for node in table.whole]
        ends = list(accumulate(table.weights[n] * table.links[n].pace for n in table.whole))
        edges = pairwise([0, *(round(len(rows) * end / ends[-1]) for end in ends)])
        return [
            piece
            for node, (first, end) in zip(table.whole, edges, strict=True)
            for piece in self._cut(table.links[node], rows[first:end], ids[first:end], whole)
        ]

    def _cut(
        self, link: Link, rows: Ints, ids: Ints, whole: bool, strip: tuple[int, int] = (0, 1)
    ) -> list[_Piece]:
        # Only f64 makes a sum of parts independent of who had which expert. Strips are fixed.
        sum_dtype = BF16 if link.compact else F32 if whole or strip[1] > 1 else F64
        most = self._most_rows[sum_dtype]
        if 0 < len(rows) <= most:
            return [_Piece(link, rows, ids, whole, sum_dtype, strip)]
        return [
            _Piece(
                link, rows[first : first + most], ids[first : first + most], whole, sum_dtype, strip
            )
            for first in range(0, len(rows), most)
        ]

    def _launch(self, pieces: list[_Piece]) -> None:
        # The first node last: on this host it shares our core, and takes it as soon as it has work.
        for piece in reversed(pieces):
            if piece.link in self._queued:
                self._queued[piece.link].append(piece)
            else:
                self._queued[piece.link] = deque()
                self._fly(piece)

    def _fly(self, piece: _Piece) -> None:
        compact, weights = piece.link.compact, self._weights
        states = self._packed_states() if compact else self._hidden
        if len(piece.rows) < len(states):
            rows = _selector(piece.rows)
            states, weights = states[rows], weights[rows]
        tensors = bytes_of(piece.ids), bytes_of(weights), bytes_of(states)
        dtypes = INT8_BLOCKS if compact else F32, piece.sum_dtype
        piece.link.send(Request(self._layer, piece.ids.shape[1], *tensors, *dtypes, *piece.strip))
        self._flying.append(piece)

    def _packed_states(self) -> np.ndarray:
        if self._packed is None:
            self._packed = np.empty((len(self._hidden), self._row_bytes[INT8_BLOCKS]), np.uint8)
            _kernels.pack_blocks(self._hidden, self._hidden.shape[1], self._packed)
        return self._packed
