"""The embedding table. It stays in the file, since a step needs only its own tokens' rows."""

import numpy as np

from moesplit._kernels import RowReader
from moesplit.arrays import Floats, Ints
from moesplit.errors import Unavailable
from moesplit.host.cpu import chosen_isa, grid_of
from moesplit.weights.model_file import ModelFile
from moesplit.weights.tensors import Tensor


class Embeddings:
    def __init__(self, table: Tensor, file: ModelFile, scale: float) -> None:
        rows, self._width = table.shape
        self._file = file
        self._scale = scale
        grid = grid_of(table.type)
        self._reader = RowReader(
            chosen_isa(), table.type, file.descriptor, table.offset, rows, self._width, grid
        )

    def __call__(self, token_ids: Ints) -> Floats:
        embedded = np.empty((len(token_ids), self._width), np.float32)
        try:
            self._reader.read(token_ids, self._scale, embedded)
        except ValueError as error:
            self._check_file()  # a change explains a failure
            raise Unavailable(f"cannot read {self._file.path.name}: {error}") from None
        self._check_file()
        return embedded

    def _check_file(self) -> None:
        if self._file.has_changed():
            raise Unavailable(overwritten(self._file))


def overwritten(file: ModelFile) -> str:
    return f"{file.path.name} has been overwritten; put it back, or restart the attention service"
