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
        # Even the empty ones: destroying any graph frees the cuBLAS workspace that the others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def __call__(self, warm_up: Action) -> Iterator[Cut]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # graphs take memory beside torch's allocator
        try:
            with torch.cuda.stream(self._stream):
                warm_up()  # libraries allocate on first use, which a capture forbids
                self._stream.synchronize()
                self._begin()
                try:
                    yield self._cut
                finally:
                    with suppress(RuntimeError):  # the last graph is empty, or already broken
                        self._end()
        except RuntimeError as error:
            raise CaptureError(str(error)) from error

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._pool)

    def _end(self) -> Action | None:
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            self._graphs[-1].capture_end()
        is_empty = any("Graph is empty" in str(warning.message) for warning in heard)
        return None if is_empty else self._graphs[-1].replay

    def _cut(self) -> Action | None:
        replay = self._end()
        self._begin()
        return replay
