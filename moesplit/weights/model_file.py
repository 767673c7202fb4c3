"""An open file of the model, and whether it still is what was opened."""

import os
import weakref
from pathlib import Path

from moesplit import _kernels


class ModelFile:
    """Renaming another file over its path changes nothing here."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_as = self._stamp()
        self.native = _kernels.File(self._descriptor)

    def has_changed(self) -> bool:
        try:
            return self._stamp() != self._opened_as
        except OSError:  # a lost mount fails reads too, and what is in memory stays right
            return False

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
