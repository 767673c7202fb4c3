"""The torch backend: static buffers and buckets around the torch ops."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.base import Action, Cut
from attention_service.backends.torch_ops import StepTensors, TorchOps
from attention_service.batch import Limits, StepBatch
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats

Capture: TypeAlias = Callable[[Action], AbstractContextManager[Cut]]


class TorchBackend:
    """With a capture, decode steps are padded to buckets and replayed. Others run eagerly."""

    def __init__(
        self, device: torch.device, limits: Limits, hidden_size: int, capture: Capture | None
    ) -> None:
        self._device, self._limits, self._capture = device, limits, capture
        self._embedded = torch.zeros(limits.step_tokens, hidden_size, device=device)
        # Positions, slots, sequences and output rows.
        self._indices = torch.zeros(4, limits.step_tokens, dtype=torch.int64, device=device)
        table_pages = min(limits.pages, -(-limits.context // PAGE_TOKENS))
        self._page_table = torch.zeros(
            limits.sequences, table_pages, dtype=torch.int32, device=device
        )
        self._spare_slot = limits.pages * PAGE_TOKENS  # padding writes here, and nothing reads it
        self._host: dict[str, tuple[Tensor, NDArray[Any]]] = {}
        self._is_cuda = device.type == "cuda"
        self.ops = TorchOps(device, limits)
        sizes = {1, 2, 4, *range(8, limits.sequences, 8), limits.sequences}
        self.buckets = sorted((s for s in sizes if capture and s <= limits.sequences), reverse=True)

    def bucket_for(self, batch: StepBatch) -> int | None:
        tokens = len(batch.token_ids)
        is_decode = tokens == len(batch.page_table) == len(batch.output_rows)
        return min((size for size in self.buckets if is_decode and size >= tokens), default=None)

    def padding(self, bucket: int) -> Tensor:
        self._indices.zero_()[1].fill_(self._spare_slot)
        return self._point_at_bucket(bucket)

    def load(self, batch: StepBatch, embedded: Floats, bucket: int | None) -> Tensor:
        tokens, outputs = len(batch.token_ids), len(batch.output_rows)
        sequences = np.repeat(np.arange(len(batch.page_table)), np.diff(batch.seq_starts))
        page_indices, offsets = np.divmod(batch.positions, PAGE_TOKENS)
        indices = np.zeros((4, bucket or tokens), np.int64)
        indices[0, :tokens] = batch.positions
        indices[1, :tokens] = batch.page_table[sequences, page_indices] * PAGE_TOKENS + offsets
        indices[1, tokens:] = self._spare_slot
        indices[2, :tokens] = sequences
        indices[3, :outputs] = batch.output_rows

        self._indices[:, : indices.shape[1]] = torch.from_numpy(indices)
        rows, pages = batch.page_table.shape
        self._page_table[:rows, :pages] = torch.from_numpy(batch.page_table)
        self._embedded[:tokens] = torch.from_numpy(embedded)
        if bucket:
            return self._point_at_bucket(bucket)
        edges = pairwise(batch.seq_starts.tolist())
        return self._point(
            [(range(a, b), int(batch.positions[b - 1]) + 1) for a, b in edges], outputs
        )

    def _point_at_bucket(self, bucket: int) -> Tensor:
        longest = self._page_table.shape[1] * PAGE_TOKENS
        return self._point([(range(row, row + 1), longest) for row in range(bucket)], bucket)

    def _point(self, runs: list[tuple[range, int]], outputs: int) -> Tensor:
        rows = runs[-1][0].stop
        positions, slots, sequences, output_rows = self._indices[:, :rows]
        self.ops.step = StepTensors(
            positions, slots, sequences, self._page_table, output_rows[:outputs], runs
        )
        return self._embedded[:rows]

    def copy_page(self, source: int, target: int) -> None:
        for pages in self.ops.pages:
            pages[target] = pages[source]

    def capture(self, warm_up: Action) -> AbstractContextManager[Cut]:
        assert self._capture is not None
        return self._capture(warm_up)

    def _host_buffer(self, name: str, like: Tensor) -> tuple[Tensor, NDArray[Any]]:
        """Its rows for a tensor like this, and all of it as an array. The warm-up allocates it."""
        if name not in self._host:
            rows = self._limits.outputs if name == "logits" else self._limits.step_tokens
            buffer = torch.zeros(rows, like.shape[1], dtype=like.dtype, pin_memory=self._is_cuda)
            self._host[name] = buffer, buffer.numpy()
        buffer, array = self._host[name]
        return buffer[: len(like)], array

    def to_host(self, name: str, x: Tensor) -> NDArray[Any]:
        rows, array = self._host_buffer(name, x)
        rows.copy_(x, non_blocking=self._is_cuda)
        return array

    def from_host(self, like: Tensor) -> tuple[Floats, Callable[[], Tensor]]:
        rows, array = self._host_buffer("sums", like)
        return array, lambda: torch.empty_like(like).copy_(rows, non_blocking=self._is_cuda)

    def wait(self) -> None:
        if self._is_cuda:  # elsewhere the copies block
            torch.cuda.current_stream(self._device).synchronize()

    def adopt_thread(self) -> None:
        """torch places its own threads."""

    def close(self) -> None:
        del self.ops, self._capture, self._embedded, self._indices, self._page_table, self._host
        if self._is_cuda:
            torch.cuda.empty_cache()

    def __str__(self) -> str:
        return f"the torch backend on {self._device}"
