"""The longest gap between a client's tokens when one of two warm replicas is lost."""

import argparse
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.support.network import Host, two_hosts
from benchmarks.support.services import Process, await_warm, service
from moesplit.client import InferenceClient
from moesplit.net.address import Address


def longest_gap(client: InferenceClient, fault: Callable[[], object], at_token: int) -> float:
    gaps, last = [], 0.0
    for index, _ in enumerate(client.generate([5, 6], max_tokens=at_token + 60, ignore_eos=True)):
        if index > at_token:
            gaps.append(time.perf_counter() - last)
        last = time.perf_counter()
        if index == at_token:
            fault()
    return max(gaps)


def measure(model: Path, near: Host, far: Host, rounds: int) -> dict[str, list[float]]:
    gaps: dict[str, list[float]] = {"no fault": [], "kill": [], "freeze": [], "partition": []}
    with ExitStack() as cleanup:

        def node(host: Host) -> Process:
            arguments = "expert", model, "--threads", 1, "--name", host.address
            return cleanup.enter_context(
                service(arguments, host.wrapper, Address(host.address, 5000))
            )

        other, victim = node(near), node(far)
        flags = "--experts", f"{other.address},{victim.address}", "--replicas", 2, "--device", "cpu"
        front = cleanup.enter_context(
            service(["attention", model, *flags, "--threads", 1], near.wrapper)
        )
        client = cleanup.enter_context(InferenceClient(str(front.address)))
        for turn in range(rounds):
            for name in gaps:
                await_warm(client, 2)
                faults: dict[str, Callable[[], object]] = {
                    "no fault": lambda: None,
                    "kill": victim.popen.kill,
                    "freeze": partial(victim.popen.send_signal, signal.SIGSTOP),
                    "partition": far.partition,
                }
                # At another point between two heartbeats each time.
                gaps[name].append(longest_gap(client, faults[name], 10 + 7 * turn))
                if name == "kill":
                    victim = node(far)
                elif name == "freeze":
                    victim.popen.send_signal(signal.SIGCONT)
                elif name == "partition":
                    far.partition(False)
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with two_hosts() as hosts:
        if hosts is None:
            raise SystemExit("this needs root, and iproute2 for network namespaces")
        for name, gaps in measure(arguments.model, *hosts, arguments.rounds).items():
            print(f"{name:<10} median {median(gaps):.3f} s, longest {max(gaps):.3f} s")


if __name__ == "__main__":
    main()
