"""Captures segments as CUDA graphs, all in one memory pool."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from attention_service.backends.base import Action, CaptureError, Cut


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def __call__(self, warm_up: Action) -> Iterator[Cut]:
        graph = torch.cuda.CUDAGraph()

        def cut() -> Action:
            nonlocal graph
            graph.capture_end()
            finished, graph = graph, torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool)
            return finished.replay

        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                warm_up()  # libraries allocate on first use, which a capture forbids
                self._stream.synchronize()
                graph.capture_begin(self._pool)
                try:
                    yield cut
                finally:
                    with suppress(RuntimeError):  # the last graph is empty, or already broken
                        graph.capture_end()
        except RuntimeError as error:
            raise CaptureError(str(error)) from error
