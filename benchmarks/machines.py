"""Attention on one core and its nodes on another, in two network namespaces. Needs root."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.support.network import Host, two_hosts
from benchmarks.support.services import await_warm, service, summary
from benchmarks.support.slow_link import slow_link
from moesplit.bench.cases import CASES, Case
from moesplit.bench.stopwatch import Stopwatch
from moesplit.client import InferenceClient
from moesplit.net.address import Address
from moesplit.v1.inference_pb2 import Token

_CORES = [["taskset", "-c", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[:2]]
_RESTORED_TOKENS = 16_000
_WEIGHTS = (2, 2.5, 3, 4)  # of the faster node, to try by hand


class Bench:
    def __init__(self, model: Path, near: Host, far: Host, rounds: int) -> None:
        self.model = model
        self.near = near
        self.far = far
        self.rounds = rounds
        self.cleanup = ExitStack()
        self._ports = count(50100)

    def address(self, host: Host) -> Address:
        return Address(host.address, next(self._ports))

    def node(self, *arguments: object, core: int = 1) -> Address:
        wrapper = [*self.far.wrapper, *_CORES[core]]
        started = service(["expert", *arguments], wrapper, self.address(self.far))
        return self.cleanup.enter_context(started).address

    @contextmanager
    def attention(
        self, nodes: Sequence[Address], *flags: object, listen: Address | None = None
    ) -> Iterator[InferenceClient]:
        listed = ",".join(map(str, nodes))
        arguments = ["attention", self.model, "--device=cpu", "--experts", listed, *flags]
        with (
            service(arguments, _CORES[0], listen) as process,
            InferenceClient(str(process.address)) as client,
        ):
            await_warm(client, len(nodes))
            yield client

    def stopwatch(self, nodes: Sequence[Address], *flags: object) -> Stopwatch:
        return Stopwatch(self.cleanup.enter_context(self.attention(nodes, *flags)))

    def compare(self, case: Case, stopwatches: Mapping[str, Stopwatch]) -> None:
        """In turns."""
        rounds = [[each.round(case) for each in stopwatches.values()] for _ in range(self.rounds)]
        print(f"{case.description}, in tokens/s")
        for name, own in zip(stopwatches, zip(*rounds, strict=True), strict=True):
            parts = [
                median(getattr(r, part) for r in own) for part in ("device_s", "experts_s", "hop_s")
            ]
            split = "attention {:.2f} s, experts {:.2f} s, hop {:.2f} s".format(*parts)
            print(f"  {name:<24}{summary([r.tokens_per_s for r in own])}   {split}", flush=True)


def _answer(client: InferenceClient, prompt: list[int], tokens: int) -> list[Token]:
    responses = client.generate(prompt, max_tokens=tokens, seed=1, top_logprobs=5, ignore_eos=True)
    return [token for response in responses for token in response.tokens]


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


def fetch(bench: Bench) -> None:
    prompt = list(range(1000, 1100))
    with bench.attention([bench.node(bench.model)], "--wire=exact") as client:
        expected = _answer(client, prompt, 32)
    source = bench.address(bench.near)
    folders = [Path(bench.cleanup.enter_context(tempfile.TemporaryDirectory())) for _ in range(4)]
    nodes = [bench.node("--from", source, "--cache-dir", folder) for folder in folders]
    started_at = time.monotonic()
    with bench.attention(nodes, "--wire=exact", listen=source) as client:
        print(f"Four nodes without the file are warm after {time.monotonic() - started_at:.1f} s")
        print(f"  the same bits: {_answer(client, prompt, 32) == expected}")
        share = sum(node.held_bytes for node in client.status().nodes) / len(nodes)
    print("  stored, of a share:", *(f"{_bytes_in(folder) / share:.3f}" for folder in folders))


def overlap(bench: Bench) -> None:
    nodes = [bench.node(bench.model)]
    stopwatches = {when: bench.stopwatch(nodes, "--overlap", when) for when in ("never", "auto")}
    for name in "long", "batch32", "decode":
        bench.compare(CASES[name], stopwatches)


def gigabit(bench: Bench) -> None:
    bench.cleanup.enter_context(slow_link(bench.near, bench.far, 1e9, 0.5e-3))
    print("At 1 Gbit/s, with 0.5 ms of delay each way")
    overlap(bench)


def replicas(bench: Bench) -> None:
    stopwatches = {}
    for name, nodes, copies in ("one node", 1, 1), ("two nodes", 2, 1), ("two replicas", 2, 2):
        fleet = [bench.node(bench.model) for _ in range(nodes)]
        stopwatches[name] = bench.stopwatch(fleet, "--replicas", copies)
    bench.compare(CASES["decode"], stopwatches)


def unequal(bench: Bench) -> None:
    """Two busy loops leave one node a third of its core. The other takes turns with attention."""
    for _ in range(2):
        loop = subprocess.Popen([*_CORES[1], sys.executable, "-c", "while True: pass"])
        bench.cleanup.enter_context(loop)
        bench.cleanup.callback(loop.kill)
    weights = {"measured": ([], []), "1 to 1": (["--weight", 1], ["--weight", 1])}
    weights |= {f"{weight} to 1": (["--weight", weight], ["--weight", 1]) for weight in _WEIGHTS}
    stopwatches = {}
    for name, (fast, slow) in weights.items():
        nodes = [bench.node(bench.model, *fast, core=0), bench.node(bench.model, *slow)]
        client = bench.cleanup.enter_context(bench.attention(nodes, "--overlap=never"))
        stopwatches[name] = Stopwatch(client)
        for _ in range(12 if name == "measured" else 1):
            stopwatches[name].tokens_per_second(CASES["prefill"])
        print(f"{name}: weights", *(node.weight for node in client.status().nodes))
    bench.compare(CASES["prefill"], stopwatches)


def restart(bench: Bench) -> None:
    """The second start follows a SIGKILL, and finds none of the entries in the page cache."""
    nodes = [bench.node(bench.model)]
    folder = bench.cleanup.enter_context(tempfile.TemporaryDirectory())
    prompt = random.Random(0).choices(range(1000, 40_000), k=_RESTORED_TOKENS)
    answers = []
    for name in "cold", "after a restart":
        with bench.attention(nodes, "--cache-dir", folder) as client:
            started_at = time.monotonic()
            answers.append(_answer(client, prompt, 1))
            print(f"First token, {name}: {time.monotonic() - started_at:.2f} s", flush=True)
            answers[-1] += _answer(client, prompt, 16)
        os.sync()
        for path in Path(folder).rglob("*.entry"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    print(f"  the same bits: {answers[0] == answers[1]}; {_bytes_in(Path(folder)) / 1e6:.0f} MB")


PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__: part for part in (fetch, overlap, gigabit, replicas, unequal, restart)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with two_hosts() as hosts:
        if hosts is None:
            raise SystemExit("cannot make network namespaces; run this as root")
        hosts[0].enter()
        bench = Bench(arguments.model, *hosts, arguments.rounds)
        for name in arguments.parts:
            with bench.cleanup:
                PARTS[name](bench)


if __name__ == "__main__":
    main()
