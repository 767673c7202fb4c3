"""Captures segments as CUDA graphs, all in one memory pool, for native code to launch."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from attention_service.backends.base import Action, CaptureError, Cut
from moesplit._kernels import CudaSegment, CudaStream

_DRIVER = "libcuda.so.1"


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a capture, which CUDA invalidates if the garbage that is freed includes another graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Even the empty ones: destroying any graph frees the cuBLAS workspace that the others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._is_capturing = False

    @contextmanager
    def __call__(self, warm_up: Action) -> Iterator[Cut]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # graphs take memory beside torch's allocator
        try:
            # Graphs are launched where a step's inputs are copied, so that they come after those.
            replays = CudaStream(_DRIVER, torch.cuda.current_stream(self._device).cuda_stream)
            with collector_paused(), torch.cuda.stream(self._stream):
                warm_up()  # libraries allocate on first use, which a capture forbids
                self._stream.synchronize()
                self._begin()
                try:
                    yield partial(self._cut, replays)
                finally:
                    # Ending one twice would leave an error that fails the next eager launch.
                    if self._is_capturing:
                        with suppress(RuntimeError):  # the last graph is empty, or already broken
                            self._end()
        except RuntimeError as error:
            raise CaptureError(str(error)) from error

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._pool)
        self._is_capturing = True

    def _end(self) -> bool:
        """Says whether the graph has any work, which torch tells only in a warning's text."""
        self._is_capturing = False
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            self._graphs[-1].capture_end()
        return not any("Graph is empty" in str(warning.message) for warning in heard)

    def _cut(self, replays: CudaStream) -> CudaSegment | None:
        graph = self._graphs[-1]
        segment = CudaSegment(replays, graph.raw_cuda_graph_exec()) if self._end() else None
        self._begin()
        return segment
