"""One token's round trip to a node on a unix socket, less the node's compute time."""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from attention_service.fleet.fleet import Fleet
from benchmarks.running import one_node
from moesplit.checkpoint import Checkpoint
from moesplit.cpu import Cpu


def hops_us(fleet: Fleet, checkpoint: Checkpoint, count: int) -> list[float]:
    """Takes each layer in turn with random experts, so that caches are as cold as in decode."""
    rng, [node] = np.random.default_rng(), fleet.nodes
    layers, experts = checkpoint.moe_layers, checkpoint.size("expert_count")
    top_k = checkpoint.size("expert_used_count")
    hidden = rng.standard_normal((1, checkpoint.size("embedding_length")), np.float32)
    weights, sums = np.full((1, top_k), 1 / top_k, np.float32), np.empty_like(hidden)
    choices = [rng.permutation(experts)[None, :top_k].astype(np.int32) for _ in range(count)]
    hops = []
    for index, ids in enumerate(choices):
        computed_ns, start_ns = node.timings.compute_ns, time.perf_counter_ns()
        fleet.send(layers[index % len(layers)], hidden, ids, weights).receive(sums)
        hops.append(
            (time.perf_counter_ns() - start_ns - (node.timings.compute_ns - computed_ns)) / 1000
        )
    return hops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    checkpoint = Checkpoint.open_supported(parser.parse_args().model)
    with (
        one_node(checkpoint) as thin,
        closing(Fleet(checkpoint, [thin.nodes[0].address])) as grpcio,
    ):
        Path(f"{thin.nodes[0].address.path}.stream").unlink()  # so the second falls back to grpcio
        grpcio.connect()
        Cpu.start().adopt_thread()
        results: dict[str, list[float]] = {"thin ends": [], "grpcio at both ends": []}
        for _ in range(5):
            for fleet, hops in zip((thin, grpcio), results.values(), strict=True):
                hops += hops_us(fleet, checkpoint, 1000)
    for name, hops in results.items():
        tail = statistics.quantiles(hops, n=100)[-1]
        print(f"{name}: median {statistics.median(hops):.0f} µs, 99th percentile {tail:.0f} µs")


if __name__ == "__main__":
    main()
