"""Tokens per second through Generate, with all services running, in turns with another engine."""

import argparse
import json
import shlex
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.running import all_services, summary
from moesplit.ceilings import Ceilings, Workload
from moesplit.checkpoint import Checkpoint
from moesplit.cpu import Cpu
from moesplit.speed_cases import CASES, Case
from moesplit.stopwatch import Stopwatch

PEER_HELP = "run as `PEER MODEL --cases A,B`; prints {case: tokens per second} as JSON"


@dataclass(frozen=True, slots=True)
class Rounds:
    ours: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    theirs: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    ceilings: list[Ceilings] = field(default_factory=list)

    def compare(self, case: str) -> str:
        line = summary(self.ours[case])
        if theirs := self.theirs[case]:
            line += f"  peer {summary(theirs)} {median(self.ours[case]) / median(theirs):5.2f}x"
        return line


def take_turns(model: Path, cases: list[str], count: int, peer: str | None) -> Rounds:
    rounds, cpu = Rounds(), Cpu.start()
    with all_services(model) as client:
        stopwatch = Stopwatch(client)
        for _ in range(count):
            if peer:
                command = [*shlex.split(peer), str(model), "--cases", ",".join(cases)]
                for case, speed in json.loads(subprocess.check_output(command)).items():
                    rounds.theirs[case].append(speed)
            rounds.ceilings.append(Ceilings.measure(cpu))
            stopwatch.tokens_per_second(Case("warm-up", 128))
            for case in cases:
                rounds.ours[case].append(stopwatch.tokens_per_second(CASES[case]))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", help=PEER_HELP)
    arguments = parser.parse_args()
    cases = arguments.cases.split(",")
    rounds = take_turns(arguments.model, cases, arguments.rounds, arguments.peer)

    workload = Workload(Checkpoint(arguments.model))
    ceilings = Ceilings.median(rounds.ceilings)
    print(f"{arguments.model.name}: median tokens/s of {arguments.rounds} rounds, with {ceilings}")
    for case in cases:
        shares = workload.shares(CASES[case], median(rounds.ours[case]), ceilings)
        print(f"{case:<8}{rounds.compare(case)} {shares}")


if __name__ == "__main__":
    main()
