"""One MoE layer of DeepSeek-V3's shape in random Q4_K, in turns with llama.cpp's library.

In a model's last layer both engines skip the tokens that need no logits. So that this layer does
all its work, every token asks for logits, of a vocabulary too small to matter. Generate cannot ask
that, so moesplit runs as the graph runner and a real expert node.
"""

import argparse
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np

from attention_service.backends.native import NativeBackend
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.models import load_model
from attention_service.runner import GraphRunner
from benchmarks.random_blocks import random_blocks
from benchmarks.running import one_node
from benchmarks.speed import Rounds
from moesplit._kernels import PAGE_TOKENS
from moesplit.byte_level import token_text
from moesplit.checkpoint import Checkpoint
from moesplit.cpu import Cpu

_HIDDEN, _HEADS, _EXPERTS, _WIDTH, _Q_RANK, _LATENT = 7168, 128, 256, 2048, 1536, 512
_CHUNK, _LONG, _STEPS = 512, 4096, 64
_KEYS: dict[str, int | float | bool] = {
    "block_count": 1,
    "context_length": 8192,
    "embedding_length": _HIDDEN,
    "feed_forward_length": 18432,
    "attention.head_count": _HEADS,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.key_length": 576,
    "attention.value_length": _LATENT,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.q_lora_rank": _Q_RANK,
    "attention.kv_lora_rank": _LATENT,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 0,
    "expert_count": _EXPERTS,
    "expert_used_count": 8,
    "expert_group_count": 8,
    "expert_group_used_count": 4,
    "expert_feed_forward_length": _WIDTH,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
}

# Runs tokens of one sequence from a position on. Position 0 starts afresh.
Engine: TypeAlias = Callable[[list[int], int], object]


def _tensors(vocabulary: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    layer = {
        "attn_norm": (_HIDDEN,),
        "attn_q_a": (_Q_RANK, _HIDDEN),
        "attn_q_a_norm": (_Q_RANK,),
        "attn_q_b": (_HEADS * 192, _Q_RANK),
        "attn_kv_a_mqa": (576, _HIDDEN),
        "attn_kv_a_norm": (_LATENT,),
        "attn_k_b": (_HEADS, _LATENT, 128),
        "attn_v_b": (_HEADS, 128, _LATENT),
        "attn_output": (_HIDDEN, _HEADS * 128),
        "ffn_norm": (_HIDDEN,),
    }
    for role, shape in (
        ("gate", (_WIDTH, _HIDDEN)),
        ("up", (_WIDTH, _HIDDEN)),
        ("down", (_HIDDEN, _WIDTH)),
    ):
        layer |= {f"ffn_{role}_exps": (_EXPERTS, *shape), f"ffn_{role}_shexp": shape}
    shapes = {f"blk.0.{name}.weight": shape for name, shape in layer.items()}
    shapes |= dict.fromkeys(["token_embd.weight", "output.weight"], (vocabulary, _HIDDEN))
    shapes["output_norm.weight"] = (_HIDDEN,)
    # llama-quantize gives Q5_0 to rows too short for Q4_K.
    typed = {
        n: ("F32" if len(s) == 1 else "Q5_0" if s[-1] % 256 else "Q4_K", s)
        for n, s in shapes.items()
    }
    return typed | {
        "blk.0.ffn_gate_inp.weight": ("F32", (_EXPERTS, _HIDDEN)),
        "blk.0.exp_probs_b.bias": ("F32", (_EXPERTS,)),
    }


def write_model(path: Path, vocabulary: int) -> None:
    writer, rng = gguf.GGUFWriter(path, "deepseek2"), np.random.default_rng(0)
    for key, value in _KEYS.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"deepseek2.{key}", value, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("deepseek-v3")
    tokens = [token_text(bytes([byte])) for byte in range(256)] + ["ab"]
    writer.add_token_list(tokens + [f"t{index}" for index in range(len(tokens), vocabulary)])
    writer.add_token_merges(["a b"])
    tensors = _tensors(vocabulary)
    for name, (type_name, shape) in tensors.items():
        quantization = gguf.GGMLQuantizationType[type_name]
        sizes = gguf.quant_shape_to_byte_shape(shape, quantization)
        writer.add_tensor_info(name, sizes, np.dtype(np.uint8), math.prod(sizes), quantization)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, (type_name, shape) in tensors.items():
        # Large embeddings keep tokens distinct, so that routing is spread over all experts.
        data = random_blocks(rng, type_name, shape, 1.0 if name == "token_embd.weight" else 0.01)
        writer.write_tensor_data(np.ones(shape, np.float32) if "norm" in name else data)
    writer.close()


def llama_cpp(path: Path, threads: int, flash: bool) -> Engine:
    lib = import_module("llama_cpp")
    model = lib.Llama(
        str(path),
        n_ctx=_LONG + _STEPS,
        n_batch=_CHUNK,
        n_ubatch=_CHUNK,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )
    batch = lib.llama_batch_init(_CHUNK, 0, 1)

    def step(ids: list[int], start: int) -> None:
        if start == 0:
            lib.llama_memory_clear(lib.llama_get_memory(model.ctx), True)
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index], batch.pos[index] = token, start + index
            batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, 0, True
        if lib.llama_decode(model.ctx, batch):
            raise SystemExit("llama.cpp failed")

    return step


def measure(step: Engine, vocabulary: int, long: bool, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)

    def speed(start: int, tokens: int, size: int) -> float:
        ids, began = rng.integers(0, vocabulary, tokens).tolist(), time.perf_counter()
        for first in range(0, tokens, size):
            step(ids[first : first + size], start + first)
        return tokens / (time.perf_counter() - began)

    speeds = {"prefill": speed(0, _CHUNK, _CHUNK)}
    speed(0, 16, 16)
    speeds["decode"] = speed(16, _STEPS, 1)
    if long:
        speeds |= {"long": speed(0, _LONG, _CHUNK), "deep": speed(_LONG, _STEPS, 1)}
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="written if it does not exist; 6.5 GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long", action="store_true", help="also time 4,096 tokens, and beyond")
    parser.add_argument("--no-flash", action="store_true", help="for llama.cpp")
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    arguments, vocabulary, rounds = parser.parse_args(), 1024, Rounds()
    if not arguments.model.exists():
        write_model(arguments.model, vocabulary)
    checkpoint = Checkpoint.open_supported(arguments.model)
    limits, cpu = Limits((_LONG + _STEPS) // PAGE_TOKENS, _CHUNK, _CHUNK), Cpu.start()
    backend = NativeBackend(cpu, limits, _HIDDEN)
    with (
        one_node(checkpoint) as fleet,
        closing(GraphRunner(load_model(checkpoint, backend.ops), backend, fleet)) as runner,
        # Pinning the main thread would also pin llama.cpp's.
        ThreadPoolExecutor(1, initializer=backend.adopt_thread) as pinned,
    ):

        def ours(ids: list[int], start: int) -> None:
            runner.step(StepBatch.pack([Chunk(ids, start, range(limits.pages), len(ids))]))

        theirs = (
            None
            if arguments.alone
            else llama_cpp(arguments.model, cpu.threads, not arguments.no_flash)
        )
        for turn in range(arguments.rounds + 1):  # the first warms up
            settings = vocabulary, arguments.long and turn > 0, turn
            results = [(rounds.ours, pinned.submit(measure, ours, *settings).result())]
            time.sleep(0.5)  # so that the other's threads are asleep
            if theirs:
                results.append((rounds.theirs, measure(theirs, *settings)))
                time.sleep(0.5)
            for record, speeds in results * (turn > 0):
                for case, speed in speeds.items():
                    record[case].append(speed)
    for case in rounds.ours:
        print(f"{case:<8}{rounds.compare(case)}")


if __name__ == "__main__":
    main()
