"""`moesplit bench`."""

import statistics

from moesplit.address import LOOPBACK, Address
from moesplit.client import InferenceClient
from moesplit.sources import resolve_model
from moesplit.speed import CASES, Case, Stopwatch
from moesplit.supervisor import Supervisor


def run(model: str, cases: list[str], rounds: int, **settings: object) -> None:
    supervisor = Supervisor(Address(LOOPBACK), Address(LOOPBACK))
    with (
        supervisor.running(str(resolve_model(model)), settings),
        InferenceClient(str(supervisor.grpc)) as client,
    ):
        context = client.model_info().context_tokens
        stopwatch = Stopwatch(client)
        stopwatch.tokens_per_second(Case("warm-up", min(128, context - 1)))
        print(f"\n{'case':<9}{'':<32}{'tokens/s':>10}  range of {rounds}")
        for name in cases:
            case = CASES[name]
            print(f"{name:<9}{case.description:<32}", end="", flush=True)
            if case.prompt_tokens + case.steps >= context:
                print(f"{'-':>10}  does not fit a context of {context}")
                continue
            speeds = [stopwatch.tokens_per_second(case) for _ in range(rounds)]
            print(f"{statistics.median(speeds):>10.1f}  {min(speeds):.1f} to {max(speeds):.1f}")
