"""Tokens per second through Generate, with all services running, in turns with other engines."""

import argparse
import json
import shlex
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TypeAlias

from benchmarks.support.services import all_services, summary
from moesplit.bench.cases import CASES, Case
from moesplit.bench.roofline import Roofline, Workload
from moesplit.bench.stopwatch import Stopwatch
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint

PEER_HELP = "run as `PEER MODEL --cases A,B`; prints {case: tokens per second} as JSON. Repeatable"

_Speeds: TypeAlias = defaultdict[str, list[float]]  # by case


@dataclass(frozen=True, slots=True)
class Rounds:
    ours: _Speeds = field(default_factory=lambda: defaultdict(list))
    theirs: defaultdict[str, _Speeds] = field(  # by peer
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    roofline: list[Roofline] = field(default_factory=list)

    def compare(self, case: str) -> str:
        ours = self.ours[case]
        line = summary(ours)
        for speeds in self.theirs.values():
            if theirs := speeds[case]:
                line += f"  peer {summary(theirs)} {median(ours) / median(theirs):5.2f}x"
        return line


def take_turns(model: Path, cases: list[str], count: int, peers: list[str]) -> Rounds:
    rounds, cpu = Rounds(), Cpu.start()
    with all_services(model) as client:
        stopwatch = Stopwatch(client)
        for _ in range(count):
            for peer in peers:
                command = [*shlex.split(peer), str(model), "--cases", ",".join(cases)]
                for case, speed in json.loads(subprocess.check_output(command)).items():
                    rounds.theirs[peer][case].append(speed)
            rounds.roofline.append(Roofline.measure(cpu))
            stopwatch.tokens_per_second(Case("warm-up", 128))
            for case in cases:
                rounds.ours[case].append(stopwatch.tokens_per_second(CASES[case]))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", action="append", default=[], help=PEER_HELP)
    arguments = parser.parse_args()
    cases = arguments.cases.split(",")
    rounds = take_turns(arguments.model, cases, arguments.rounds, arguments.peer)

    workload = Workload(Checkpoint(arguments.model))
    roofline = Roofline.median(rounds.roofline)
    print(f"{arguments.model.name}: median tokens/s of {arguments.rounds} rounds, with {roofline}")
    for case in cases:
        shares = workload.shares(CASES[case], median(rounds.ours[case]), roofline)
        print(f"{case:<8}{rounds.compare(case)} {shares}")


if __name__ == "__main__":
    main()
