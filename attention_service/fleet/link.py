"""The Exchange call to one node, as the engine's thread uses it."""

import threading
import time
from collections import deque
from statistics import median

from moesplit import exchange
from moesplit.errors import MoesplitError
from moesplit.exchange_call import ExchangeCall

_WAITED_NS = 20_000  # a reply that is read faster than this was there already


class Lost(Exception):
    """The node gave no answer, and the work must go to another."""


class Link:
    """Once broken it stays so, and the node gets a new one."""

    def __init__(self, call: ExchangeCall, compact: bool, timings: "Timings") -> None:
        self.compact = compact
        self.problem: str | None = None
        self.compute_ns = 0  # of the last reply
        self.pace = 1.0  # how much faster than its weight says it has lately been
        self.sent_at_ns = 0  # while a reply is owed
        self._call, self._timings = call, timings
        self._in_use = threading.Lock()  # so that the socket is not closed under the engine

    def send(self, request: exchange.Request) -> None:
        """A failure is left for `receive` to report."""
        self.sent_at_ns = time.perf_counter_ns()
        with self._in_use:
            try:
                if not self.problem:
                    self._call.send(exchange.encode_request(request))
            except OSError as error:
                self.problem = self.problem or f"was lost ({error})"

    def receive(self, sum_bytes: int) -> memoryview:
        """The sums, which are valid until the next `send`. Raises Lost."""
        asked_at_ns, sent_at_ns = time.perf_counter_ns(), self.sent_at_ns
        with self._in_use:
            try:
                if self.problem:
                    raise Lost
                sums, compute_ns = exchange.decode_response(self._call.receive(), sum_bytes)
            except OSError as error:
                self.problem = self.problem or f"was lost ({error})"
                raise Lost from None
            except MoesplitError as error:  # out of memory, say: another node may do better
                self.problem = f"failed: {error}"
                raise Lost from None
            finally:
                self.sent_at_ns = 0
        timings, now_ns = self._timings, time.perf_counter_ns()
        self.compute_ns = compute_ns
        timings.exchanges += 1
        timings.compute_ns += compute_ns
        if now_ns - asked_at_ns > _WAITED_NS or not timings.recent:
            timings.recent.append((compute_ns, now_ns - sent_at_ns - compute_ns))
        return sums

    def has_hung_up(self) -> bool:
        return self._call.has_hung_up()

    def close(self, problem: str) -> None:
        """Also wakes an exchange that is waiting."""
        self.problem = self.problem or problem
        self._call.interrupt()
        with self._in_use:
            self._call.close()


class Timings:
    """Of a node's exchanges, over all its links."""

    def __init__(self) -> None:
        self.exchanges = self.compute_ns = 0
        self.recent: deque[tuple[int, int]] = deque(maxlen=256)  # computing, and the rest

    def medians_us(self) -> tuple[float, float]:
        compute, hop = zip(*self.recent.copy() or [(0, 0)], strict=True)
        return median(compute) / 1e3, median(hop) / 1e3
