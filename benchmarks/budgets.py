"""A node's peak memory under a budget, and what reading the other experts from the file costs."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.support.services import await_warm, service, status_mb
from moesplit.bench.cases import CASES
from moesplit.bench.stopwatch import Stopwatch
from moesplit.client import InferenceClient


def measure(model: Path, budget: str) -> str:
    with (
        service(["expert", model, "--memory", budget]) as node,
        service(["attention", model, "--device", "cpu", "--experts", node.address]) as front,
        InferenceClient(str(front.address)) as client,
    ):
        await_warm(client, 1)
        stopwatch, status = Stopwatch(client), client.status()
        prefill, decode = (
            median(stopwatch.tokens_per_second(CASES[case]) for _ in range(3))
            for case in ("prefill", "decode")
        )
        peak_mb = status_mb(node.popen.pid, "VmHWM")
    return (
        f"--memory {budget}: {1 - status.cold_experts / status.experts:.0%} resident, peak RSS "
        f"{peak_mb * 1e6 / 2**20:.0f} MiB, prefill {prefill:.0f} and decode {decode:.1f} tokens/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--budgets", default="256M,512M,1G")
    arguments = parser.parse_args()
    for budget in arguments.budgets.split(","):
        print(measure(arguments.model, budget))


if __name__ == "__main__":
    main()
