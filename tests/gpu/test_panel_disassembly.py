"""The matmul kernels' machine code, for GPUs that are not here."""

import subprocess
import sys

import pytest

from tests.support.marks import long
from tests.support.models.blocks import TYPES
from tests.support.services import environment

pytest.importorskip("triton")

TARGETS = [long(80), long(89), long(90), long(120)]
CONSUMER_SHARED_BYTES = 99 << 10


def disassembled(*arguments):
    """The benchmark's table. It compiles, and so must run outside the interpreter."""
    command = [sys.executable, "-m", "benchmarks.gpu.disassembly", *map(str, arguments)]
    output = subprocess.check_output(command, env=environment(TRITON_INTERPRET=0), text=True)
    titles, _, *rows = (line.strip("|").split("|") for line in output.splitlines())
    return [dict(zip(titles, row, strict=True)) for row in rows]


@pytest.mark.full
def test_q4_k_takes_wide_loads_and_few_instructions():
    [row] = disassembled("--targets", 120, "--types", "Q4_K", "--rows", 4096, 512)

    # A thread's 128 weights are four loads, its 32 inputs eight, and its four kinds of scale four.
    assert row["Loads, by bits"] == "12 of 128, 2 of 64, 2 of 32"
    assert float(row["Instructions per weight"]) < 4
    assert int(row["Conversions from integers"]) <= 8
    assert row["Spilled bytes"] == row["Barriers"] == row["Flushes to zero"] == "0"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", TARGETS)
def test_no_default_matrix_vector_kernel_spills(target):
    table = disassembled("--targets", target, "--tokens", 1, 2, 4)

    assert len(table) == 3 * len(TYPES)
    assert [row for row in table if row["Spilled bytes"] != "0" or row["Barriers"] != "0"] == []
    assert {row["Flushes to zero"] for row in table} == {"0"}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "shape",
    [
        "--rows 2048 --columns 4096 --types Q4_K Q6_K",
        "--rows 1536 576 --columns 7168 --types Q8_0 IQ2_XS",
        "--rows 1 128 --columns 2880 --types F32 BF16",
        "--rows 2880 --columns 2880 --jobs 4 --types MXFP4",
        "--rows 512 --columns 128 --jobs 128 --types Q5_0",
    ],
)
def test_nor_does_one_spill_at_small_ragged_joined_or_stacked_shapes(target, shape):
    table = disassembled("--targets", target, "--tokens", 1, 4, *shape.split())

    assert {row["Spilled bytes"] for row in table} == {"0"}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_for_more_tokens_compile_within_a_gpus_shared_memory(target):
    kinds = ["BF16", "Q8_0", "Q6_K", "IQ3_S"]  # the largest blocks of each layout

    table = disassembled(
        "--targets", target, "--tokens", 16, 64, 512, "--rows", 4096, "--types", *kinds
    )

    assert len(table) == 3 * len(kinds)
    assert max(int(row["Shared bytes"]) for row in table) <= CONSUMER_SHARED_BYTES
