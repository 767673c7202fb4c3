"""One token's round trip to a node on a unix socket, less the node's compute time."""

import argparse
import socket
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import closing
from itertools import cycle
from pathlib import Path

import numpy as np

from attention_service.fleet.fleet import Fleet
from benchmarks.support.services import one_node
from moesplit._kernels import Interrupt, StepProgram
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint


def hops_us(fleet: Fleet, checkpoint: Checkpoint, count: int) -> list[float]:
    """Takes each layer in turn with random experts, so that caches are as cold as in decode."""
    rng, [node] = np.random.default_rng(), fleet.nodes
    layers, experts = checkpoint.moe_layers, checkpoint.size("expert_count")
    top_k = checkpoint.size("expert_used_count")
    hidden = rng.standard_normal((1, checkpoint.size("embedding_length")), np.float32)
    weights, sums = np.full((1, top_k), 1 / top_k, np.float32), np.empty_like(hidden)
    choices = [rng.permutation(experts)[None, :top_k].astype(np.int32) for _ in range(count)]
    ids, programs = np.empty((1, top_k), np.int32), [StepProgram() for _ in layers]
    for layer, program in zip(layers, programs, strict=True):
        program.add_send(layer, hidden, ids, weights, False)
        program.add_receive(sums)
    arguments = fleet.dispatcher, 1, 1, Interrupt(), lambda: None
    hops = []
    for program, chosen in zip(cycle(programs), choices):
        ids[:] = chosen
        computed_ns, started_ns = node.timings.compute_ns, time.perf_counter_ns()
        program.run(*arguments)
        taken_ns = time.perf_counter_ns() - started_ns
        hops.append((taken_ns - (node.timings.compute_ns - computed_ns)) / 1000)
    return hops


def bare_round_trips_us(size: int, count: int) -> list[float]:
    """The least that a hop can take: so many bytes to a process on this core, and back."""
    ours, theirs = socket.socketpair()
    message, times = bytearray(size), []
    with ours, theirs, subprocess.Popen(["cat"], stdin=theirs.fileno(), stdout=theirs.fileno()):
        for _ in range(count):
            started_ns = time.perf_counter_ns()
            ours.sendall(message)
            ours.recv_into(message, size, socket.MSG_WAITALL)
            times.append((time.perf_counter_ns() - started_ns) / 1000)
        ours.shutdown(socket.SHUT_WR)
    return times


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
        results: defaultdict[str, list[float]] = defaultdict(list)
        size = 4 * checkpoint.size("embedding_length")
        for _ in range(5):
            results["thin ends"] += hops_us(thin, checkpoint, 1000)
            results["grpcio at both ends"] += hops_us(grpcio, checkpoint, 1000)
            results["the bare socket"] += bare_round_trips_us(size, 1000)
    for name, hops in results.items():
        tail = statistics.quantiles(hops, n=100)[-1]
        print(f"{name}: median {statistics.median(hops):.0f} µs, 99th percentile {tail:.0f} µs")


if __name__ == "__main__":
    main()
