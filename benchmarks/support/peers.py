"""The other engines that a benchmark takes turns with. Each runs as a new process every time."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from moesplit.bench.cases import CASES

_SCRIPT = Path(__file__).with_name("llama_cpp_peer.py")
_LLAMA_BENCH_CASES = ("prefill", "short", "long", "decode")  # it has no batches of sequences


def _output_of(command: Sequence[object]) -> str:
    arguments = list(map(str, command))
    try:
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SystemExit(f"cannot run {arguments[0]}: {error.strerror}") from None
    if done.returncode:
        raise SystemExit(f"{arguments[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


@dataclass(frozen=True, slots=True)
class LlamaCppPython:
    python: str

    def __str__(self) -> str:
        return "llama-cpp-python"

    def speeds(self, model: Path, cases: Sequence[str], threads: int) -> dict[str, float]:
        sizes = ("prompt_tokens", "steps", "sequences")
        wanted = {name: {size: getattr(CASES[name], size) for size in sizes} for name in cases}
        return dict(
            json.loads(_output_of([self.python, _SCRIPT, model, threads, json.dumps(wanted)]))
        )


@dataclass(frozen=True, slots=True)
class LlamaBench:
    command: str  # the binary, and any flags of its own

    def __str__(self) -> str:
        return self.command

    def speeds(self, model: Path, cases: Sequence[str], threads: int) -> dict[str, float]:
        timed = [name for name in cases if name in _LLAMA_BENCH_CASES]
        return {name: self._speed(model, name, threads) for name in timed}

    def _speed(self, model: Path, name: str, threads: int) -> float:
        """Of the second of two runs, since the first may still be mapping the weights in."""
        case = CASES[name]
        sizes = ["-p", 0 if case.steps else case.prompt_tokens, "-n", case.steps]
        flags = ["-m", model, "-t", threads, *sizes, "-r", 2, "-o", "json"]
        output = _output_of([*shlex.split(self.command), *flags])
        # Some builds log to the same stream, so the whole of it is not JSON.
        results = re.findall(r'"samples_ts": (\[.*?\])', output)
        if len(results) != 1:
            raise SystemExit(f"{self.command} gave {len(results)} results for one case")
        return float(json.loads(results[0])[-1])


Peer: TypeAlias = LlamaCppPython | LlamaBench


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    """They fill the list `peers`."""
    parser.set_defaults(peers=[])
    parser.add_argument(
        "--llama-cpp-python",
        dest="peers",
        action="append",
        nargs="?",
        const=LlamaCppPython(sys.executable),
        type=LlamaCppPython,
        metavar="PYTHON",
        help="compare with llama-cpp-python, installed in this Python or in the one named",
    )
    parser.add_argument(
        "--llama-bench",
        dest="peers",
        action="append",
        type=LlamaBench,
        metavar="COMMAND",
        help="compare with a llama-bench binary, which flags of its own may follow; repeatable",
    )
