"""A tensor in a mapped GGUF file, or some of its rows."""

import mmap
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moesplit.arrays import Floats
from moesplit.weights.tensor_types import dequantize


@dataclass(frozen=True, slots=True)
class Tensor:
    path: Path
    name: str
    type: str
    shape: tuple[int, ...]  # slowest dimension first
    offset: int  # of its first row in the file
    data: NDArray[np.uint8]  # its rows in order, as [..., bytes in a row]; a view of the file
    mapping: mmap.mmap

    def floats(self) -> Floats:
        return np.array(dequantize(self.data, self.type)).reshape(self.shape)

    def rows(self, first: int, count: int, period: int | None = None) -> "Tensor":
        """A matrix of `count` rows out of every `period`, or out of all. Nothing is read."""
        rows = self.data.reshape(-1, self.data.shape[-1])
        data = rows.reshape(-1, period or len(rows), rows.shape[1])[:, first : first + count]
        offset = self.offset + first * rows.shape[1]
        shape = (len(data) * count, self.shape[-1])
        return replace(self, data=data, offset=offset, shape=shape)

    def stacked(self, count: int) -> "Tensor":
        """The same rows, as this many matrices."""
        rows = self.data.size // self.data.shape[-1]
        return replace(self, shape=(count, rows // count, self.shape[-1]))

    @property
    def stride(self) -> int:
        """The bytes from one matrix of a stack to the next."""
        return self.data.reshape(*self.shape[:-1], self.data.shape[-1]).strides[0]

    def release(self) -> None:
        """Takes the file's pages out of this process's memory. They come back if read again."""
        self.mapping.madvise(mmap.MADV_DONTNEED)
