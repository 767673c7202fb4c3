"""Reads experts from the attention service's own file, repacked as a node would hold them."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from moesplit.errors import MoesplitError
from moesplit.host.cpu import Cpu
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.model_file import ModelFile

log = logging.getLogger(__name__)

_RETRY_S = 60.0


class Unreadable(MoesplitError):
    pass


class OwnFile:
    """Any thread may read."""

    def __init__(self, layers: Sequence[ExpertLayer], files: Mapping[Path, ModelFile]) -> None:
        self._files = files
        self._failure: str | None = None  # of the last read
        self._retry_at = 0.0
        cpu = Cpu.start(1)
        self._layers = {layer.index: cpu.expert_layer(layer, files) for layer in layers}

    @property
    def problem(self) -> str | None:
        """Why it is not to be read for now. A mount may come back, and a file be restored."""
        return self._failure if time.monotonic() < self._retry_at else None

    def read(self, layer: int, experts: Sequence[int], threads: int, out: Tensor) -> None:
        """Side by side. Raises Unreadable."""
        problem = None
        try:
            self._layers[layer].read(experts, threads, out.numpy())
        except RuntimeError as error:
            problem = str(error)
        # Only a check after the read vouches for it.
        for file in self._files.values():
            if file.has_changed():
                problem = f"{file.path} has changed since it was opened"
        if problem and problem != self._failure:
            log.warning("for now, no experts are copied from this service's own file: %s", problem)
        self._failure = problem
        if problem:
            self._retry_at = time.monotonic() + _RETRY_S
            raise Unreadable(problem)
