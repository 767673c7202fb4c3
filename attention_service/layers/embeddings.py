"""What the host gives a step for each token. Tables stay in the file, and are read by row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from attention_service.batch import StepBatch
from attention_service.ops import Ops
from attention_service.ops import Tensor as Rows
from moesplit._kernels import RowReader
from moesplit.arrays import Floats, Ints
from moesplit.errors import Unavailable
from moesplit.host.cpu import chosen_isa, grid_of
from moesplit.weights.model_file import ModelFile
from moesplit.weights.tensors import Tensor


class Embeddings:
    def __init__(self, table: Tensor, file: ModelFile, scale: float) -> None:
        self.rows, self.width = table.shape
        self._file = file
        self._scale = scale
        grid = grid_of(table.type)
        self._reader = RowReader(
            chosen_isa(), table.type, file.descriptor, table.offset, self.rows, self.width, grid
        )

    def __call__(self, token_ids: Ints) -> Floats:
        embedded = np.empty((len(token_ids), self.width), np.float32)
        try:
            self._reader.read(token_ids, self._scale, embedded)
        except ValueError as error:
            self._check_file()  # a change explains a failure
            raise Unavailable(f"cannot read {self._file.path.name}: {error}") from None
        self._check_file()
        return embedded

    def announce(self, ids: Ints) -> None:
        """Starts the disk on all of these rows at once."""
        self._reader.announce(ids)

    def _check_file(self) -> None:
        if self._file.has_changed():
            raise Unavailable(overwritten(self._file))


class HostInput(Protocol):
    """More columns for each token, which one layer reads."""

    @property
    def width(self) -> int: ...

    def __call__(self, batch: StepBatch) -> Floats: ...


@dataclass(frozen=True, slots=True)
class Inputs:
    """They lie side by side, so that one copy brings them all to the device."""

    table: Embeddings
    others: Sequence[HostInput]

    @property
    def width(self) -> int:
        return self.table.width + sum(other.width for other in self.others)

    def __call__(self, batch: StepBatch) -> Floats:
        embedded = self.table(batch.token_ids)
        for image, in_step, in_image in batch.image_rows():
            embedded[in_step] = image.embeddings[in_image, : self.table.width]
        if not self.others:
            return embedded
        return np.hstack([embedded, *(other(batch) for other in self.others)])

    def split(self, ops: Ops, x: Rows) -> tuple[Rows, dict[HostInput, Rows]]:
        if not self.others:
            return x, {}
        first = self.table.width
        parts = {}
        for other in self.others:
            parts[other] = ops.columns(x, first, other.width)
            first += other.width
        return ops.columns(x, 0, self.table.width), parts


def overwritten(file: ModelFile) -> str:
    return f"{file.path.name} has been overwritten; put it back, or restart the attention service"
