"""Tokens per second through Generate, with all services running, in turns with other engines."""

import argparse
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TypeAlias

from benchmarks.support.peers import Peer, add_peer_flags
from benchmarks.support.services import serving, summary
from moesplit.bench.cases import CASES, Case
from moesplit.bench.roofline import Roofline, Workload
from moesplit.bench.stopwatch import Stopwatch
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint

_Speeds: TypeAlias = defaultdict[str, list[float]]  # by case


@dataclass(frozen=True, slots=True)
class Rounds:
    ours: _Speeds = field(default_factory=lambda: defaultdict(list))
    theirs: defaultdict[str, _Speeds] = field(  # by peer
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    roofline: list[Roofline] = field(default_factory=list)

    def compare(self, case: str, note: str = "") -> str:
        """Our speeds, and under them each peer's, with the multiple that ours is of it."""
        ours = self.ours[case]
        line = f"{case:<8}{summary(ours)} {note}"
        for peer, speeds in self.theirs.items():
            if theirs := speeds[case]:
                line += f"\n{'':8}{summary(theirs)} {median(ours) / median(theirs):5.2f}x {peer}"
        return line


def take_turns(model: Path, cases: list[str], count: int, peers: list[Peer]) -> Rounds:
    rounds, cpu = Rounds(), Cpu.start()
    with serving(model) as server:
        stopwatch = Stopwatch(server.client)
        for _ in range(count):
            for peer in peers:
                for case, speed in peer.speeds(model, cases, cpu.threads).items():
                    rounds.theirs[str(peer)][case].append(speed)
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
    add_peer_flags(parser)
    arguments = parser.parse_args()
    cases = arguments.cases.split(",")
    rounds = take_turns(arguments.model, cases, arguments.rounds, arguments.peers)

    workload = Workload(Checkpoint(arguments.model))
    roofline = Roofline.median(rounds.roofline)
    print(f"{arguments.model.name}: median tokens/s of {arguments.rounds} rounds, with {roofline}")
    for case in cases:
        shares = workload.shares(CASES[case], median(rounds.ours[case]), roofline)
        print(rounds.compare(case, shares))


if __name__ == "__main__":
    main()
