"""The torch backend's pages and states, as bytes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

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
        on_host = self._host_block()
        self._transfer(on_host.split(self._sizes), self._rows(index))
        return on_host.numpy().data

    def write(self, index: int, data: memoryview) -> None:
        on_host = self._host_block()
        on_host.numpy()[:] = np.frombuffer(data, np.uint8)
        self._transfer(self._rows(index), on_host.split(self._sizes))

    def _host_block(self) -> Tensor:
        with self._on_device():
            return torch.empty(self.nbytes, dtype=torch.uint8, pin_memory=self._parts[0].is_cuda)

    def _transfer(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Part by part, since a whole block would take device memory that a step may need."""
        is_cuda = self._parts[0].is_cuda
        with self._on_device():
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=is_cuda)
            if is_cuda:
                done = torch.cuda.Event(blocking=True)
                done.record()
                done.synchronize()

    def _on_device(self) -> AbstractContextManager[object]:
        part = self._parts[0]
        return torch.cuda.device(part.device) if part.is_cuda else nullcontext()

    def _rows(self, index: int) -> list[Tensor]:
        return [part[index] for part in self._parts]
