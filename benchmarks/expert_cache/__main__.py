"""Replays Granite's routing through four caches, and estimates the experts' time for a token."""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from attention_service.memory.expert_memory import ExpertSizes
from benchmarks.accuracy import GRANITE
from benchmarks.expert_cache import policies
from benchmarks.expert_cache.routing import WARM_UP, record
from moesplit.arrays import Ints
from moesplit.host.tables import print_table
from moesplit.hub.resolve import resolve_model
from moesplit.weights.checkpoint import Checkpoint

SHARES = (0.1, 0.25, 0.4, 0.6)
OURS, SIMPLE = "ours", ("fixed list", "LRU")


@dataclass(frozen=True, slots=True)
class Rates:
    """In GB/s, but for the hop."""

    pcie: float = 25
    memory: float = 60
    device: float = 360
    hop_us: float = 30


@dataclass(frozen=True, slots=True)
class Outcome:
    hit_rate: float
    filled_bytes: float  # both for each token
    seconds: float


def estimate(replay: policies.Replay, sizes: ExpertSizes, rates: Rates) -> Outcome:
    """A layer takes as long as its hits or its misses, whichever are slower.

    A fill reads the host's memory too, and is charged in full, though some would run while the
    nodes are idle. All fills together also have to get through PCIe.
    """
    hits, filled = map(np.array, zip(*replay, strict=True))
    layer_gb = np.array(sizes.by_layer) / 1e9
    on_device = hits.sum(axis=2) * layer_gb / rates.device
    misses = (~hits).sum(axis=2)
    on_nodes = misses * layer_gb / rates.memory + (misses > 0) * rates.hop_us / 1e6
    filled_gb = filled.mean() / 1e9
    seconds = np.maximum(on_device, on_nodes).sum(axis=1).mean() + filled_gb / rates.memory
    return Outcome(hits.mean(), filled.mean(), max(seconds, filled_gb / rates.pcie))


def compare(
    traces: Mapping[str, Ints], sizes: ExpertSizes, rates: Rates
) -> Iterator[tuple[str, float, dict[str, Outcome]]]:
    """For each text and share of the experts, the outcome of each policy."""
    sample = traces[WARM_UP]
    replays = {
        OURS: policies.ours,
        "fixed list": partial(policies.fixed_list, sample=sample),
        "LRU": policies.least_recently_used,
        "best possible": policies.best_possible,
    }
    for text in (name for name in traces if name != WARM_UP):
        trace = np.concatenate([sample, traces[text]])
        for share in SHARES:
            outcomes = {}
            for name, replay in replays.items():
                tokens = replay(trace, sizes, int(share * sizes.total_bytes))  # type: ignore[operator]
                outcomes[name] = estimate(islice(tokens, len(sample), None), sizes, rates)
            yield text, share, outcomes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.expert_cache", description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE, help="a Granite, as `serve` takes it")
    parser.add_argument("--routing", type=Path, help="an .npz file that keeps it between runs")
    usual = Rates()
    parser.add_argument("--pcie", type=float, default=usual.pcie, help="GB/s")
    parser.add_argument("--memory", type=float, default=usual.memory, help="the nodes' GB/s")
    parser.add_argument("--device", type=float, default=usual.device, help="the GPU's GB/s")
    parser.add_argument("--hop", type=float, default=usual.hop_us, help="µs")
    arguments = parser.parse_args()
    rates = Rates(arguments.pcie, arguments.memory, arguments.device, arguments.hop)
    path = resolve_model(arguments.model)
    if arguments.routing and arguments.routing.exists():
        traces = dict(np.load(arguments.routing))
    else:
        traces = record(path)
        if arguments.routing:
            np.savez_compressed(arguments.routing, allow_pickle=False, **traces)

    print(", ".join(f"{name}: {len(trace)} tokens" for name, trace in traces.items()))
    print(f"{rates}\nHits, MB filled for each token, and estimated ms in the experts:\n")
    rows = []
    losses = 0
    for text, share, outcomes in compare(traces, ExpertSizes.of(Checkpoint(path)), rates):
        cells = [
            f"{each.hit_rate:4.0%} {each.filled_bytes / 1e6:5.1f} {each.seconds * 1e3:5.2f}"
            for each in outcomes.values()
        ]
        rows.append([text, f"{share:.0%}", *cells])
        losses += any(outcomes[name].seconds < outcomes[OURS].seconds for name in SIMPLE)
    print_table(["text", "cache", *outcomes], rows)
    print(f"\nA simple policy is faster than ours in {losses} of {len(rows)} cases.")
    return int(losses > 0)


if __name__ == "__main__":
    raise SystemExit(main())
