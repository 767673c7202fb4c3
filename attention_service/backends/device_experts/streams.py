"""The few things that differ between CUDA and other devices: streams, events and pinned memory."""

import time
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from moesplit.arrays import Ints

_PORTABLE, _READ_ONLY = 1, 8  # flags of cudaHostRegister

Copies: TypeAlias = Iterable[tuple[Tensor, Tensor]]  # each a target and its source


class PinningRefused(Exception):
    pass


class Event(Protocol):
    """A point in a stream's work."""

    def synchronize(self) -> None:
        """Returns when the stream has passed it."""

    def elapsed_time(self, end_event: Any, /) -> float:
        """In milliseconds, once both have been passed."""


class Stream(Protocol):
    """A queue of work, which may run at any time after it was given."""

    def copy(self, pairs: Copies) -> None:
        """From pinned memory, which must stay as it is until the copies have run."""

    def upload(self, target: Tensor, values: Ints) -> None:
        """Of the values as they are now."""

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Holds back later work of this stream, and not the host."""


class Transfers(Protocol):
    @property
    def device(self) -> torch.device: ...

    def compute_stream(self) -> Stream:
        """The one that this thread's ops go to."""

    def new_stream(self) -> Stream: ...

    def new_pinned(self, size: int) -> Tensor: ...

    def pin(self, memory: Tensor) -> None:
        """Whole pages, which may be read-only. Raises PinningRefused."""

    def unpin(self, memory: Tensor) -> None:
        """No copy from it may be left to run."""


class _PassedEvent:
    def __init__(self) -> None:
        self.at = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "_PassedEvent", /) -> float:
        return 1000 * (end_event.at - self.at)


class _ImmediateStream:
    def copy(self, pairs: Copies) -> None:
        for target, source in pairs:
            target.copy_(source)

    def upload(self, target: Tensor, values: Ints) -> None:
        target.copy_(torch.from_numpy(values))

    def record(self) -> Event:
        return _PassedEvent()

    def wait(self, event: Event) -> None:
        pass


class ImmediateTransfers:
    """For the CPU, and any device whose copies block. Nothing needs pinning there."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def compute_stream(self) -> Stream:
        return _ImmediateStream()

    def new_stream(self) -> Stream:
        return _ImmediateStream()

    def new_pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def pin(self, memory: Tensor) -> None:
        pass

    def unpin(self, memory: Tensor) -> None:
        pass


class _CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def copy(self, pairs: Copies) -> None:
        torch.cuda.set_device(self._stream.device)  # or a new thread would use the first GPU too
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def upload(self, target: Tensor, values: Ints) -> None:
        # torch reuses a pinned block of its own only when the copies from it have run.
        self.copy([(target, torch.from_numpy(values).pin_memory())])

    def record(self) -> Event:
        # A thread that waits for it sleeps, since the nodes need the cores.
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record(self._stream)
        return event

    def wait(self, event: Event) -> None:
        assert isinstance(event, torch.cuda.Event)
        self._stream.wait_event(event)


class CudaTransfers:
    """Any thread may use it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def compute_stream(self) -> Stream:
        return _CudaStream(torch.cuda.current_stream(self.device))

    def new_stream(self) -> Stream:
        return _CudaStream(torch.cuda.Stream(self.device))

    def new_pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def pin(self, memory: Tensor) -> None:
        torch.cuda.set_device(self.device)
        runtime = torch.cuda.cudart()
        result = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE | _READ_ONLY)
        if result != runtime.cudaError.success:
            raise PinningRefused(runtime.cudaGetErrorString(result))

    def unpin(self, memory: Tensor) -> None:
        torch.cuda.set_device(self.device)
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())))


def transfers_for(device: torch.device) -> Transfers:
    return CudaTransfers(device) if device.type == "cuda" else ImmediateTransfers(device)
