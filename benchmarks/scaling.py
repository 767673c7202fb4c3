"""What a second node gains on two cores: replicas in prefill, and a split by width in decode."""

import argparse
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from attention_service.backends.native import NativeBackend
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.fleet.fleet import Fleet
from attention_service.models import load_model
from attention_service.runner.graph_runner import GraphRunner
from benchmarks.support.services import await_warm, fleet_of, service, summary
from moesplit.arrays import Floats, Ints
from moesplit.bench.cases import CASES
from moesplit.bench.stopwatch import Stopwatch
from moesplit.client import InferenceClient
from moesplit.config.groups import FleetConfig
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint

_ONE_CORE_EACH = [["taskset", "-c", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[:2]]


class _Timed:
    """Counts all the time from a send to its sums: cutting, the hops, the experts and adding up."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.seconds = fleet, 0.0

    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> "_Timed":
        self.seconds -= time.perf_counter()
        self._pending = self.fleet.send(layer, hidden, ids, weights)
        return self

    def receive(self, sums: Floats) -> None:
        self._pending.receive(sums)
        self.seconds += time.perf_counter()


def _report(title: str, unit: str, figures: dict[str, list[float]]) -> None:
    print(f"{title}, in {unit}")
    for name, values in figures.items():
        print(f"  {name:<32}{summary(values, 0)}")


def prefill(checkpoint: Checkpoint, rounds: int) -> None:
    rng, limits = np.random.default_rng(0), Limits(16)
    vocabulary = len(checkpoint.get_list("tokenizer.ggml.tokens", str))
    layouts = {
        "one one-core node": (_ONE_CORE_EACH[:1], FleetConfig()),
        "two, --replicas 2": (_ONE_CORE_EACH, FleetConfig(replicas=2)),
        "two, --replicas 1": (_ONE_CORE_EACH, FleetConfig()),
    }
    figures: dict[str, list[float]] = {name: [] for name in layouts}
    with ExitStack() as cleanup:
        fleets = {n: cleanup.enter_context(fleet_of(checkpoint, *layouts[n])) for n in layouts}
        timed = _Timed(next(iter(fleets.values())))
        backend = NativeBackend(Cpu.start(), limits, checkpoint.size("embedding_length"))
        runner = GraphRunner(load_model(checkpoint, backend.ops), backend, timed)
        cleanup.enter_context(closing(runner))
        backend.adopt_thread()
        for _ in range(rounds + 1):
            ids = rng.integers(0, vocabulary, 512).tolist()
            for name, timed.fleet in fleets.items():
                timed.seconds = 0
                runner.step(StepBatch.pack([Chunk(ids, 0, range(16), 1)]))
                figures[name].append(timed.seconds * 1e3)
    _report(
        "Time in experts for 512 tokens", "ms", {n: values[1:] for n, values in figures.items()}
    )


def decode(model: Path, rounds: int) -> None:
    layouts: dict[str, tuple[Sequence[Sequence[str]], list[str]]] = {
        "one two-core node": ([()], []),
        "two one-core nodes, by width": (_ONE_CORE_EACH, ["--split", "width"]),
        "two, --replicas 2": (_ONE_CORE_EACH, ["--replicas", "2"]),
    }
    figures: dict[str, list[float]] = {name: [] for name in layouts}
    with ExitStack() as cleanup:
        stopwatches = {}
        for name, (wrappers, flags) in layouts.items():
            nodes = [
                cleanup.enter_context(service(["expert", model, "--name", index], wrapper))
                for index, wrapper in enumerate(wrappers)
            ]
            experts = ",".join(str(node.address) for node in nodes)
            front = service(["attention", model, "--device", "cpu", "--experts", experts, *flags])
            client = cleanup.enter_context(
                InferenceClient(str(cleanup.enter_context(front).address))
            )
            await_warm(client, len(nodes))
            stopwatches[name] = Stopwatch(client)
        for _ in range(rounds):
            for name, stopwatch in stopwatches.items():
                time.sleep(0.1)  # for the last one's threads to fall asleep
                figures[name].append(stopwatch.tokens_per_second(CASES["decode"]))
    _report("Decode, through Generate", "tokens/s", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    decode(arguments.model, arguments.rounds)  # first, since the other pins this thread
    prefill(Checkpoint.open_supported(arguments.model), arguments.rounds)


if __name__ == "__main__":
    main()
