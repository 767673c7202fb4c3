"""`moesplit bench`."""

import statistics
from typing import Any

from moesplit import system
from moesplit.address import LOOPBACK, Address
from moesplit.ceilings import Ceilings, Workload
from moesplit.checkpoint import Checkpoint
from moesplit.client import InferenceClient
from moesplit.cpu import Cpu
from moesplit.security import Security
from moesplit.sources import resolve_model
from moesplit.speed_cases import CASES, Case
from moesplit.stopwatch import Stopwatch
from moesplit.supervisor import Supervisor


def _may_use_gpu(device: str, backend: str) -> bool:
    return backend != "native" and system.has_gpu_driver() if device == "auto" else device != "cpu"


def run(model: str, cases: list[str], rounds: int, threads: int | None, **settings: Any) -> None:
    path = resolve_model(model, not (settings["experts"] or settings["memory"]))
    workload = Workload(Checkpoint.open_supported(path))
    cpu = Cpu.start(threads)
    ceilings = Ceilings.measure(cpu)  # now, while the model leaves memory for it
    # Work on other machines or on a GPU says nothing about this CPU's limits.
    all_here = not (settings["experts"] or _may_use_gpu(settings["device"], settings["backend"]))
    supervisor = Supervisor(Address(LOOPBACK), Address(LOOPBACK))
    with (
        supervisor.running(str(path), settings | {"threads": threads}),
        InferenceClient(
            str(supervisor.private), security=Security(token=settings["token"])
        ) as client,
    ):
        context = client.model_info().context_tokens
        stopwatch = Stopwatch(client)
        stopwatch.tokens_per_second(Case("warm-up", min(128, context - 1)))
        print(f"\nThis machine, with {cpu}: {ceilings}\n")
        print(f"{'case':<41}{'tokens/s':>9}", f" range of {rounds}" * (rounds > 1))
        for name in cases:
            case = CASES[name]
            print(f"{name:<9}{case.description:<32}", end="", flush=True)
            if case.prompt_tokens + case.steps >= context:
                print(f"{'-':>9}  does not fit a context of {context}")
                continue
            speeds = [stopwatch.tokens_per_second(case) for _ in range(rounds)]
            median, spread = statistics.median(speeds), f"{min(speeds):.1f} to {max(speeds):.1f}"
            shares = workload.shares(case, median, ceilings) if all_here else ""
            print(f"{median:>9.1f}  {spread * (rounds > 1):<18}{shares}")
        if all_here:
            print(
                "\nThe shares count the model's matrices, and leave out attention over the cache."
            )
