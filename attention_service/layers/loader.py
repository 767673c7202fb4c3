"""Hands a checkpoint's tensors to a backend, checking every shape and missing none."""

import math
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from attention_service.layers.basic import GroupedNorm, Linear
from attention_service.layers.embeddings import Embeddings, HostInput
from attention_service.ops import Loading, Norm
from moesplit.arrays import Floats
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.foreign_keys import check_unread_keys
from moesplit.weights.tensors import Tensor


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: Loading) -> None:
        self.checkpoint = checkpoint
        self.ops = ops
        self.hidden = checkpoint.size("embedding_length")
        self.host_inputs: list[HostInput] = []  # that layers ask for, besides the embeddings
        has_rms_key = (
            f"{checkpoint.architecture}.attention.layer_norm_rms_epsilon" in checkpoint.metadata
        )
        is_plain = checkpoint.architecture == "nemotron_h_moe" and not has_rms_key
        self.epsilon = checkpoint.number(
            f"attention.layer_norm{'' if is_plain else '_rms'}_epsilon"
        )
        used = len(checkpoint.layers) + (checkpoint.prediction_layer is not None)
        trailing = range(used, checkpoint.size("block_count"))
        self._unused = {name for name in checkpoint.tensors if _layer_of(name) not in trailing}
        self._scales = {
            name
            for name, tensor in checkpoint.tensors.items()
            if name.endswith(".scale") and math.prod(tensor.shape) == 1
        }

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def size(self, name: str) -> int:
        """How many values a tensor has, or 0 without it."""
        tensor = self.checkpoint.tensors.get(name)
        return math.prod(tensor.shape) if tensor else 0

    def skip(self, names: Iterable[str]) -> None:
        self._unused.difference_update(names)

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        self._unused.discard(name)
        return self.checkpoint.tensor(name, *shape)

    def vector(self, name: str, size: int) -> Floats:
        """In whichever shape its writer gave it."""
        tensor = self.checkpoint.tensors.get(name)
        shape = tensor.shape if tensor and math.prod(tensor.shape) == size else (size,)
        return self.tensor(name, *shape).floats().ravel()

    def scale(self, name: str) -> float:
        """The factor on a matrix's products. That of its inputs is only for rounding those."""
        self.skip([f"{name}.input_scale"])
        if f"{name}.scale" not in self._scales:
            return 1.0
        return float(self.vector(f"{name}.scale", 1).item())

    def table(self, name: str, rows: int | None, columns: int, scale: float = 1.0) -> Embeddings:
        tensor = self.tensor(f"{name}.weight", rows, columns)
        return Embeddings(tensor, self.checkpoint.files[tensor.path], scale * self.scale(name))

    def optional_vector(self, name: str, size: int) -> Floats | None:
        return self.tensor(name, size).floats() if self.has(name) else None

    def norm(self, name: str, size: int, epsilon: float | None = None, divisor: float = 1) -> Norm:
        vector = self.tensor(f"{name}.weight", size).floats() / np.float32(divisor)
        return self.norm_of(vector, epsilon)

    def norm_of(self, vector: Floats, epsilon: float | None = None) -> Norm:
        return Norm(self.ops.load_vector(vector), epsilon or self.epsilon)

    def plain_norm(self, size: int) -> Norm:
        return self.norm_of(np.ones(size, np.float32))

    def grouped_norm(self, name: str, groups: int, size: int) -> GroupedNorm:
        vector = self.vector(f"{name}.weight", groups * size)
        return GroupedNorm(self.plain_norm(size), self.ops.load_vector(vector))

    def fused_or_not(self, fused: str, sizes: dict[str, int], columns: int) -> list[Linear]:
        """Maps by their names and rows, which one tensor may hold in that order."""
        if self.has(f"{fused}.weight"):
            return self.linears(fused, list(sizes.values()), columns)
        return [self.linear(name, rows, columns) for name, rows in sizes.items()]

    def linear(self, name: str, rows: int, columns: int) -> Linear:
        return self.linears(name, [rows], columns)[0]

    def linears(
        self,
        name: str,
        sizes: list[int],
        columns: int,
        heads: int = 1,
        around: tuple[int, int] = (0, 0),
    ) -> list[Linear]:
        """Takes apart a map whose rows are, for each head, runs of these sizes.

        `around` is how many rows before and after those belong to other maps.
        """
        period = sum(sizes)
        load = self.ops.load_vector
        (before, after) = around
        rows = heads * period
        whole = self.tensor(f"{name}.weight", before + rows + after, columns).rows(before, rows)
        bias = self.optional_vector(f"{name}.bias", before + rows + after)
        if bias is not None:
            bias = bias[before : before + rows]
        return [
            Linear(
                self.ops.load_matrix(whole.rows(end - size, size, period)),
                None
                if bias is None
                else load(bias.reshape(heads, -1)[:, end - size : end].ravel()),
                self.scale(name),
            )
            for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]

    def refuse_leftovers(self) -> None:
        if self._unused:
            raise self.checkpoint.unknown_tensor(min(self._unused))
        check_unread_keys(self.checkpoint)


def _layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    match name.split("."):
        case ["blk", index, *_] if index.isdecimal() and len(index) < 10:
            return int(index)
    return -1
