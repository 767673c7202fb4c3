"""The histograms of what a client waits for."""

from collections.abc import Iterator

from prometheus_client import Histogram
from prometheus_client.core import Metric

_WAITS_S = (0.01, 0.03, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_GAPS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


class Latencies:
    def __init__(self, prefix: str) -> None:
        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"{prefix}_{name}_seconds", meaning, buckets=buckets, registry=None)

        self.queue = histogram("queue", "A request's wait for its first step", _WAITS_S)
        self.first_token = histogram("first_token", "From its arrival to that token", _WAITS_S)
        self.token_gap = histogram("token_gap", "Between two tokens of one choice", _GAPS_S)

    def collect(self) -> Iterator[Metric]:
        for histogram in self.queue, self.first_token, self.token_gap:
            yield from histogram.collect()
