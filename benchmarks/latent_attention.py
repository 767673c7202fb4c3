"""The latent attention kernel alone, at DeepSeek's sizes, in f32 operations per second."""

import argparse
import time
from statistics import median

import numpy as np

from attention_service.batch import Chunk, StepBatch
from moesplit._kernels import PAGE_TOKENS, Graph, Grouping, KvCache
from moesplit.host.cpu import Cpu

_LATENT, _ROTARY, _CHUNK = 512, 64, 256
_LAYERS = 8  # taken in turn, so that keys come from memory as they do in a model


def gigaflops(cpu: Cpu, heads: int, tokens: int, context: int) -> float:
    pages, rng = (context + _CHUNK) // PAGE_TOKENS, np.random.default_rng(0)
    graph = Graph(cpu.native, _CHUNK, 1, pages)
    sizes = heads * _LATENT, heads * _ROTARY, _LATENT, _ROTARY
    q, rotary_q, latent, rotary_k = inputs = [graph.empty(size, False) for size in sizes]
    for tensor in inputs:
        graph.view(tensor)[:] = rng.standard_normal((_CHUNK, tensor.width), np.float32)
    caches = [KvCache(pages, 1, _LATENT, _ROTARY, False) for _ in range(_LAYERS)]

    def load(start: int, count: int) -> None:
        batch = StepBatch.pack([Chunk([0] * count, start, range(pages), 0)])
        graph.load(
            batch.positions,
            batch.seq_starts,
            batch.page_table,
            batch.output_rows,
            batch.state_reads,
            batch.state_writes,
        )

    one_head = graph.empty(_LATENT, False), graph.empty(_ROTARY, False)
    for cache in caches:
        graph.attend_latents(*one_head, latent, rotary_k, cache, 0.1, None, Grouping(1, False, 1))
    fill = graph.cut()
    for start in range(0, context, _CHUNK):
        load(start, _CHUNK)
        fill()
    for cache in caches:
        graph.attend_latents(q, rotary_q, latent, rotary_k, cache, 0.1, None, Grouping(1, False, 1))
    segment, seconds = graph.cut(), []
    load(context, tokens)
    for _ in range(9):
        began = time.perf_counter()
        segment()
        seconds.append(time.perf_counter() - began)
    pairs = _LAYERS * heads * tokens * (context + (tokens + 1) / 2)
    return 2 * (2 * _LATENT + _ROTARY) * pairs / median(seconds) / 1e9


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cpu = Cpu.start()
    cpu.adopt_thread()
    # A vector takes a quarter as many floats as bytes, at the same rate on the CPUs that we know.
    print(f"{cpu}; f32 peak about {cpu.native.measure_dots() / 4e9:.0f} GFLOP/s")
    for heads in (16, 20, 128):
        for case, tokens, context in ("decode", 1, 256), ("decode", 1, 8192), ("prefill", 32, 2048):
            speed = gigaflops(cpu, heads, tokens, context)
            print(f"{heads:>3} heads, {case:<7} after {context:>4} tokens: {speed:4.0f} GFLOP/s")


if __name__ == "__main__":
    main()
