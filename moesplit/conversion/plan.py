"""Says how each GGUF tensor is read from a checkpoint, before any is."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from moesplit.conversion.shards import Shards

Order = NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class Planned:
    name: str
    shape: tuple[int, ...]
    # Gives rows [first, end) of one matrix of the stack. A vector is one row.
    read: Callable[[int, int, int], NDArray[Any]]
    run: int = 1  # rows that are read together
    encoded: GGMLQuantizationType | None = None  # `read` gives bytes of this type, not f32
    stored_shape: tuple[int, ...] = ()  # if the file gives it another, with the same rows


def copied(source: Shards, new: str, old: str, *shape: int) -> Planned:
    source.claim(old, shape)
    rows = (1, *shape)[-2]
    return Planned(new, shape, lambda m, a, b: source.floats(old, m * rows + a, m * rows + b))


def linear(source: Shards, new: str, old: str, rows: int, columns: int) -> Iterator[Planned]:
    """The weight, and the bias if there is one."""
    yield copied(source, f"{new}.weight", f"{old}.weight", rows, columns)
    if f"{old}.bias" in source:
        yield copied(source, f"{new}.bias", f"{old}.bias", rows)


def halves(both: Planned, first_name: str, second_name: str) -> list[Planned]:
    """The upper and the lower rows of each matrix."""
    *count, rows, columns = both.shape
    half = rows // 2
    shape = (*count, half, columns)
    return [
        Planned(first_name, shape, both.read),
        Planned(second_name, shape, lambda m, a, b: both.read(m, half + a, half + b)),
    ]


def stacked(name: str, matrices: list[Planned]) -> Planned:
    shape = (len(matrices), *matrices[0].shape)
    return Planned(
        name, shape, lambda m, a, b: matrices[m].read(0, a, b), encoded=matrices[0].encoded
    )


def reshaped(source: Shards, new: str, old: str, *shape: int) -> Planned:
    """A small tensor, from whichever shape with as many values the checkpoint has."""
    found = source.shape(old)
    source.claim(old, found if math.prod(found) == math.prod(shape) else shape)

    def read(matrix: int, first: int, end: int) -> NDArray[Any]:
        values = source.floats(old, 0, math.prod(found[:-1]))
        return values.reshape(-1, *(1, *shape)[-2:])[matrix, first:end]

    return Planned(new, shape, read, run=(1, *shape)[-2])


def concatenated(name: str, parts: list[Planned]) -> Planned:
    """The rows of several matrices, in turn."""
    ends = np.cumsum([part.shape[0] for part in parts]).tolist()

    def read(matrix: int, first: int, end: int) -> NDArray[Any]:
        pieces = []
        while first < end:
            index = bisect_right(ends, first)
            start = ends[index] - parts[index].shape[0]
            pieces.append(parts[index].read(0, first - start, min(end, ends[index]) - start))
            first = ends[index]
        return np.concatenate(pieces)

    return Planned(name, (ends[-1], parts[0].shape[1]), read)


def transposed(source: Shards, new: str, old: str, count: int, rows: int, columns: int) -> Planned:
    """A stack of matrices, which the checkpoint has as [count, columns, rows]."""
    turned = copied(source, "", old, count, columns, rows)
    shape = count, rows, columns
    return Planned(new, shape, lambda m, a, b: turned.read(m, 0, columns).T[a:b], run=rows)


def side_by_side(name: str, left: Planned, right: Planned) -> Planned:
    shape = left.shape[0], left.shape[1] + right.shape[1]
    return Planned(name, shape, lambda *rows: np.hstack([left.read(*rows), right.read(*rows)]))


def as_mxfp4(pairs: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A byte holds values 2j and 2j + 1 of a block in a checkpoint, but j and j + 16 in GGUF."""
    codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(-1, 32)
    blocks = np.hstack([scales.reshape(-1, 1), codes[:, :16] | codes[:, 16:] << 4])
    return blocks.reshape(len(scales), -1)


def mapped(tensor: Planned, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Planned:
    return replace(tensor, read=lambda m, a, b: change(tensor.read(m, a, b)))


def columns_of(tensor: Planned, order: Order) -> Planned:
    """All of them, in another order."""
    return mapped(tensor, lambda rows: rows[:, order])


def rows_of(tensor: Planned, order: Order) -> Planned:
    """Some or all of a matrix's rows. Neighbours are read together."""

    def read(matrix: int, first: int, end: int) -> NDArray[Any]:
        wanted = order[first:end]
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.concatenate([tensor.read(matrix, int(r[0]), int(r[-1]) + 1) for r in runs])

    return replace(tensor, shape=(len(order), tensor.shape[-1]), read=read)


def paired_for_rope(tensor: Planned, head_dim: int) -> Planned:
    """Each head's two halves become adjacent pairs."""

    def read(matrix: int, first: int, end: int) -> NDArray[Any]:
        values = tensor.read(matrix, first, end)
        columns = tensor.shape[1] if len(tensor.shape) == 2 else 1
        return values.reshape(-1, 2, head_dim // 2, columns).swapaxes(1, 2).reshape(values.shape)

    return replace(tensor, read=read, run=head_dim)
