"""The embedding table. It stays in the file, since a step needs only its own tokens' rows."""

import numpy as np

from moesplit._kernels import RowReader
from moesplit.arrays import Floats, Ints
from moesplit.errors import MoesplitError
from moesplit.host.cpu import chosen_isa, grid_of
from moesplit.weights.model_file import ModelFile
from moesplit.weights.tensors import Tensor


class Embeddings:
    def __init__(self, table: Tensor, scale: float) -> None:
        rows, self._width = table.shape
        self._file = ModelFile(table.path)
        self._scale = scale
        with table.path.open("rb") as file:
            grid = grid_of(table.type)
            self._reader = RowReader(
                chosen_isa(), table.type, file.fileno(), table.offset, rows, self._width, grid
            )

    def __call__(self, token_ids: Ints) -> Floats:
        name = self._file.path.name
        embedded = np.empty((len(token_ids), self._width), np.float32)
        try:
            self._reader.read(token_ids, self._scale, embedded)
        except ValueError as error:
            raise MoesplitError(f"{name} may have been overwritten: {error}") from None
        if self._file.has_changed():
            raise MoesplitError(f"{name} has been overwritten; restart the attention service")
        return embedded
