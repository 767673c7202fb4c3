"""Decode with the prediction block at simulated acceptance, prefill with it, and checking guesses.

The model is `benchmarks.models.qwen qwen35moe-mtp`. Three attention services share one node.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import mean, median

import numpy as np

from attention_service.backends.base import Pending
from attention_service.backends.native import NativeDevice
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.fleet.fleet import Fleet
from attention_service.memory.sizing import expert_bytes
from attention_service.models import check_model
from attention_service.runner.loading import load
from benchmarks.support.services import service, summary
from moesplit.arrays import Floats, Ints
from moesplit.bench.cases import CASES
from moesplit.bench.stopwatch import Stopwatch
from moesplit.client import InferenceClient
from moesplit.errors import Unavailable
from moesplit.net.address import Address
from moesplit.weights.checkpoint import Checkpoint

_PROMPT, _TOKENS = list(range(300, 332)), 256
_RATES = 0.8, 0.0
_PLAIN = "--draft off"


def _decode(client: InferenceClient) -> tuple[float, list[int]]:
    responses = client.generate(_PROMPT, max_tokens=_TOKENS, temperature=1, seed=1, ignore_eos=True)
    arrivals = [(time.perf_counter(), token.id) for each in responses for token in each.tokens]
    speed = (len(arrivals) - 1) / (arrivals[-1][0] - arrivals[0][0])
    return speed, [token for _, token in arrivals]


def _attention(stack: ExitStack, arguments: list[object], wrapper: list[str]) -> InferenceClient:
    address = stack.enter_context(service(arguments, wrapper)).address
    client = stack.enter_context(InferenceClient(str(address)))
    while True:
        try:
            if client.is_serving():
                return client
        except Unavailable:
            pass
        time.sleep(0.2)


def _compare_services(model: Path, node: Address, rounds: int) -> None:
    arguments: list[object] = ["attention", model, "--experts", node, "--device=cpu"]
    with ExitStack() as stack, tempfile.NamedTemporaryFile("w") as file:
        clients = {_PLAIN: _attention(stack, [*arguments, *_PLAIN.split()], [])}
        _, answer = _decode(clients[_PLAIN])
        json.dump(_PROMPT + answer, file)
        file.flush()
        for rate in _RATES:
            module = "benchmarks.support.forced_acceptance"
            wrapper = [sys.executable, "-m", module, file.name, str(rate)]
            clients[f"{rate:.0%} simulated"] = _attention(stack, arguments, wrapper)
        stopwatches = {name: Stopwatch(client) for name, client in clients.items()}
        speeds: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        for _ in range(rounds):
            for name, client in clients.items():
                speed, tokens = _decode(client)
                if tokens != answer:
                    raise SystemExit(f"the answer differs with {name}")
                speeds["decode", name].append(speed)
            for name, stopwatch in stopwatches.items():
                speeds["prefill", name].append(stopwatch.tokens_per_second(CASES["prefill"]))
        for (case, name), each in speeds.items():
            multiple = median(np.divide(each, speeds[case, _PLAIN]))
            print(f"{case:<8}{name:<15}{summary(each)} {multiple:5.2f}x")
        for name, client in clients.items():
            _, block = client.status().activity.drafts
            print(f"{name}: {block.accepted_tokens} of {block.drafted_tokens} guesses were right")


class _Counter:
    """Passes exchanges on, and counts the distinct experts in them."""

    def __init__(self, fleet: Fleet) -> None:
        self.experts = 0
        self._fleet = fleet

    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> Pending:
        self.experts += len(np.unique(ids))
        return self._fleet.send(layer, hidden, ids, weights)


def _compare_steps(model: Path, node: Address, rounds: int) -> None:
    checkpoint = Checkpoint(model)
    dense_bytes = check_model(checkpoint).weight_bytes
    each_bytes = (
        expert_bytes(checkpoint) / len(checkpoint.moe_layers) / checkpoint.size("expert_count")
    )
    with closing(Fleet(checkpoint, [node])) as fleet:
        fleet.connect()
        runner = load(checkpoint, NativeDevice(None), Limits(2, states=8), fleet).runner
        counter = _Counter(fleet)
        runner.step(StepBatch.pack([Chunk(_PROMPT, 0, [0, 1], 1, 0, {len(_PROMPT) - 1: 1})]))
        seconds, experts_s, counts = (defaultdict[int, list[float]](list) for _ in range(3))
        for size in [1, 2, 3, 4] * 10 * rounds:
            ids = random.choices(range(300, 40_000), k=size)
            saves = {index: 2 + index for index in range(size)}
            batch = StepBatch.pack([Chunk(ids, len(_PROMPT), [0, 1], size, 1, saves)])
            runner.use_fleet(fleet)
            before_ns, began = fleet.spent_ns()[0], time.perf_counter()
            runner.step(batch)
            seconds[size].append(time.perf_counter() - began)
            experts_s[size].append((fleet.spent_ns()[0] - before_ns) / 1e9)
            counter.experts = 0
            runner.use_fleet(counter)
            runner.step(batch)
            counts[size].append(counter.experts)
    print("tokens  ms  in experts  distinct  time for a byte, over one token's: experts, step")
    for size, times in seconds.items():
        read = {n: mean(counts[n]) * each_bytes for n in (1, size)}
        in_experts = median(experts_s[size]) / median(experts_s[1]) * read[1] / read[size]
        in_step = (
            median(times)
            / median(seconds[1])
            * (dense_bytes + read[1])
            / (dense_bytes + read[size])
        )
        print(
            f"{size:>6}{1e3 * median(times):>6.1f}{1e3 * median(experts_s[size]):>10.1f}"
            f"{mean(counts[size]):>10.0f}{in_experts:>8.2f}{in_step:>6.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["services", "steps"])
    arguments = parser.parse_args()
    with service(["expert", arguments.model]) as node:
        if arguments.only != "steps":
            _compare_services(arguments.model, node.address, arguments.rounds)
        if arguments.only != "services":
            _compare_steps(arguments.model, node.address, arguments.rounds)


if __name__ == "__main__":
    main()
