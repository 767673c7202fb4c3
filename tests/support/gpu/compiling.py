"""Compiles the kernels for GPUs that are not here. It must run outside the interpreter.

A layer of each real shape runs on meta tensors. Each launch is then specialised by Triton's own
binder, as it would be on a device, and compiled. Prints, as JSON, each one's bytes of shared
memory, its columns of tensor memory, its registers, and the bytes of its stack, which is where
registers spill.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from attention_service.backends.torch.backend import TorchBackend
from attention_service.backends.triton.ops import TritonOps, has_tensor_memory
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.ops import Branch, Grouping, Heads, Norm, Past, RouterSpec, Update
from benchmarks.gpu.disassembly import compile_launch
from tests.support.gpu.launches import intercepted
from tests.support.models.oracles import random_delta

BIAS = np.zeros(1, np.float32)
# Heads, KV heads, their size, rotated pairs, and the QK-norm. No KV heads means latents.
MODELS = {
    "granite": (16, 8, 64, 32, None, RouterSpec(32, 8)),
    "mixtral": (32, 8, 128, 64, None, RouterSpec(8, 2)),
    "qwen1.5": (16, 16, 128, 64, None, RouterSpec(60, 4, renormalize=False)),
    "qwen3-30b": (32, 4, 128, 64, "head", RouterSpec(128, 8)),
    "qwen3-235b": (64, 4, 128, 64, "head", RouterSpec(128, 8)),
    "olmoe": (16, 16, 128, 64, "whole", RouterSpec(64, 8, renormalize=False)),
    "v2-lite": (16, 0, 512, 32, None, RouterSpec(64, 6, renormalize=False)),
    "v2": (128, 0, 512, 32, None, RouterSpec(160, 6, False, None, 8, 3, False)),
    "v3": (128, 0, 512, 32, None, RouterSpec(256, 8, True, BIAS, 8, 4)),
    "kimi": (64, 0, 512, 32, None, RouterSpec(384, 8, True, BIAS)),
    "glm-4.7-flash": (20, 0, 512, 32, None, RouterSpec(64, 4, True, BIAS)),
    "glm-4.5-air": (96, 8, 128, 32, None, RouterSpec(128, 8, True, BIAS)),
    "glm-4.5": (96, 8, 128, 32, "head", RouterSpec(160, 8, True, BIAS)),
    "gpt-oss": (64, 8, 64, 32, None, RouterSpec(128, 4)),
    "v3.2": (128, 0, 512, 32, None, RouterSpec(256, 8, True, BIAS, 8, 4)),
    "glm-5": (64, 0, 512, 32, None, RouterSpec(256, 8, True, BIAS)),
    "qwen3.5": (16, 2, 256, 32, "head", RouterSpec(256, 8)),
    "qwen3-next": (16, 2, 256, 32, "head", RouterSpec(512, 10)),
    "gemma-window": (16, 8, 256, 128, "head", RouterSpec(128, 8, expert_scales=BIAS)),
    "gemma-full": (16, 2, 512, 256, "head", RouterSpec(128, 8, expert_scales=BIAS)),
    "minimax": (48, 8, 128, 32, "whole", RouterSpec(256, 8, True, BIAS)),
}
INDEXER_HEADS = {"v3.2": 64, "glm-5": 32}
TILED = {"qwen3.5": True, "qwen3-next": False}  # those with recurrent layers
BIASED = ("qwen1.5", "glm-4.5-air", "glm-4.5", "gpt-oss")  # their queries, keys and values


def empty(*shape):
    return torch.empty(shape, device="meta")


def run_row_ops(ops, tokens):
    """The widest stream, and one with everything that a family may add to it."""
    for width in (7168, 2816):
        x, norm = empty(tokens, width), Norm(empty(width), 1e-6)
        full = Branch(x, empty(width), empty(tokens, 1), norm)
        update = Update(Branch(x), Branch(x)) if width == 7168 else Update(full, full, norm)
        ops.add_norm(x, update, [norm] * (1 if width == 7168 else 3), 1.0, 0.5)
        norm(ops, x)
    ops.gated_norm(x, Norm(empty(128), 1e-6), x)
    for activation in ("swiglu", "geglu", "glu"):
        ops.activate(activation, x, x)
    ops.soft_cap(x, 30.0)
    ops.rope_angles(empty(64), 1.0)


def run_newest(ops, tokens):
    """What DeepSeek-V4, GLM-5.3, Qwen3.8, MiniMax-M3 and Nemotron-3 add, at their real sizes."""
    streams = empty(tokens, 4 * 4096)
    for weights in ops.sinkhorn(empty(tokens, 24), 4, 20, 1e-6)[::2]:
        ops.mix(streams, weights, 4)
    recent = Past(empty(tokens, 512), ops.new_history(127, 512))
    ops.remember(recent)
    for ratio, overlaps in ((4, True), (128, False)):
        width = 512 << overlaps
        rows = Past(empty(tokens, width), ops.new_history((ratio << overlaps) - 1, width))
        ops.pool(rows, rows, empty(ratio * width), ratio, overlaps)
    index = empty(tokens, 64 * 128), empty(tokens, 64), ops.new_entries(128, 4)
    chosen, q = ops.choose_entries(*index, 512), empty(tokens, 64 * 512)
    ops.compressed_attention(q, recent, ops.new_entries(512, 4), chosen, 0.1, empty(64))
    ops.compressed_attention(q, recent, ops.new_entries(512, 128), None, 0.1, empty(64))

    latent, cache = Heads(empty(tokens, 512), 512, empty(512)), ops.new_latent_cache(512, 0, True)
    ops.latent_attention(q, None, latent, None, cache, 0.1, chosen, Grouping(4))
    index_heads = Heads(empty(tokens, 512), 128), Heads(empty(tokens, 128), 128)
    blocks = ops.choose_blocks(*index_heads, ops.new_key_cache(128), 15, 128)
    for heads, kv_heads, size, choice in (
        (24, 2, 256, (chosen, Grouping(4))),
        (64, 4, 128, (blocks, Grouping(128, True, 4))),
    ):
        q, k = (Heads(empty(tokens, count * size), size) for count in (heads, kv_heads))
        ops.attention(
            q, k, k, ops.new_cache(kv_heads, size, sparse=True), 0.1, 0, None, None, *choice
        )

    spec, widths = random_delta(np.random.default_rng(0), 64, 64, 128, 128, False)
    spec = replace(spec, decay_biases=np.zeros(8192, np.float32), decay_bound=-5.0)
    inputs = [empty(tokens, width) for width in (*widths[:3], 8192, 64)]
    ops.gated_delta(*inputs, ops.new_recurrence(spec))
    spec, widths = random_delta(np.random.default_rng(0), 8, 64, 128, 64, False)
    vectors = np.zeros(64, np.float32), np.zeros(spec.taps.shape[1], np.float32)
    mamba = replace(spec, skips=vectors[0], tap_biases=vectors[1])
    ops.gated_delta(*(empty(tokens, width) for width in widths), ops.new_recurrence(mamba))
    ops.rope(empty(tokens, 64 * 512), empty(tokens, 512), 512, True)
    for activation in ("limited_swiglu", "situ", "squared_relu"):
        ops.activate(activation, streams, streams, (4.0, 25.0))


def run_layer(ops, name, tokens):
    if name == "newest":
        run_newest(ops, tokens)
        return
    if name == "rows":
        run_row_ops(ops, tokens)
        return
    heads, kv_heads, size, pairs, norm, router = MODELS[name]
    turn = {
        "angles": empty(tokens, 2 * pairs),
        "adjacent": name in ("granite", "mixtral") or not kv_heads,
    }
    if kv_heads:
        q, k = (
            Heads(
                empty(tokens, count * size),
                size,
                norm and empty(size * (count if norm == "whole" else 1)),
                1e-6,
                **turn,
                bias=empty(count * size) if name in BIASED else None,
            )
            for count in (heads, kv_heads)
        )
        sinks = empty(heads) if name == "gpt-oss" else None
        v = Heads(k.values, size, empty(size) if "gemma" in name else None)
        gate = q.values if name in TILED else None
        ops.attention(q, k, v, ops.new_cache(kv_heads, size), 0.1, 128, sinks, gate)
    else:
        rotary_q, rotary_k = (Heads(empty(tokens, count * 64), 64, **turn) for count in (heads, 1))
        latent, cache = (
            Heads(empty(tokens, size), size, empty(size), 1e-6),
            ops.new_latent_cache(size, 64),
        )
        chosen, q = None, empty(tokens, heads * size)
        if count := INDEXER_HEADS.get(name):
            index_q = Heads(empty(tokens, count * 128), 128, **turn)
            index_k = Heads(empty(tokens, 128), 128, empty(128), 1e-6, **turn, norm_bias=empty(128))
            inputs = index_q, index_k, empty(tokens, count)
            chosen = ops.choose_keys(*inputs, ops.new_key_cache(128), 2048)
        ops.latent_attention(q, rotary_q, latent, rotary_k, cache, 0.1, chosen)
    if name in TILED:
        spec, widths = random_delta(np.random.default_rng(0), 16, 32, 128, 128, TILED[name])
        ops.gated_delta(*(empty(tokens, width) for width in widths), ops.new_recurrence(spec))
    logits = empty(tokens, router.experts)
    logit_bias = empty(router.experts) if name == "gpt-oss" else None
    ops.route(empty(tokens, 2048), logits, ops.load_router(router), logit_bias)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {
        "shared": compiled.metadata.shared,
        "tensor_columns": compiled.metadata.tmem_size or 0,
        "registers": int(usage[1]),
        "stack": int(usage[2]),
    }


def main(capability, kv_types, *names):
    target, launches = GPUTarget("cuda", int(capability), 32), []

    def compile_instead(kernel, grid, args, options):
        case = {"kernel": kernel.__name__, "model": name, "cache": kv_type, "tokens": tokens}
        launches.append(case | resources(compile_launch(target, kernel, args, options)))

    for name in names or [*MODELS, "rows", "newest"]:
        for kv_type in kv_types.split(","):
            backend = TorchBackend(
                TritonOps(torch.device("meta"), Limits(16, kv_type=kv_type, states=2)), 1, None
            )
            backend.ops.has_tensor_memory = has_tensor_memory(int(capability) // 10)
            for tokens in (1, 512):
                batch = StepBatch.pack([Chunk([0] * tokens, 0, range(16), 1)])
                backend.load(batch, np.zeros((tokens, 1), np.float32), None)
                with intercepted(compile_instead):
                    run_layer(backend.ops, name, tokens)
    print(json.dumps(launches))


if __name__ == "__main__":
    main(*sys.argv[1:])
