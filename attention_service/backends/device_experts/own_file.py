"""Reads experts from the attention service's own file, repacked as a node would hold them."""

import logging
from collections.abc import Sequence

from torch import Tensor

from moesplit.errors import MoesplitError
from moesplit.host.cpu import Cpu
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.model_file import ModelFile

log = logging.getLogger(__name__)


class Unreadable(MoesplitError):
    pass


class OwnFile:
    """Any thread may read."""

    def __init__(self, layers: Sequence[ExpertLayer]) -> None:
        self.problem: str | None = None  # once set, it stays
        paths = {tensor.path for layer in layers for tensor in layer.matrices}
        self._files = {path: ModelFile(path) for path in paths}
        cpu = Cpu.start(1)
        self._layers = {layer.index: cpu.expert_layer(layer, self._files) for layer in layers}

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
        if problem and not self.problem:
            self.problem = problem
            log.warning("no more experts are copied from this service's own file: %s", problem)
        if self.problem:
            raise Unreadable(self.problem)
