"""What the graph runner needs of a backend, besides its ops."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from attention_service.batch import Limits, SequenceMemory, StepBatch
from attention_service.memory.footprint import ModelFootprint
from attention_service.ops import Experts, Ops, Routing, Tensor
from moesplit.arrays import Floats, Ints
from moesplit.v1 import experts_pb2, inference_pb2

INSTALL_GPU_EXTRA = f"in moesplit's folder, run `{sys.executable} -m pip install '.[gpu]'`"

Action: TypeAlias = Callable[[], None]
# Returns what replays the ops recorded since the last cut, or None if there were none. If that is a
# `_kernels.Segment`, a replay runs no Python.
Cut: TypeAlias = Callable[[], Action | None]


class CaptureError(Exception):
    """The backend cannot record a step, but can still run it eagerly."""


class StaleWeights(Exception):
    """A streamed expert may have been copied wrongly, so the step must run again."""


def is_out_of_memory(error: Exception) -> bool:
    """cuBLAS, Triton and torch on the CPU all report that as a plain RuntimeError."""
    if isinstance(error, RuntimeError):
        return bool(re.search("out of memory|allocate memory|ALLOC_FAILED", str(error)))
    return isinstance(error, MemoryError)


class Pending(Protocol):
    """An exchange in flight. Dropping it gives up the answer."""

    def receive(self, sums: Floats) -> None: ...


class Exchanger(Protocol):
    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> Pending: ...


class Nodes(Protocol):
    """What experts on the device need of the fleet, besides exchanges."""

    def descriptions(self) -> Iterable[experts_pb2.DescribeResponse]: ...

    @property
    def spent_ns(self) -> Callable[[], tuple[int, int]]: ...


class StreamedExperts(Experts, Protocol):
    def finish(self) -> None:
        """Waits for the device. This and `send` raise StaleWeights."""


class DeviceExperts(Protocol):
    """The experts that the backend's device computes itself."""

    @property
    def holds_all(self) -> bool: ...

    def start(self) -> None:
        """The steps so far were trials."""

    def start_step(self, batch: StepBatch, nodes: Exchanger) -> Exchanger:
        """Returns what passes this step's misses to the nodes."""

    def second_half(self, batch: StepBatch, nodes: Exchanger) -> Exchanger:
        """The same, after `start_step` with the first half."""

    def streams(self, batch: StepBatch) -> bool:
        """Whether the step is worth streaming for."""

    def streamed_step(
        self, batch: StepBatch, backend: "Backend", after_layer: Action
    ) -> StreamedExperts | None:
        """After `start_step`. None unless it `streams`."""

    def multiply(self, layer: int, hidden: Tensor, routing: Routing) -> Any:
        """The op for the choices that are cached."""

    def total(self, products: Any, node_sums: Floats | None) -> Tensor:
        """The op that adds those up, with what the nodes put in an array of `from_host`."""

    def status(self) -> inference_pb2.DeviceExperts: ...

    def close(self) -> None: ...


class Device(Protocol):
    """Where a backend will run, once the memory there has decided its limits."""

    @property
    def name(self) -> str:
        """As torch has it."""

    @property
    def is_host(self) -> bool: ...

    def free_bytes(self) -> int | None:
        """None where it has the host's memory, or cannot tell."""

    def weight_bytes(self, footprint: ModelFootprint) -> int: ...

    def start(self, limits: Limits, input_width: int) -> "Backend": ...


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

    def memory(self) -> SequenceMemory:
        """Once the model is loaded."""

    def twin(self) -> "Backend":
        """For the second half of a step. It shares the weights and the caches, but no buffer."""

    def resume(self) -> None:
        """The next ops are of the step that this was last loaded with, and not of its twin's."""

    def wait(self) -> None:
        """Returns when all ops so far have run."""

    def adopt_thread(self) -> None:
        """Tells the backend that this thread will run the steps."""

    def close(self) -> None: ...
