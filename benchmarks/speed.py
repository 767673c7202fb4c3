"""Tokens per second through Generate, with all services running, in turns with another engine."""

import argparse
import json
import shlex
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

from benchmarks.running import all_services
from moesplit.speed import CASES, Case, Stopwatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--peer", help="run as `PEER MODEL --cases A,B`; prints {case: tokens per second} as JSON"
    )
    arguments = parser.parse_args()
    cases = arguments.cases.split(",")
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)

    with all_services(arguments.model) as client:
        stopwatch = Stopwatch(client)
        for _ in range(arguments.rounds):
            if arguments.peer:
                command = [
                    *shlex.split(arguments.peer),
                    arguments.model,
                    "--cases",
                    arguments.cases,
                ]
                for case, speed in json.loads(subprocess.check_output(command)).items():
                    theirs[case].append(speed)
            stopwatch.tokens_per_second(Case("warm-up", 128))
            for case in cases:
                ours[case].append(stopwatch.tokens_per_second(CASES[case]))

    print(f"{arguments.model.name}: median tokens/s of {arguments.rounds} rounds (and range)")
    for case in cases:
        line = f"{case:<8}{_summary(ours[case])}"
        if theirs:
            ratio = statistics.median(ours[case]) / statistics.median(theirs[case])
            line += f"  peer {_summary(theirs[case])}  {ratio:5.2f}x"
        print(line)


def _summary(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):7.1f} ({min(speeds):6.1f} to {max(speeds):6.1f})"


if __name__ == "__main__":
    main()
