"""Runs single ops, or a whole model, on a backend in the test's own process."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attention_service.backends.native import NativeBackend
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.torch.ops import TorchOps
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import load_model
from attention_service.models.opening import open_model
from attention_service.runner.graph_runner import GraphRunner
from expert_service.file_store import FileStore
from moesplit import _kernels
from moesplit.host.cpu import Cpu
from moesplit.wire.exchange import F32
from tests.support.models.blocks import ISAS

PAGE = _kernels.PAGE_TOKENS
BACKENDS = [*ISAS, "torch"]
KERNEL_DEVICE = torch.device(os.environ.get("TEST_DEVICE") or "cpu")
TRITON = pytest.param("triton", marks=pytest.mark.kernels)
ON_GPU = KERNEL_DEVICE.type == "cuda"
if ON_GPU:
    torch.cuda.set_device(KERNEL_DEVICE.index or 0)  # which is where Triton launches


def make_backend(name, limits, width, threads=2, capture=None, device=None):
    """`name` is an instruction set, torch for the plain ops, or triton."""
    if name == "triton":
        pytest.importorskip("triton")
        from attention_service.backends.triton.ops import TritonOps

        return TorchBackend(TritonOps(device or KERNEL_DEVICE, limits), width, capture)
    if name == "torch":
        if limits.kv_type == "f16":  # as the reference, it rounds nothing
            limits = replace(limits, kv_type="f32")
        return TorchBackend(TorchOps(device or torch.device("cpu"), limits), width, capture)
    return NativeBackend(Cpu.start(threads, name), limits, width)


def run_ops(backend, batch, x, body):
    """Returns the arrays of the tensors that body(x) gives, by name."""
    x = backend.load(batch, np.ascontiguousarray(x, np.float32), None)
    if isinstance(backend, TorchBackend):
        return {name: tensor.cpu().numpy() for name, tensor in body(x).items()}
    with backend.capture(None) as cut:
        tensors = body(x)
        cut()()
    rows = len(batch.token_ids)
    return {name: backend.to_host(name, t)[0][:rows].copy() for name, t in tensors.items()}


def run_columns(backend, batch, x, widths, body):
    """Returns the array of body(*columns), where the columns of x have these widths."""

    def tensor(values):
        if isinstance(backend, TorchBackend):
            return backend.ops.load_vector(values)
        made = backend._graph.empty(values.shape[1], False)
        backend.to_host("", made)[0][: len(values)] = values
        return made

    # All are held to the end, or an op's result could take the buffer of one before it is read.
    inputs = [tensor(part) for part in np.split(x, np.cumsum(widths)[:-1], axis=1)]
    return run_ops(backend, batch, x, lambda _: {"": body(*inputs)})[""]


def one_sequence(tokens):
    pages = range(-(-tokens // PAGE))
    return StepBatch.pack([Chunk([0] * tokens, 0, pages, 0)])


class LocalExperts:
    """A node's store without its process, which is quicker to start."""

    def __init__(self, path):
        self._store = FileStore(open_model(path).checkpoint, Cpu.start(1), None)
        for cache in self._store.caches:
            cache.load(range(self._store.expert_count))

    def send(self, layer, hidden, ids, weights):
        request = layer, ids.shape[1], ids.copy(), weights.copy(), hidden.copy(), F32, F32, 0, 1
        return SimpleNamespace(receive=lambda sums: self._store.native.run(sums, *request))


class Choices:
    """Remembers a run's choices of experts, or holds a run to those of an earlier one.

    The native cache is f16, which now and then tips a close choice. Setting those few right lets a
    test be strict about every token.
    """

    def __init__(self, fleet, earlier=None):
        self.made, self.tipped = [], []
        self._fleet, self._earlier = fleet, earlier and iter(earlier.made)

    def send(self, layer, hidden, ids, weights):
        self.made.append((ids.copy(), weights.copy()))
        if self._earlier:
            their_ids, their_weights = next(self._earlier)
            tipped = (np.sort(ids) != np.sort(their_ids)).any(axis=1)
            ids[tipped], weights[tipped] = their_ids[tipped], their_weights[tipped]
            self.tipped += tipped.tolist()
        return self._fleet.send(layer, hidden, ids, weights)


def file_logits(path, ids, name=ISAS[0]):
    """Some in prefill, and then more than a page of them in decode."""
    runner, rng = make_runner(path, LocalExperts(path), name, threads=1), np.random.default_rng(0)
    return all_logits(runner, [ids], [1, max(1, len(ids) - 40), *[1] * 40], rng)[0]


def make_runner(path, fleet, name, limits=None, **options):
    model = open_model(path)
    checkpoint, footprint = model.checkpoint, model.footprint
    limits = limits or Limits(pages=48, step_tokens=256)
    if footprint.state_bytes:
        limits = replace(limits, states=limits.states or 16)
    backend = make_backend(name, limits, footprint.input_width, **options)
    return GraphRunner(load_model(checkpoint, backend.ops), backend, fleet)


def all_logits(runner, sequences, chunk_sizes, rng):
    """Feeds sequences side by side, over shuffled pages, in chunks whose sizes take turns."""
    free = iter(rng.permutation(48).tolist())
    pages = [[next(free) for _ in range(-(-len(ids) // PAGE))] for ids in sequences]
    rows = [[] for _ in sequences]
    turn, states = 0, list(range(0, 2 * len(sequences), 2))  # each alternates between two
    while unfinished := [s for s, ids in enumerate(sequences) if len(rows[s]) < len(ids)]:
        chunks = []
        for s in unfinished:
            start, turn = len(rows[s]), turn + 1
            ids = sequences[s][start : start + chunk_sizes[turn % len(chunk_sizes)]]
            own, states[s] = pages[s][: -(-(start + len(ids)) // PAGE)], states[s] ^ 1
            chunks.append(
                Chunk(
                    ids,
                    start,
                    own,
                    len(ids),
                    states[s] ^ 1,
                    {len(ids) - 1: states[s]},
                    preceding=sequences[s][:start],
                )
            )
        logits = iter(runner.step(StepBatch.pack(chunks)).copy())
        for s, chunk in zip(unfinished, chunks, strict=True):
            rows[s] += [next(logits) for _ in chunk.token_ids]
    return [np.array(sequence) for sequence in rows]
