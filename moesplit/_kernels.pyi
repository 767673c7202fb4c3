"""The native module. kernels/bindings.cpp defines it; the headers there describe each call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moesplit.arrays import Buffer

PAGE_TOKENS: int
MAX_TOP_K: int

def available_isas() -> list[str]: ...
def tensor_types() -> list[str]: ...
def protobuf_fields(message: memoryview, /) -> dict[int, Any]: ...

class Cpu:
    def __init__(self, isa: str, threads: int, cores: Sequence[Sequence[int]]) -> None: ...
    def measure_reads(self, size: int, /) -> float: ...
    def measure_dots(self) -> float: ...

class Matrix:
    def __init__(
        self, cpu: Cpu, type: str, data: NDArray[np.uint8], columns: int, grid: Buffer
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...

class RowReader:
    def __init__(
        self, isa: str, type: str, file: int, offset: int, rows: int, columns: int, grid: Buffer, /
    ) -> None: ...
    def read(self, ids: NDArray[np.int32], scale: float, out: Buffer, /) -> None: ...

class Experts:
    def __init__(self, cpu: Cpu) -> None: ...
    def add_layer(
        self,
        index: int,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        clamped: bool,
        biases: Sequence[NDArray[np.float32]],
        /,
    ) -> None: ...
    def run(
        self,
        layer: int,
        top_k: int,
        hidden: Buffer,
        ids: Buffer,
        weights: Buffer,
        wide: bool,
        out: Buffer,
        /,
    ) -> int: ...

class Tensor:
    @property
    def width(self) -> int: ...
    @property
    def per_output(self) -> bool: ...

class KvCache:
    def __init__(self, pages: int, kv_heads: int, head_dim: int, rotary_dim: int) -> None: ...

class Router:
    def __init__(
        self,
        experts: int,
        top_k: int,
        sigmoid: bool,
        bias: Sequence[float],
        groups: int,
        groups_used: int,
        renormalize: bool,
        scale: float,
    ) -> None: ...

class Segment:
    def run(self) -> None: ...
    @property
    def empty(self) -> bool: ...

class Graph:
    def __init__(self, cpu: Cpu, max_tokens: int, max_outputs: int, pages: int) -> None: ...
    def load(
        self,
        positions: NDArray[np.int32],
        seq_starts: NDArray[np.int32],
        page_table: NDArray[np.int32],
        output_rows: NDArray[np.int32],
        /,
    ) -> None: ...
    def view(self, x: Tensor, /) -> NDArray[np.float32]: ...
    def cut(self) -> Segment: ...
    def empty(self, width: int, per_output: bool, /) -> Tensor: ...
    def rms_norm(self, x: Tensor, weights: Sequence[float], epsilon: float, /) -> Tensor: ...
    def project(self, x: Tensor, weights: Sequence[Matrix], /) -> list[Tensor]: ...
    def add_scaled(self, x: Tensor, y: Tensor, scale: float, /) -> Tensor: ...
    def select_outputs(self, x: Tensor, /) -> Tensor: ...
    def project_heads(self, x: Tensor, weights: Matrix, /) -> Tensor: ...
    def add_bias(self, x: Tensor, bias: Sequence[float], /) -> Tensor: ...
    def swiglu(self, gate: Tensor, up: Tensor, /) -> Tensor: ...
    def gate(self, x: Tensor, logits: Tensor, /) -> Tensor: ...
    def rope_angles(self, frequencies: Sequence[float], magnitude: float, /) -> Tensor: ...
    def rope(self, x: Tensor, angles: Tensor, head_dim: int, adjacent: bool, /) -> Tensor: ...
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KvCache,
        scale: float,
        window: int,
        sinks: Sequence[float],
        /,
    ) -> Tensor: ...
    def attend_latents(
        self,
        q: Tensor,
        rotary_q: Tensor,
        latents: Tensor,
        rotary_k: Tensor,
        cache: KvCache,
        scale: float,
        /,
    ) -> Tensor: ...
    def route(self, logits: Tensor, router: Router, /) -> tuple[Tensor, Tensor]: ...
