"""The Exchange call to one node. The engine's thread uses it from native code (kernels/fleet/)."""

import time
from statistics import median

from moesplit import _kernels
from moesplit.net.exchange_call import ExchangeCall
from moesplit.net.http2.calls import ThinCall


class Timings(_kernels.Timings):
    """Of a node's exchanges, over all its links."""

    def medians_us(self) -> tuple[float, float]:
        """Of computing, and of the hop."""
        compute, hop = zip(*self.recent or [(0, 0)], strict=True)
        return median(compute) / 1e3, median(hop) / 1e3


class Link(_kernels.Link):
    """Once broken it stays so, and the node gets a new one."""

    def __init__(self, call: ExchangeCall, compact: bool, timings: Timings) -> None:
        super().__init__(compact, timings)
        self.call = call
        if isinstance(call, ThinCall):
            self.use_stream(call.connection, call.stream)
        self._data_bytes = 0
        self._data_moved_at = 0.0

    def stalled_s(self) -> float:
        """How long it has kept the engine waiting without carrying data. One thread asks, often."""
        now = time.monotonic()
        if isinstance(self.call, ThinCall) and self.call.connection.data_bytes != self._data_bytes:
            self._data_bytes = self.call.connection.data_bytes
            self._data_moved_at = now
        return min(self.blocked_s, now - self._data_moved_at)

    def has_hung_up(self) -> bool:
        return self.call.has_hung_up()

    def close(self, problem: str) -> None:
        """Also wakes an exchange that is waiting."""
        self.mark_broken(problem)
        self.call.interrupt()
        self.await_unused()
        self.call.close()
