"""What `make test-gpu` runs: every test and benchmark of a GPU, within a deadline.

Each part is a process of its own, so one that fails or hangs costs only its own results.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

from moesplit.host import system
from moesplit.host.tables import print_table

_ROOT = Path(__file__).parents[2]
_DEADLINE_S = 520  # which leaves some of 9 minutes for make and for deleting the model
_STOP_WAIT_S = 7  # a bench gives its services 5
_CASES = "decode,prefill,batch8,short,batch32,deep,long"  # the most telling first
_MOST_TEST_PROCESSES = 6  # each has a CUDA context


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    arguments: list[str]  # of Python
    share: float  # of the time, which earlier parts must leave for it
    needs: str | None = None  # an earlier part, which must have passed
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Outcome:
    part: str
    problem: str | None
    seconds: float = 0.0


def parts_for(device: str, shape: str, model: Path, results: Path, tests: list[str]) -> list[Part]:
    """The most valuable first."""
    bench = ["-m", "moesplit", "bench", str(model), "--device", device, "--cases", _CASES]
    bench += ["--rounds", "2", "--context", "8192", "--kv-tokens", "16384", "--tune-time", "60"]
    experts = ["-m", "benchmarks.gpu.experts", str(model), "--device", device]
    if device == "cpu":
        experts += ["--device-experts", "8M", "--prompt", "64", "--tokens", "8"]
    processes = min(_MOST_TEST_PROCESSES, len(system.usable_cores()))
    pytest = ["-m", "pytest", "-v", "-m", "kernels and not full", "-n", str(processes)]
    pytest += ["--dist", "load", f"--junitxml={results / 'kernel-tests.xml'}", *tests]
    return [
        Part("model", ["-m", "benchmarks.models.qwen", shape, str(model)], 0.12),
        Part("experts", experts, 0.3, needs="model"),
        Part("bench", [*bench, "--report", str(results / "bench.json")], 0.24, needs="model"),
        Part("layer", ["-m", "benchmarks.gpu.layer", "--device", device, "--shape", shape], 0.06),
        Part("matmul", ["-m", "benchmarks.gpu.matmul", "--device", device], 0.08),
        # Without that variable, the tests take Triton's interpreter.
        Part(
            "kernel-tests",
            pytest,
            0.2,
            variables={"TEST_DEVICE": device} if device != "cpu" else {},
        ),
    ]


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With all that it started. SIGINT comes first, so that it can write what it has."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(_STOP_WAIT_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _show_and_keep(output: IO[bytes], log: Path) -> None:
    with output, log.open("wb", buffering=0) as file:
        while chunk := os.read(output.fileno(), 1 << 16):
            file.write(chunk)
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


def _run(part: Part, limit_s: float, log: Path) -> Outcome:
    print(
        f"\n== {part.name}, within {limit_s:.0f} s: python {shlex.join(part.arguments)}", flush=True
    )
    started_at = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", *part.arguments],
        cwd=_ROOT,
        env=os.environ | part.variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    copier = threading.Thread(target=_show_and_keep, args=[process.stdout, log], daemon=True)
    copier.start()
    try:
        status = process.wait(limit_s)
        problem = f"failed with status {status}" if status else None
    except subprocess.TimeoutExpired:
        problem = f"was stopped after {limit_s:.0f} s"
    finally:
        _stop(process)
    copier.join(1)
    return Outcome(part.name, problem, time.monotonic() - started_at)


def run_parts(parts: Sequence[Part], deadline_s: float, results: Path) -> list[Outcome]:
    """A part may take all of the time that the later ones have no claim to."""
    ends_at = time.monotonic() + deadline_s
    outcomes: list[Outcome] = []
    for index, part in enumerate(parts):
        reserved_s = deadline_s * sum(later.share for later in parts[index + 1 :])
        limit_s = ends_at - time.monotonic() - reserved_s - _STOP_WAIT_S
        if any(earlier.problem for earlier in outcomes if earlier.part == part.needs):
            outcomes.append(Outcome(part.name, f"was not run, for lack of the {part.needs}"))
        elif limit_s <= 0:
            outcomes.append(Outcome(part.name, "was not run, for lack of time"))
        else:
            outcomes.append(_run(part, limit_s, results / f"{part.name}.log"))
    return outcomes


def check_outcome(report: Path) -> Outcome:
    """A bench succeeds on the plain path too, but here that is a failure."""
    try:
        device = json.loads(report.read_text())["device"]
    except (OSError, ValueError):
        device = None
    if device is None:
        return Outcome("start-check", "has no results, since the services did not start")
    problems = [f"{each['name']} {each['problem']}" for each in device["checks"] if each["problem"]]
    problems += filter(None, [device["plain_reason"], device["eager_reason"]])
    return Outcome("start-check", "; ".join(problems) or None, device["check_s"])


def summarize(outcomes: Sequence[Outcome], results: Path) -> int:
    """Returns the exit status."""
    summary = [asdict(outcome) for outcome in outcomes]
    (results / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print()
    rows = [[each.part, f"{each.seconds:.0f} s", each.problem or "passed"] for each in outcomes]
    print_table(["part", "time", "result"], rows)
    print(f"\nThe results are in {results}")
    return int(any(outcome.problem for outcome in outcomes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--results", type=Path, required=True, help="a folder for them")
    parser.add_argument("--scratch", type=Path, help="a folder for the model; by default build/")
    parser.add_argument("--shape", choices=["qwen3-30b", "qwen3-small"], default="qwen3-30b")
    parser.add_argument("--deadline", type=float, default=_DEADLINE_S, help="in seconds, for all")
    parser.add_argument("--only", type=lambda text: text.split(","), help="parts, with commas")
    parser.add_argument("--tests", type=shlex.split, default=[], help="more arguments of pytest")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the model is deleted
    results = arguments.results.absolute()
    scratch = (arguments.scratch or _ROOT / "build").absolute()  # /tmp may be in memory
    try:
        results.mkdir(parents=True, exist_ok=True)
        scratch.mkdir(parents=True, exist_ok=True)
        (results / "summary.json").write_text("[]\n")
        folder = tempfile.TemporaryDirectory(prefix="gpu-model-", dir=scratch)
    except OSError as error:
        parser.error(f"cannot write to {error.filename}: {error.strerror}")

    with folder:
        model = Path(folder.name, f"{arguments.shape}.gguf")
        parts = parts_for(arguments.device, arguments.shape, model, results, arguments.tests)
        names = [part.name for part in parts]
        wanted = set(arguments.only or names)
        if not wanted.issubset(names):
            parser.error(f"--only takes {', '.join(names)}")
        wanted |= {part.needs for part in parts if part.name in wanted and part.needs}
        if "bench" in wanted:
            (results / "bench.json").unlink(missing_ok=True)  # an earlier run's
        outcomes = run_parts([p for p in parts if p.name in wanted], arguments.deadline, results)
    if "bench" in wanted:
        outcomes.append(check_outcome(results / "bench.json"))
    return summarize(outcomes, results)


if __name__ == "__main__":
    sys.exit(main())
