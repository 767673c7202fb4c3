"""What the graph runner needs of a backend, besides its ops."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from attention_service.batch import Limits, StepBatch
from attention_service.memory.footprint import ModelFootprint
from attention_service.ops import Ops, Tensor
from moesplit.arrays import Floats

INSTALL_GPU_EXTRA = f"in moesplit's folder, run `{sys.executable} -m pip install '.[gpu]'`"

Action: TypeAlias = Callable[[], None]
# Returns what replays the ops recorded since the last cut, or None if there were none. If that is a
# `_kernels.Segment`, a replay runs no Python.
Cut: TypeAlias = Callable[[], Action | None]


class CaptureError(Exception):
    """The backend cannot record a step, but can still run it eagerly."""


def is_out_of_memory(error: Exception) -> bool:
    """cuBLAS, Triton and torch on the CPU all report that as a plain RuntimeError."""
    if isinstance(error, RuntimeError):
        return bool(re.search("out of memory|allocate memory|ALLOC_FAILED", str(error)))
    return isinstance(error, MemoryError)


class Device(Protocol):
    """Where a backend will run, once the memory there has decided its limits."""

    @property
    def is_host(self) -> bool: ...

    def free_bytes(self) -> int | None:
        """None where it has the host's memory, or cannot tell."""

    def weight_bytes(self, footprint: ModelFootprint) -> int: ...

    def start(self, limits: Limits, hidden_size: int) -> "Backend": ...


class Backend(Protocol):
    @property
    def ops(self) -> Ops: ...

    @property
    def buckets(self) -> Sequence[int]:
        """The step sizes to capture, largest first."""

    @property
    def rehearsal_tokens(self) -> int:
        """The size of a step to try at the start, so that memory runs out then or never. Or 0."""

    def bucket_for(self, batch: StepBatch) -> int | None:
        """The graph that can run this batch, or None to run it eagerly."""

    def padding(self, tokens: int) -> Tensor:
        """Fills the static buffers with padding alone, and returns the embeddings' buffer."""

    def load(self, batch: StepBatch, embedded: Floats, bucket: int | None) -> Tensor:
        """Copies a step into the static buffers, and returns the embeddings' buffer."""

    def capture(self, warm_up: Action) -> AbstractContextManager[Cut]:
        """Records the ops issued inside. It may first call `warm_up` to run them eagerly."""

    def to_host(self, name: str, *tensors: Tensor) -> list[NDArray[Any]]:
        """Static arrays whose first rows hold the tensors after `wait`. It takes one copy."""

    def from_host(self, like: Tensor) -> tuple[Floats, Callable[[], Tensor]]:
        """A static array for the host to fill, and the op that makes it a tensor."""

    def copy_page(self, source: int, target: int) -> None:
        """In every layer's cache, between steps."""

    def wait(self) -> None:
        """Returns when all ops so far have run."""

    def adopt_thread(self) -> None:
        """Tells the backend that this thread will run the steps."""

    def close(self) -> None: ...
