"""The share of its time that a node computes, from the counter in its heartbeats."""

import time

from moesplit.v1 import experts_pb2 as pb

_WINDOW_S = 1.0


class Utilisation:
    def __init__(self) -> None:
        self.share = 0.0
        self._busy_ns: int | None = None  # the counter, at the start of the window
        self._window_started_at = 0.0
        self._last_busy_at = 0.0

    @property
    def idle_s(self) -> float:
        """Since the node last said that it was computing."""
        return time.monotonic() - self._last_busy_at

    def observe(self, heartbeat: pb.PrepareResponse) -> None:
        now = time.monotonic()
        if heartbeat.busy:
            self._last_busy_at = now
        elapsed_s = now - self._window_started_at
        if self._busy_ns is not None and elapsed_s <= _WINDOW_S:
            return
        busy_s = 0.0 if self._busy_ns is None else (heartbeat.busy_ns - self._busy_ns) / 1e9
        in_one_long_exchange = heartbeat.busy and heartbeat.busy_ns and not busy_s
        self.share = 1.0 if in_one_long_exchange else min(1.0, max(0.0, busy_s / elapsed_s))
        self._busy_ns = heartbeat.busy_ns
        self._window_started_at = now
