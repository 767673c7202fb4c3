"""On a GPU: the matmul kernels' share of the memory bandwidth, with their default tiles.

The target is 70% for one token on large matrices. The bandwidth is the peak that the memory's clock
and bus allow, and the L2 cache is overwritten before each run. Every product is checked too.
"""

import argparse
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
from triton.testing import get_dram_gbps

from attention_service.backends.torch.panels import PanelMatrix
from attention_service.backends.triton.kernels.matmul import project
from attention_service.backends.triton.tuning import Timer, time_on_gpu
from attention_service.memory.panel_layouts import LAYOUTS, PANEL_ROWS
from benchmarks.models.random_blocks import random_blocks
from moesplit import _kernels
from moesplit.weights.tensor_types import dequantize

_TARGET = 0.7
_LARGE = (65536, 8192)
_COMMON_TYPES = ["Q4_K", "Q6_K", "Q8_0", "Q5_K", "BF16", "MXFP4"]
_MOST_ERROR = 0.01  # both factors may be rounded to bf16


@dataclass(frozen=True, slots=True)
class Case:
    type: str
    rows: int
    columns: int
    tokens: int
    copies: int = 1  # small matrices are timed several in a row


# In the order of their interest, since the time may run out.
CASES = [
    *(Case(kind, *_LARGE, 1) for kind in _COMMON_TYPES),
    Case("Q4_K", 2048, 4096, 1, copies=16),
    *(Case("Q4_K", *_LARGE, tokens) for tokens in (4, 16, 64, 512)),
    *(Case(kind, *_LARGE, 1) for kind in LAYOUTS if kind not in _COMMON_TYPES),
]


def measure(case: Case, device: torch.device, timer: Timer) -> tuple[float, int, float]:
    """The seconds of one product, the bytes of its weights, and its relative error."""
    data = random_blocks(np.random.default_rng(0), case.type, (PANEL_ROWS, case.columns), 0.05)
    panel = np.empty(_kernels.panel_bytes(case.type, case.columns), np.uint8)
    _kernels.repack(case.type, data, case.columns, panel)
    matrices = [
        PanelMatrix.empty(case.type, 1, case.rows, case.columns, device) for _ in range(case.copies)
    ]
    for matrix in matrices:
        matrix.panels.copy_(torch.from_numpy(panel).to(device))  # every panel is the same

    x = torch.randn(case.tokens, case.columns, device=device)
    values = torch.from_numpy(dequantize(data, case.type))
    expected = (x @ values.to(device).T).repeat(1, case.rows // PANEL_ROWS)
    [actual] = project(x, matrices[:1])
    error = float((actual - expected).norm() / expected.norm())
    return timer(matrices, case.tokens) / case.copies, matrices[0].panels.nbytes, error


def report(
    cases: list[Case], device: torch.device, timer: Timer, peak_gb_s: float, seconds: float
) -> bool:
    """Prints a table, and returns whether every product in it was right."""
    ends_at = time.monotonic() + seconds
    all_right = True
    print("|Type|Rows|Columns|Tokens|µs|GB/s|Share of the peak|Error|\n" + "|---" * 8 + "|")
    for done, case in enumerate(cases):
        if time.monotonic() > ends_at:
            print(f"{len(cases) - done} cases were left out; raise --seconds for them")
            break
        product_s, nbytes, error = measure(case, device, timer)
        gb_s = nbytes / product_s / 1e9
        is_right = error < _MOST_ERROR
        all_right &= is_right
        print(
            f"|{case.type}|{case.rows}|{case.columns}|{case.tokens}|{product_s * 1e6:.1f}"
            f"|{gb_s:.0f}|{gb_s / peak_gb_s:.0%}|{error:.0e}{'' if is_right else ', WRONG'}|",
            flush=True,
        )
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--seconds", type=float, default=35, help="after which no case starts")
    args = parser.parse_args()
    if args.device.type != "cuda" or not torch.cuda.is_available():
        sys.exit(f"this benchmark needs a GPU, and torch finds none at {args.device}")

    with torch.cuda.device(args.device):
        peak_gb_s = get_dram_gbps()
        print(f"{torch.cuda.get_device_name()}: a peak of {peak_gb_s:.0f} GB/s")
        print(f"The target is {_TARGET:.0%} of that, for one token on {_LARGE[0]} rows.\n")
        if not report(CASES, args.device, time_on_gpu, peak_gb_s, args.seconds):
            sys.exit("a kernel gave a wrong product")


if __name__ == "__main__":
    main()
