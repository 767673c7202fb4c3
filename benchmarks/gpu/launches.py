"""Counts the launches, copies and waits of a decode layer on a GPU, without needing one.

A step is captured and replayed on meta tensors. Every Triton launch counts, and so does every torch
op on the device that is neither a view nor a bare allocation.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from attention_service.backends.base import Action, Cut
from attention_service.backends.stand_ins import HostExperts
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.triton.ops import TritonOps
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import check_model, load_model
from attention_service.runner.graph_runner import GraphRunner
from benchmarks.models.families import FAMILIES, write_family
from moesplit.weights.checkpoint import Checkpoint

_COPY, _WAIT, _EXCHANGE = "copy", "wait", "exchange"
_FREE_OPS = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


@dataclass(frozen=True, slots=True)
class LayerCounts:
    launches: list[str]  # the kernels' names
    copies: int  # between the host and the device
    waits: int


class DeviceLog(TorchDispatchMode):
    """Names what a GPU would be asked to do, where meta tensors stand for its own."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            self.events.append(_COPY)
            return args[0]
        result = op(*args, **kwargs or {})
        on_device = any(torch.is_tensor(x) and x.is_meta for x in tree_leaves((args, result)))
        if on_device and not op.is_view and op.overloadpacket.__name__ not in _FREE_OPS:
            self.events.append(str(op.overloadpacket))
        return result

    @contextmanager
    def listening(self) -> Iterator[None]:
        def launcher(kernel: Any, _: Any) -> Callable[..., None]:
            return lambda *_, **__: self.events.append(kernel.__name__.lstrip("_"))

        with self, patch.object(KernelInterface, "__getitem__", launcher):
            yield

    @contextmanager
    def capture(self, warm_up: Action) -> Iterator[Cut]:
        """A segment's replay logs again what was logged while it was recorded."""

        def cut() -> Action | None:
            recorded = self.events.copy()
            self.events.clear()
            return partial(self.events.extend, recorded) if recorded else None

        warm_up()
        self.events.clear()
        yield cut


def count_layer(path: Path, tokens: int = 1) -> LayerCounts:
    """From a replayed step's first exchange to its second, which is one whole layer."""
    checkpoint = Checkpoint.open_supported(path)
    log = DeviceLog()

    class Backend(TorchBackend):
        def wait(self) -> None:
            log.events.append(_WAIT)

    class Experts(HostExperts):
        def send(self, *request: Any) -> Any:
            log.events.append(_EXCHANGE)
            return super().send(*request)

    limits = Limits(pages=tokens, step_tokens=tokens, sequences=tokens, states=2 * tokens)
    chunks = [Chunk([0], 5, [row], 1, 2 * row, {0: 2 * row + 1}) for row in range(tokens)]
    with log.listening():
        ops = TritonOps(torch.device("meta"), limits)
        backend = Backend(ops, check_model(checkpoint).input_width, log.capture)
        backend.buckets = [tokens]
        runner = GraphRunner(load_model(checkpoint, ops), backend, Experts())
        log.events.clear()
        runner.step(StepBatch.pack(chunks))

    first = log.events.index(_EXCHANGE) + 1
    layer = log.events[first : log.events.index(_EXCHANGE, first)]
    launches = [event for event in layer if event not in (_COPY, _WAIT)]
    return LayerCounts(launches, layer.count(_COPY), layer.count(_WAIT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="by default, one of each family")
    parser.add_argument("--tokens", type=int, default=1, choices=range(1, 65), metavar="1..64")
    parser.add_argument("--kernels", action="store_true", help="also name each launch")
    arguments = parser.parse_args()
    print(f"{'':24}Launches  Copies  Waits")
    with tempfile.TemporaryDirectory() as folder:
        paths = {path.name: path for path in arguments.files} or {
            name: write_family(Path(folder, f"{name}.gguf"), family)
            for name, family in FAMILIES.items()
        }
        for name, path in paths.items():
            counts = count_layer(path, arguments.tokens)
            print(f"{name:24}{len(counts.launches):8}{counts.copies:8}{counts.waits:7}")
            if arguments.kernels:
                print("   ", *counts.launches)


if __name__ == "__main__":
    main()
