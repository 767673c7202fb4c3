"""Chooses the instruction set and the threads that a service computes with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from moesplit import _kernels
from moesplit.errors import MoesplitError
from moesplit.host import system
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.model_file import ModelFile
from moesplit.weights.tensors import Tensor


def chosen_isa() -> str:
    available = _kernels.available_isas()
    isa = os.environ.get("MOESPLIT_ISA") or available[0]
    if isa not in available:
        raise MoesplitError(
            f"MOESPLIT_ISA is {isa!r}, but this CPU and build run only {', '.join(available)}"
        )
    return isa


@cache
def grid_of(kind: str) -> bytes:
    """The table that a type's weights come from, as int8. Empty for a type without one."""
    codec = getattr(gguf.quants, kind, None)
    if codec is None or codec.grid_hex is None:
        return b""
    codec.init_grid()
    return bytes(codec.grid.astype(np.int8))


@dataclass(frozen=True, slots=True)
class Cpu:
    native: _kernels.Cpu
    isa: str
    threads: int
    cores: list[list[int]]  # for each thread; empty if they are not pinned

    @classmethod
    def start(cls, threads: int | None = None, isa: str | None = None) -> "Cpu":
        isa = isa or chosen_isa()
        cores = system.usable_cores()
        threads = threads or system.usable_threads()
        # A pool that leaves cores free may be one of several, which must not all take the first.
        pinned = cores if threads == len(cores) else []
        return cls(_kernels.Cpu(isa, threads, pinned), isa, threads, pinned)

    def adopt_thread(self) -> None:
        """Gives the calling thread the core that the pool keeps for its caller.

        Both services call from the same core, so on one host a hop wakes no idle core.
        """
        if self.cores:
            system.pin_thread(self.cores[0])

    def matrix(self, kind: str, data: NDArray[np.uint8], *shape: int) -> _kernels.Matrix:
        """`shape` is [rows, columns], or [count, rows, columns]. Raises ValueError."""
        count, rows, columns = (1, *shape)[-3:]
        rows_in_order = np.ascontiguousarray(data)
        return _kernels.Matrix(
            self.native, kind, rows_in_order, count, rows, columns, grid_of(kind)
        )

    def repack(self, tensor: Tensor) -> _kernels.Matrix:
        try:
            matrix = self.matrix(tensor.type, tensor.data, *tensor.shape)
        except ValueError as error:
            raise MoesplitError(f"{tensor.path}: {tensor.name}: {error}") from None
        tensor.release()
        return matrix

    def expert_layer(
        self, layer: ExpertLayer, files: Mapping[Path, ModelFile]
    ) -> _kernels.ExpertLayer:
        """With no expert in memory."""
        nothing = [np.empty(0, np.float32)] * 3
        biases = [bias.floats() for bias in layer.biases] or nothing
        gate, up, down = (
            (t.type, files[t.path].native, t.offset, t.stride, grid_of(t.type), bias, scales)
            for t, bias, scales in zip(
                layer.matrices, biases, layer.scale_values() or nothing, strict=True
            )
        )
        experts, width, hidden = layer.up.shape
        try:
            return _kernels.ExpertLayer(
                self.native, experts, hidden, width, gate, up, down, layer.gating.native()
            )
        except ValueError as error:
            raise MoesplitError(f"{layer.gate.path}: layer {layer.index}: {error}") from None

    def __str__(self) -> str:
        return f"{self.isa} kernels on {self.threads} thread{'s' * (self.threads != 1)}"
