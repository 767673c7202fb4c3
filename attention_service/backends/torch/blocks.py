"""The torch backend's pages and states, as bytes."""

import numpy as np
import torch
from torch import Tensor


class TorchBlocks:
    """Its copies are on the device's default stream, as the steps are."""

    def __init__(self, tensors: list[Tensor]) -> None:
        """Each has a row for each block."""
        self._parts = [tensor.flatten(1).view(torch.uint8) for tensor in tensors]
        self._sizes = [part.shape[1] for part in self._parts]
        self.nbytes = sum(self._sizes)

    def copy(self, source: int, target: int) -> None:
        if source != target and self._parts:
            torch._foreach_copy_(self._rows(target), self._rows(source))

    def read(self, index: int) -> memoryview:
        return torch.cat(self._rows(index)).cpu().numpy().data

    def write(self, index: int, data: memoryview) -> None:
        on_host = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        parts = on_host.to(self._parts[0].device).split(self._sizes)
        torch._foreach_copy_(self._rows(index), parts)

    def _rows(self, index: int) -> list[Tensor]:
        return [part[index] for part in self._parts]
