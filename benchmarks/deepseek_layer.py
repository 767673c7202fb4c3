"""One MoE layer of DeepSeek-V3's shape in random Q4_K, in turns with llama.cpp's library.

In a model's last layer both engines skip the tokens that need no logits. So that this layer does
all its work, every token asks for logits, of a vocabulary too small to matter. Generate cannot ask
that, so moesplit runs as the graph runner and a real expert node.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeAlias

import numpy as np

from attention_service.backends.native import NativeBackend
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import load_model
from attention_service.runner.graph_runner import GraphRunner
from benchmarks.models.deepseek import write_model
from benchmarks.speed import Rounds
from benchmarks.support.llama_cpp_peer import LlamaCpp, Token
from benchmarks.support.services import one_node
from moesplit._kernels import PAGE_TOKENS
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint

_CHUNK, _LONG, _STEPS = 512, 4096, 64

# Runs tokens of one sequence from a position on. Position 0 starts afresh.
Engine: TypeAlias = Callable[[list[int], int], object]


def llama_cpp(path: Path, threads: int, flash: bool) -> Engine:
    engine = LlamaCpp(str(path), threads, flash)

    def step(ids: list[int], start: int) -> None:
        if start == 0:
            engine.forget()
        engine.run([Token(token_id, position) for position, token_id in enumerate(ids, start)])

    return step


def measure(step: Engine, vocabulary: int, long: bool, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)

    def speed(start: int, tokens: int, size: int) -> float:
        ids, began = rng.integers(0, vocabulary, tokens).tolist(), time.perf_counter()
        for first in range(0, tokens, size):
            step(ids[first : first + size], start + first)
        return tokens / (time.perf_counter() - began)

    speeds = {"prefill": speed(0, _CHUNK, _CHUNK)}
    speed(0, 16, 16)
    speeds["decode"] = speed(16, _STEPS, 1)
    if long:
        speeds |= {"long": speed(0, _LONG, _CHUNK), "deep": speed(_LONG, _STEPS, 1)}
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="written if it does not exist; 6.5 GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long", action="store_true", help="also time 4,096 tokens, and beyond")
    parser.add_argument("--no-flash", action="store_true", help="for llama.cpp")
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    arguments, vocabulary, rounds = parser.parse_args(), 1024, Rounds()
    if not arguments.model.exists():
        write_model(arguments.model, vocabulary)
    checkpoint = Checkpoint.open_supported(arguments.model)
    limits, cpu = Limits((_LONG + _STEPS) // PAGE_TOKENS, _CHUNK, outputs=_CHUNK), Cpu.start()
    backend = NativeBackend(cpu, limits, checkpoint.size("embedding_length"))
    with (
        one_node(checkpoint) as fleet,
        closing(GraphRunner(load_model(checkpoint, backend.ops), backend, fleet)) as runner,
        # Pinning the main thread would also pin llama.cpp's.
        ThreadPoolExecutor(1, initializer=backend.adopt_thread) as pinned,
    ):

        def ours(ids: list[int], start: int) -> None:
            runner.step(StepBatch.pack([Chunk(ids, start, range(limits.pages), len(ids))]))

        theirs = (
            None
            if arguments.alone
            else llama_cpp(arguments.model, cpu.threads, not arguments.no_flash)
        )
        for turn in range(arguments.rounds + 1):  # the first warms up
            settings = vocabulary, arguments.long and turn > 0, turn
            results = [(rounds.ours, pinned.submit(measure, ours, *settings).result())]
            time.sleep(0.5)  # so that the other's threads are asleep
            if theirs:
                results.append((rounds.theirs["llama.cpp"], measure(theirs, *settings)))
                time.sleep(0.5)
            for record, speeds in results * (turn > 0):
                for case, speed in speeds.items():
                    record[case].append(speed)
    for case in rounds.ours:
        print(rounds.compare(case))


if __name__ == "__main__":
    main()
