"""`moesplit bench`."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from moesplit.bench.cases import CASES, Case
from moesplit.bench.hardware import hardware, versions
from moesplit.bench.report import CaseResult, Report, StepSplit
from moesplit.bench.roofline import Roofline, Workload
from moesplit.bench.stopwatch import Stopwatch
from moesplit.cli.device_summary import describe_device, describe_device_experts
from moesplit.cli.supervisor import Supervisor
from moesplit.client import InferenceClient
from moesplit.config.flag import flag_values
from moesplit.config.groups import EngineConfig, HttpConfig, ServerCredentials
from moesplit.config.parse import LOCAL
from moesplit.config.services import ServeConfig
from moesplit.config.tools import BenchConfig
from moesplit.errors import MoesplitError, Unavailable
from moesplit.host import system
from moesplit.host.cpu import Cpu
from moesplit.host.process import printable
from moesplit.host.tables import print_table
from moesplit.hub.resolve import resolve_model
from moesplit.net.security import Security
from moesplit.weights.checkpoint import Checkpoint
from moesplit.wire.status_json import device_json, status_json


def _may_use_gpu(engine: EngineConfig) -> bool:
    if engine.device == "auto":
        return engine.backend != "native" and system.has_gpu_driver()
    return engine.device != "cpu"


def _server_for(config: BenchConfig) -> ServeConfig:
    return ServeConfig(
        model=config.model,
        http=HttpConfig(port=0),
        grpc_port=0,
        experts=config.experts,
        threads=config.threads,
        capacity=config.capacity,
        engine=config.engine,
        fleet=config.fleet,
        credentials=ServerCredentials(**asdict(config.credentials)),
    )


def _reported_settings(config: BenchConfig) -> dict[str, Any]:
    """A report is for passing on, so it holds no secret and no address."""
    return {
        **flag_values(config.engine),
        "cache_dir": bool(config.engine.disk.cache_dir),
        **flag_values(config.fleet),
        **flag_values(config.capacity),
        "threads": config.threads,
        "other_nodes": any(node != LOCAL for node in config.experts or ()),
    }


def _time_case(stopwatch: Stopwatch, name: str, rounds: int, context: int, report: Report) -> None:
    case = CASES[name]
    result = CaseResult(name)
    report.cases.append(result)
    if case.prompt_tokens + case.steps >= context:
        result.skipped = f"does not fit a context of {context}"
        return
    try:
        for _ in range(rounds):
            result.rounds.append(stopwatch.round(case))
            report.save()
    except MoesplitError as error:
        result.error = str(error)


def _outcome(result: CaseResult, shares: Callable[[Case, float], str] | None) -> str:
    if result.skipped or result.error:
        return f"{'-':>9}  {printable(result.skipped or f'failed: {result.error}')}"
    speeds = result.speeds
    median = statistics.median(speeds)
    spread = f"{min(speeds):.1f} to {max(speeds):.1f}" if len(speeds) > 1 else ""
    return f"{median:>9.1f}  {spread:<18}{shares(CASES[result.name], median) if shares else ''}"


def _print_steps(results: list[CaseResult]) -> None:
    rows = []
    for result in results:
        step = StepSplit.of(result.rounds)
        if step:
            parts = step.device_s, step.hop_s, step.experts_s
            rows.append([result.name, *(f"{1000 * seconds:.2f} ms" for seconds in parts)])
    if rows:
        print()
        print_table(["a step of", "device", "hop", "experts"], rows)


def _measure(config: BenchConfig, report: Report) -> None:
    server = _server_for(config)
    rounds = config.rounds
    path = resolve_model(config.model, server.holds_all_experts)
    checkpoint = Checkpoint.open_supported(path)
    report.model = {
        "file": path.name,
        "architecture": checkpoint.architecture,
        "layers": len(checkpoint.layers),
        "weight_bytes": sum(tensor.data.nbytes for tensor in checkpoint.tensors.values()),
    }
    workload = Workload(checkpoint)
    del checkpoint  # with its list of merges
    cpu = Cpu.start(config.threads)
    roofline = Roofline.measure(cpu)  # now, while the model leaves memory for it
    report.hardware |= {"instruction_set": cpu.isa, "threads": cpu.threads, **asdict(roofline)}
    report.save()
    # Work on other machines or on a GPU says nothing about this CPU's limits.
    all_here = not (config.experts or _may_use_gpu(config.engine))
    shares = partial(workload.shares, roofline=roofline) if all_here else None

    security = Security(token=config.credentials.token, token_file=config.credentials.token_file)
    started_at = time.monotonic()
    with (
        Supervisor(server).running(path) as address,
        InferenceClient(str(address), security=security) as client,
    ):
        report.start_s = time.monotonic() - started_at
        status = client.status()
        context = client.model_info().context_tokens
        report.device = device_json(status)
        report.model |= {"context_tokens": context, "missing_bytes": status.missing_bytes}
        report.save()
        print(f"\nThis machine, with {cpu}: {roofline}")
        print(printable("\n".join(describe_device(status.device))), end="\n\n")

        stopwatch = Stopwatch(client)
        stopwatch.tokens_per_second(Case("warm-up", min(128, context - 1)))
        print(f"{'case':<41}{'tokens/s':>9}", f" range of {rounds}" * (rounds > 1))
        for name in config.cases:
            print(f"{name:<9}{CASES[name].description:<32}", end="", flush=True)
            _time_case(stopwatch, name, rounds, context, report)
            print(_outcome(report.cases[-1], shares))
        with suppress(Unavailable):  # a case may have brought the service down
            status = client.status()
            report.device_experts = status_json(status)["device_experts"]
            for line in describe_device_experts(status):
                print(line)
    if all_here:
        print("\nThe shares count the model's matrices, and leave out attention over the cache.")
    _print_steps(report.cases)


def run(config: BenchConfig) -> None:
    path = Path(config.report).expanduser() if config.report else None
    if path and path.suffix == ".gguf":
        raise MoesplitError(f"--report: {path} is named as a model is; name a .json file")
    results = Report(path, _reported_settings(config), hardware(), versions())
    results.save()  # so that a wrong path is found before the work
    try:
        _measure(config, results)
        failed = [result.name for result in results.cases if result.error]
        if failed:
            raise MoesplitError(f"these cases failed: {', '.join(failed)}")
        results.complete = True
    except BaseException as error:
        results.error = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
        raise
    finally:
        results.save()
