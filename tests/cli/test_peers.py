"""The other engines that benchmarks take turns with."""

import shlex
import sys
from pathlib import Path

import pytest

from benchmarks.support.peers import LlamaBench, LlamaCppPython
from tests.support.models.llama import PEER_PYTHON, find_prefix


def test_a_real_llama_bench_times_the_cases_that_it_has(llama, tiny):
    peer = LlamaBench(shlex.join([str(find_prefix() / "bin/llama-bench"), "-ngl", "0"]))

    speeds = peer.speeds(tiny.gguf, ["short", "batch8", "decode"], threads=1)

    assert list(speeds) == ["short", "decode"]
    assert min(speeds.values()) > 0


@pytest.mark.full
def test_llama_cpp_python_times_batches_too(newer_llama, tiny):
    speeds = LlamaCppPython(str(PEER_PYTHON)).speeds(tiny.gguf, ["short", "batch8"], threads=1)

    assert list(speeds) == ["short", "batch8"]
    assert min(speeds.values()) > 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("absent-llama-bench", "cannot run absent-llama-bench"),
        (f"{sys.executable} -c 'exit(\"no such model\")'", "no such model"),
        (f"{sys.executable} -c pass", "gave 0 results"),
    ],
)
def test_a_peer_that_fails_is_named(command, message):
    with pytest.raises(SystemExit, match=message):
        LlamaBench(command).speeds(Path("model.gguf"), ["decode"], threads=1)
