"""On a GPU: decode time for each layer, eager against graphs, and attention's share of bandwidth.

The layers have DeepSeek-V3's shapes and weights of zero. No expert is computed, but the copies and
the wait of each exchange are counted.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from attention_service.backends.cuda_graphs import CudaCapture
from attention_service.backends.torch_backend import TorchBackend
from attention_service.backends.triton_ops import TritonOps
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import load_model
from attention_service.ops import Heads
from attention_service.runner import GraphRunner
from benchmarks.deepseek_model import write_sparse
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats, Ints
from moesplit.checkpoint import Checkpoint

_LAYERS, _SEQUENCES, _CONTEXT, _ROUNDS = 8, 8, 32768, 30
# Heads, KV heads and their size. No KV heads means latents.
_SHAPES = {"Qwen3-30B": (32, 4, 128), "gpt-oss": (64, 8, 64), "DeepSeek-V3": (128, 0, 512)}


class _NoExperts:
    def send(self, layer: int, hidden: Floats, ids: Ints, weights: Floats) -> "_NoExperts":
        return self

    def receive(self, sums: Floats) -> None:
        sums[:] = 0


def _seconds(backend: TorchBackend, action: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        backend.wait()
        start = time.perf_counter()
        action()
        backend.wait()
        times.append(time.perf_counter() - start)
    return median(times)


def _decoding(sequences: int, context: int) -> StepBatch:
    pages = np.random.default_rng(0).permutation(sequences * context // PAGE_TOKENS)
    return StepBatch.pack(
        [Chunk([1], context - 1, own.tolist(), 1) for own in pages.reshape(sequences, -1)]
    )


def time_layers(path: Path, device: torch.device, capture: Callable[[], CudaCapture]) -> None:
    checkpoint, times = Checkpoint.open_supported(path), {}
    for name, recorder in ("eager", None), ("graphs", capture()):
        ops = TritonOps(device, Limits(_SEQUENCES * 1024 // PAGE_TOKENS, sequences=_SEQUENCES))
        backend = TorchBackend(ops, checkpoint.size("embedding_length"), recorder)
        with closing(GraphRunner(load_model(checkpoint, ops), backend, _NoExperts())) as runner:
            for count in (1, _SEQUENCES):
                seconds = _seconds(backend, partial(runner.step, _decoding(count, 1024)))
                times[name, count] = seconds / len(checkpoint.layers) * 1e6
    for count in (1, _SEQUENCES):
        eager, graphs = times["eager", count], times["graphs", count]
        print(
            f"A layer, batch {count}: {eager:.0f} µs, {graphs:.0f} in graphs, {eager / graphs:.2f}x"
        )


def time_attention(name: str, device: torch.device, capture: Callable[[], CudaCapture]) -> None:
    heads, kv_heads, size = _SHAPES[name]
    ops = TritonOps(device, Limits(_SEQUENCES * _CONTEXT // PAGE_TOKENS))
    backend = TorchBackend(ops, 1, capture())
    backend.load(_decoding(_SEQUENCES, _CONTEXT), np.zeros((_SEQUENCES, 1), np.float32), _SEQUENCES)

    def some(count: int, width: int) -> Heads:
        return Heads(torch.randn(_SEQUENCES, count * width, device=device), width)

    if kv_heads:
        inputs = some(heads, size), some(kv_heads, size), some(kv_heads, size)
        attend = partial(ops.attention, *inputs, ops.new_cache(kv_heads, size), 0.1, 0, None)
    else:
        inputs, cache = (
            (some(heads, 64), some(1, size), some(1, 64)),
            ops.new_latent_cache(size, 64),
        )
        attend = partial(ops.latent_attention, some(heads, size).values, *inputs, cache, 0.1)

    def once() -> None:
        attend()

    with backend.capture(once) as cut:
        once()
        replay = cut()
    assert replay
    rate = sum(pages.nbytes for pages in ops.pages) / _seconds(backend, replay)
    probe = torch.ones(1 << 29, device=device)
    ceiling = probe.nbytes / _seconds(backend, probe.sum)
    print(f"{name} attention: {rate / 1e9:.0f} GB/s, {rate / ceiling:.0%} of a plain read")


def measure(device: torch.device, capture: Callable[[], CudaCapture]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        time_layers(write_sparse(Path(folder, "layers.gguf"), 1024, _LAYERS), device, capture)
    for name in _SHAPES:
        time_attention(name, device, capture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    torch.cuda.set_device(device := parser.parse_args().device)
    print(f"{torch.cuda.get_device_name(device)}, with torch {torch.__version__}")
    measure(device, partial(CudaCapture, device))


if __name__ == "__main__":
    main()
