"""The torch backend: static buffers and buckets around the torch ops.

The host's side of every copy is pinned on CUDA, so that only `wait` ever blocks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attention_service.backends.base import Action, Cut
from attention_service.backends.torch.blocks import TorchBlocks
from attention_service.backends.torch.ops import TorchOps
from attention_service.backends.torch.states import StateIndices
from attention_service.backends.torch.step import StepTensors
from attention_service.batch import SequenceMemory, StepBatch
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats

Capture: TypeAlias = Callable[[Action], AbstractContextManager[Cut]]

# Positions, slots, table starts, output rows, the states to read and write, the window layers'
# slots and table starts, the rows at which sequences start, and any horizons.
_INDEX_ROWS = 10


def _joined(parts: list[Tensor]) -> Tensor:
    """Flat tensors as one. That takes no launch if they already lie end to end."""
    adjoin = all(
        a.untyped_storage() is b.untyped_storage()
        and a.storage_offset() + len(a) == b.storage_offset()
        for a, b in pairwise(parts)
    )
    if adjoin and all(part.is_contiguous() for part in parts):
        return parts[0].as_strided([sum(map(len, parts))], [1])
    return torch.cat(parts)


class TorchBackend:
    """With a capture, small steps are padded to buckets and replayed. Others run eagerly."""

    def __init__(
        self,
        ops: TorchOps,
        input_width: int,
        capture: Capture | None,
        embedded: Tensor | None = None,
    ) -> None:
        """`embedded` is a buffer to use for the embeddings."""
        limits = ops.limits
        self.ops = ops
        self._capture = capture
        self._device = ops.device
        self._limits = limits
        self._is_cuda = self._device.type == "cuda"
        if embedded is None:
            embedded = torch.zeros(limits.step_tokens, input_width, device=self._device)
        self._embedded = embedded
        self._table_pages = min(limits.pages, -(-limits.context // PAGE_TOKENS))
        self._row = -(-limits.step_tokens // 4) * 4  # so that every row is aligned alike
        # The rows of indices and then the page tables, so that one copy brings all. The window
        # layers' table comes first, since padding reads the first page, which all caches must have.
        tables = 2 if limits.window_pages else 1
        size = _INDEX_ROWS * self._row + tables * limits.sequences * self._table_pages
        self._indices = torch.zeros(size, dtype=torch.int32, device=self._device)
        self._host: dict[str, Tensor] = {}
        self._step: StepTensors | None = None
        sizes = {1, 2, 4, *range(8, limits.sequences, 8), limits.sequences}
        self.buckets = sorted((s for s in sizes if capture and s <= limits.sequences), reverse=True)
        self.rehearsal_tokens = 0 if self._device.type == "cpu" else limits.step_tokens

    def bucket_for(self, batch: StepBatch) -> int | None:
        if batch.horizons() is not None:
            return None
        return min((size for size in self.buckets if size >= len(batch.token_ids)), default=None)

    def padding(self, tokens: int) -> Tensor:
        self.wait()
        self._blank_indices(tokens)
        self._upload_indices(0)
        if tokens in self.buckets:
            return self._point_at_bucket(tokens)
        return self._point([(range(tokens), 1)], 0, min(tokens, self._limits.outputs))

    def load(self, batch: StepBatch, embedded: Floats, bucket: int | None) -> Tensor:
        tokens, outputs = len(batch.token_ids), len(batch.output_rows)
        lengths = np.diff(batch.seq_starts)
        tables = [each for each in (batch.window_table, batch.page_table) if each is not None]
        table = np.concatenate(tables, axis=None)
        window_starts = np.repeat(np.arange(len(lengths)) * batch.page_table.shape[1], lengths)
        table_starts = window_starts + table.size - batch.page_table.size
        page_indices, offsets = np.divmod(batch.positions, PAGE_TOKENS)
        host = self._blank_indices(bucket or tokens)
        rows = host[: _INDEX_ROWS * self._row].reshape(_INDEX_ROWS, -1)
        rows[0, :tokens] = batch.positions
        rows[1, :tokens] = table[table_starts + page_indices] * PAGE_TOKENS + offsets
        rows[2, :tokens] = table_starts
        rows[3, :outputs] = batch.output_rows
        rows[4:6, :tokens] = batch.state_reads, batch.state_writes
        rows[6, :tokens] = table[window_starts + page_indices] * PAGE_TOKENS + offsets
        rows[7, :tokens] = window_starts
        rows[8, :tokens] = np.repeat(batch.seq_starts[:-1], lengths)
        horizons = batch.horizons()
        if horizons is not None:
            rows[9, :tokens] = horizons
        host[rows.size : rows.size + table.size] = table
        self._upload_indices(table.size)

        staged = self._host_rows("embedded", self._embedded[:tokens], len(self._embedded))
        staged.numpy()[:] = embedded
        self._embedded[:tokens].copy_(staged, non_blocking=self._is_cuda)
        if bucket:
            return self._point_at_bucket(bucket)
        edges = pairwise(batch.seq_starts.tolist())
        runs = [(range(a, b), int(batch.positions[b - 1]) + 1) for a, b in edges]
        decoding = int(np.cumprod(lengths == 1).sum())
        return self._point(runs, decoding, outputs, has_horizons=horizons is not None)

    def _blank_indices(self, tokens: int) -> NDArray[np.int32]:
        """For so many tokens of padding, whose slot is beyond the pages."""
        host: NDArray[np.int32] = self._host_rows("indices", self._indices[None], 1)[0].numpy()
        rows = host[: _INDEX_ROWS * self._row].reshape(_INDEX_ROWS, -1)
        slot = self._limits.pages * PAGE_TOKENS
        window_slot = self._limits.window_pages * PAGE_TOKENS
        rows[:8, :tokens] = [[0], [slot], [0], [0], [0], [-1], [window_slot], [0]]
        rows[8, :tokens] = range(tokens)
        return host

    def _upload_indices(self, table_size: int) -> None:
        size = _INDEX_ROWS * self._row + table_size
        self._indices[:size].copy_(self._host["indices"][:size], non_blocking=self._is_cuda)

    def _point_at_bucket(self, bucket: int) -> Tensor:
        """Each token stands alone, even in a draft: all keys are stored before any is read."""
        longest = self._table_pages * PAGE_TOKENS
        return self._point(
            [(range(row, row + 1), longest) for row in range(bucket)], bucket, bucket
        )

    def _point(
        self, runs: list[tuple[range, int]], decoding: int, outputs: int, has_horizons: bool = False
    ) -> Tensor:
        tokens, table_at = runs[-1][0].stop, _INDEX_ROWS * self._row
        rows, table = self._indices[:table_at].view(_INDEX_ROWS, -1), self._indices[table_at:]
        positions, slots, starts, output_rows, reads, writes = rows[:6, :tokens]
        states = StateIndices(positions, reads, writes, rows[8, :tokens])
        step = StepTensors(
            positions, slots, starts, table, output_rows[:outputs], states, runs, decoding
        )
        if has_horizons:
            step = replace(step, horizons=rows[9, :tokens])
        if self._limits.window_pages:
            windowed = replace(step, slots=rows[6, :tokens], table_starts=rows[7, :tokens])
            step = replace(step, windowed=windowed)
        self._step = self.ops.step = step
        return self._embedded[:tokens]

    def memory(self) -> SequenceMemory:
        ops = self.ops
        blocks = map(TorchBlocks, (ops.pages, ops.window_pages, ops.states))
        return SequenceMemory(f"torch {self._limits.kv_type}", *blocks)

    def twin(self) -> "TorchBackend":
        """It has no graphs, and takes the rows of the embeddings that a first half leaves."""
        tokens, input_width = self._embedded.shape
        return TorchBackend(self.ops, input_width, None, self._embedded[(tokens + 1) // 2 :])

    def resume(self) -> None:
        assert self._step
        self.ops.step = self._step

    def capture(self, warm_up: Action) -> AbstractContextManager[Cut]:
        assert self._capture is not None
        return self._capture(warm_up)

    def _host_rows(self, name: str, like: Tensor, most_rows: int) -> Tensor:
        """The start of a static buffer, in the shape of a tensor. A warm-up is the first to ask."""
        if name not in self._host:
            size = most_rows * like.shape[1]
            self._host[name] = torch.zeros(size, dtype=like.dtype, pin_memory=self._is_cuda)
        return self._host[name][: like.numel()].view(like.shape)

    def to_host(self, name: str, *tensors: Tensor) -> list[NDArray[Any]]:
        rows, width = len(tensors[0]), sum(x.shape[1] for x in tensors)
        packed = _joined([x.reshape(-1).view(torch.int32) for x in tensors]).view(rows, width)
        most_rows = self._limits.outputs if name == "logits" else len(self._embedded)
        host = self._host_rows(name, packed, most_rows).copy_(packed, non_blocking=self._is_cuda)
        parts = host.view(-1).split([x.numel() for x in tensors])
        return [
            part.view(x.dtype).view(x.shape).numpy() for part, x in zip(parts, tensors, strict=True)
        ]

    def from_host(self, like: Tensor) -> tuple[Floats, Callable[[], Tensor]]:
        host = self._host_rows("sums", like, len(self._embedded))
        return host.numpy(), lambda: torch.empty_like(like).copy_(host, non_blocking=self._is_cuda)

    def wait(self) -> None:
        if self._is_cuda:  # elsewhere the copies block
            torch.cuda.current_stream(self._device).synchronize()

    def adopt_thread(self) -> None:
        """torch places its own threads."""

    def close(self) -> None:
        self.wait()
        del self.ops, self._capture, self._embedded, self._indices, self._host
        self._step = None
        if self._is_cuda:
            torch.cuda.empty_cache()

    def __str__(self) -> str:
        return f"the torch backend on {self._device} ({self.ops})"
