"""The native module. kernels/bindings.cpp defines it; the headers there describe each call."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moesplit.arrays import Buffer

PAGE_TOKENS: int
MAX_EXCHANGE_TOKENS: int
MAX_TOP_K: int

def available_isas() -> list[str]: ...
def tensor_types() -> list[str]: ...

class Cpu:
    def __init__(self, isa: str, threads: int, cores: Sequence[Sequence[int]]) -> None: ...

class Matrix:
    def __init__(
        self, cpu: Cpu, type: str, data: Buffer, count: int, rows: int, columns: int
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...

class Experts:
    def __init__(self, cpu: Cpu) -> None: ...
    def add_layer(self, index: int, gate: Matrix, up: Matrix, down: Matrix, /) -> None: ...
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
    def __init__(self, pages: int, kv_heads: int, head_dim: int) -> None: ...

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
    def rope_angles(self, frequencies: Sequence[float], /) -> Tensor: ...
    def rope(self, x: Tensor, angles: Tensor, adjacent: bool, /) -> Tensor: ...
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: KvCache, scale: float, window: int, /
    ) -> Tensor: ...
    def route(self, logits: Tensor, router: Router, /) -> tuple[Tensor, Tensor]: ...
