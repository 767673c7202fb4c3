"""The tile sizes of the matmul kernels."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tiles:
    """What one program takes in one turn of its loop."""

    rows: int
    columns: int
    warps: int
    stages: int
