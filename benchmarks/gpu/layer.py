"""On a GPU: the time of a Qwen3-30B layer outside its experts, and attention's share of bandwidth.

The layers have weights of zero, and no expert is computed. On the CPU the plain ops stand in for
the kernels, without graphs, which only tries this program out.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from attention_service.backends.stand_ins import EchoExperts, HostExperts
from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.torch.cuda_graphs import CudaCapture
from attention_service.backends.torch.panels import PanelOps
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.layers.decoder import Decoder
from attention_service.models import load_model
from attention_service.ops import Heads
from attention_service.runner.graph_runner import GraphRunner
from benchmarks.models import qwen
from benchmarks.models.random_models import leave_sparse
from moesplit._kernels import PAGE_TOKENS
from moesplit.weights.checkpoint import Checkpoint

_TARGET_US = 80
_SEQUENCES, _ROUNDS = 8, 30
_VOCABULARY = 512  # so that the head's time does not count
# Heads, KV heads and their size. No KV heads means latents.
_SHAPES = {"Qwen3-30B": (32, 4, 128), "gpt-oss": (64, 8, 64), "DeepSeek-V3": (128, 0, 512)}


def _backend(device: torch.device, limits: Limits, hidden_size: int) -> TorchBackend:
    if device.type != "cuda":
        return TorchBackend(PanelOps(device, limits), hidden_size, None)
    from attention_service.backends.triton.ops import TritonOps

    return TorchBackend(TritonOps(device, limits), hidden_size, CudaCapture(device))


def _seconds(backend: TorchBackend, action: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS if backend.buckets else 1):
        backend.wait()
        start = time.perf_counter()
        action()
        backend.wait()
        times.append(time.perf_counter() - start)
    return median(times)


def _replay_seconds(backend: TorchBackend, launch: Callable[[], object]) -> float:
    """Of these launches as one graph."""

    def once() -> None:
        launch()

    if not backend.buckets:
        return _seconds(backend, once)
    with backend.capture(once) as cut:
        once()
        replay = cut()
    assert replay
    return _seconds(backend, replay)


def _decoding(sequences: int, context: int) -> StepBatch:
    pages = np.random.default_rng(0).permutation(sequences * context // PAGE_TOKENS)
    return StepBatch.pack(
        [Chunk([1], context - 1, own.tolist(), 1) for own in pages.reshape(sequences, -1)]
    )


def _device_seconds(model: Decoder, backend: TorchBackend, batch: StepBatch) -> float:
    embedded = backend.load(batch, model.embed(batch), backend.bucket_for(batch))
    return _replay_seconds(backend, partial(model, backend.ops, EchoExperts(), embedded))


def time_layers(path: Path, device: torch.device, context: int) -> None:
    checkpoint = Checkpoint.open_supported(path)
    limits = Limits(_SEQUENCES * context // PAGE_TOKENS, _SEQUENCES, _SEQUENCES, _SEQUENCES)
    backend = _backend(device, limits, checkpoint.size("embedding_length"))
    model = load_model(checkpoint, backend.ops)
    to_layer_us = 1e6 / len(checkpoint.layers)
    print(f"A layer outside its experts, after {context} tokens; the target is {_TARGET_US} µs:")
    with closing(GraphRunner(model, backend, HostExperts())) as runner:
        for count in (1, _SEQUENCES):
            batch = _decoding(count, context)
            alone = _device_seconds(model, backend, batch) * to_layer_us
            replayed = _seconds(backend, partial(runner.step, batch)) * to_layer_us
            eager = _seconds(backend, partial(runner.step, batch, eagerly=True)) * to_layer_us
            print(
                f"  batch {count}: {alone:.0f} µs on the device; {replayed:.0f} µs with the "
                f"copies, the wait and experts in Python; {eager:.0f} µs without graphs"
            )


def time_attention(name: str, device: torch.device, context: int) -> None:
    heads, kv_heads, size = _SHAPES[name]
    backend = _backend(device, Limits(_SEQUENCES * context // PAGE_TOKENS), 1)
    ops = backend.ops
    batch = _decoding(_SEQUENCES, context)
    backend.load(batch, np.zeros((_SEQUENCES, 1), np.float32), backend.bucket_for(batch))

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

    cache_bytes = sum(pages.nbytes for pages in ops.pages)
    rate = cache_bytes / _replay_seconds(backend, attend)
    probe = torch.ones(context << 14, device=device)
    peak = probe.nbytes / _seconds(backend, probe.sum)
    print(f"{name} attention: {rate / 1e9:.0f} GB/s, {rate / peak:.0%} of a plain read")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--shape", choices=["qwen3-30b", "qwen3-small"], default="qwen3-30b")
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)  # it refuses a plain "cuda"
        print(f"{torch.cuda.get_device_name(device)}, with torch {torch.__version__}")
    shape = replace(qwen.MODELS[arguments.shape], vocabulary=_VOCABULARY)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layers.gguf")
        time_layers(leave_sparse(path, qwen.start_file(path, shape)), device, 1024)
    for name in _SHAPES:
        time_attention(name, device, 32768 if arguments.shape == "qwen3-30b" else 256)


if __name__ == "__main__":
    main()
