"""Compiles the matmul kernels for GPUs that need not be here, and reads their machine code.

    python -m benchmarks.gpu.disassembly --targets 89 --types Q4_K Q6_K

Loads and instructions are those of the loop over a row's columns, for one thread. Where one
turn takes the whole row there is no loop, and they are those of the whole kernel.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import KernelInterface, create_function_from_signature

from attention_service.backends.torch.panels import PanelMatrix
from attention_service.backends.triton.kernels.matmul import multiply
from attention_service.backends.triton.kernels.panel_products import matvec
from attention_service.memory.panel_layouts import LAYOUTS

TARGETS = (80, 89, 90, 120)
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
_LOAD_BITS = {"128": 128, "64": 64, "U16": 16, "S16": 16, "U8": 8, "S8": 8}


@dataclass(frozen=True, slots=True)
class Disassembly:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loop: Counter[str]  # instructions, with their modifiers
    weights: int  # that a thread takes in one turn of the loop

    def count(self, *opcodes: str) -> int:
        return sum(count for name, count in self.loop.items() if name.split(".")[0] in opcodes)

    @property
    def instructions_per_weight(self) -> float:
        return self.loop.total() / self.weights

    @property
    def flushes(self) -> int:
        """Instructions that take a subnormal for zero. Weights are decoded as subnormals."""
        return sum(count for name, count in self.loop.items() if "FTZ" in name.split("."))

    @property
    def loads(self) -> Counter[int]:
        """From global memory, by their width in bits."""
        widths: Counter[int] = Counter()
        for name, count in self.loop.items():
            opcode, *modifiers = name.split(".")
            if opcode in ("LDG", "LDGSTS"):
                bits = next((_LOAD_BITS[each] for each in modifiers if each in _LOAD_BITS), 32)
                widths[bits] += count
        return widths


def compile_launch(target: GPUTarget, kernel: Any, args: Any, options: dict[str, Any]) -> Any:
    """Specialises the kernel with Triton's own binder, as a launch on a device would."""
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, *source = kernel._pack_args(backend, options, *bind(*args, **options))
    return triton.compile(ASTSource(kernel, *source), target, parsed.__dict__)


def _dump(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def _main_loop(dump: str) -> Counter[str]:
    """What the longest backward branch spans, or everything if there is no loop."""
    code = [(int(at, 16), name, operands) for at, name, operands in _INSTRUCTION.findall(dump)]
    branches = [
        range(int(operands.split()[-1], 16), at + 1)
        for at, name, operands in code
        if name.startswith("BRA")
    ]
    longest = max(branches, key=len)
    has_loop = len(longest) > 1  # every kernel ends in a branch to itself
    return Counter(
        name for at, name, _ in code if name != "NOP" and (at in longest or not has_loop)
    )


def barriers_of(compiled: Any) -> int:
    """In its main loop."""
    loop = _main_loop(_dump(compiled.asm["cubin"]))
    return sum(count for name, count in loop.items() if name.startswith("BAR"))


def disassemble(capability: int, matrices: list[PanelMatrix], tokens: int) -> Disassembly:
    """Of the first kernel that a product with these meta matrices launches."""
    launches = []

    def recorder(kernel: Any, _: Any) -> Any:
        return lambda *args, **options: launches.append((kernel, args, options))

    jobs = matrices[0].count
    x = torch.empty(tokens, jobs, matrices[0].columns, device="meta")
    with patch.object(KernelInterface, "__getitem__", recorder):
        multiply(x, matrices)
    kernel, args, options = launches[0]
    compiled = compile_launch(GPUTarget("cuda", capability, 32), kernel, args, options)
    dump = _dump(compiled.asm["cubin"])
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", dump)}
    loop = _main_loop(dump)
    weights = options["ROWS"] * options["STEP"] // (32 * options["num_warps"])
    if kernel is matvec:  # its loop may be unrolled, and has a multiply-add for each product
        weights *= max(1, loop["FFMA"] // (weights * options["TOKENS"]))
    return Disassembly(
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        shared_bytes=compiled.metadata.shared,
        loop=loop,
        weights=weights,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", type=int, nargs="+", default=TARGETS)
    parser.add_argument("--types", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1])
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[8192], help="several share a launch"
    )
    parser.add_argument("--columns", type=int, default=8192)
    parser.add_argument("--jobs", type=int, default=1, help="matrices in a stack")
    args = parser.parse_args()

    print(
        "|Target|Type|Tokens|Registers|Spilled bytes|Shared bytes|Loads, by bits|Barriers"
        "|Conversions from integers|Instructions per weight|Flushes to zero|"
    )
    print("|---" * 11 + "|")
    for capability, kind, tokens in product(args.targets, args.types, args.tokens):
        meta = torch.device("meta")
        matrices = [
            PanelMatrix.empty(kind, args.jobs, rows, args.columns, meta) for rows in args.rows
        ]
        found = disassemble(capability, matrices, tokens)
        loads = ", ".join(f"{count} of {bits}" for bits, count in sorted(found.loads.items())[::-1])
        print(
            f"|sm_{capability}|{kind}|{tokens}|{found.registers}|{found.spilled_bytes}"
            f"|{found.shared_bytes}|{loads}|{found.count('BAR')}|{found.count('I2F', 'I2FP')}"
            f"|{found.instructions_per_weight:.2f}|{found.flushes}|",
            flush=True,
        )


if __name__ == "__main__":
    main()
