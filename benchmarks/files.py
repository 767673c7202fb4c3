"""How long a large model takes to open or to be refused, and the memory that converting takes.

The models have DeepSeek-V3's shapes and weights of zero, in sparse files.
"""

import argparse
import json
import math
import os
import random
import string
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median

import tokenizers

from attention_service.models import check_model
from attention_service.text.tokenizer import Tokenizer
from benchmarks.models.deepseek import start_file, tensor_plan
from benchmarks.models.random_models import leave_sparse
from benchmarks.support.services import command
from moesplit.text.byte_level import token_text
from moesplit.weights.checkpoint import Checkpoint

_TOKENS, _LAYERS = 150_000, 61


def _vocabulary() -> tuple[list[str], list[str]]:
    chance, merges = random.Random(0), []
    tokens = dict.fromkeys(token_text(bytes([byte])) for byte in range(256))
    short = list(string.ascii_letters)
    while len(tokens) < _TOKENS:
        left, right = chance.choices(short, k=2)
        if left + right not in tokens:
            tokens[left + right] = None
            merges.append(f"{left} {right}")
            short += [left + right] * (len(left + right) < 5)
    return list(tokens), merges


def write_sparse(path: Path, pre: str = "deepseek-v3", extra: str = "", cut: int = 0) -> Path:
    plan = tensor_plan(_TOKENS, _LAYERS) | ({extra: ("F32", (32,))} if extra else {})
    return leave_sparse(path, start_file(path, plan, _LAYERS, (*_vocabulary(), pre)), cut)


def time_opening(path: Path) -> None:
    rounds = []
    for _ in range(5):
        marks = [time.perf_counter()]
        checkpoint = Checkpoint.open_supported(path)
        marks.append(time.perf_counter())
        check_model(checkpoint)
        marks.append(time.perf_counter())
        Tokenizer(checkpoint)
        rounds.append([mark - marks[0] for mark in [*marks[1:], time.perf_counter()]])
    header, checked, ready = map(median, zip(*rounds, strict=True))
    print(
        f"{path.stat().st_size / 1e9:.0f} GB with {_TOKENS:,} tokens: header after {header:.2f} s, "
        f"tensors checked after {checked:.2f} s, tokenizer after {ready:.2f} s"
    )


def time_refusal(name: str, path: Path) -> None:
    seconds = []
    for _ in range(5):
        serve = command("serve", path, "--port=0", "--grpc-port=0")
        began = time.perf_counter()
        done = subprocess.run(serve, capture_output=True, text=True, timeout=60)
        seconds.append(time.perf_counter() - began)
        assert done.returncode == 1 and path.stem[:3] in done.stderr, done.stderr
    print(f"serve refuses {name} in {median(seconds):.2f} s")


def _write_safetensors(path: Path, tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> None:
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"F32": 4, "BF16": 2, "F8_E4M3": 1}[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + end)


def measure_conversion(folder: Path) -> None:
    """One layer of 160 FP8 experts, so that one converted tensor alone has 2.5 GB."""
    hidden, width, experts, layer = 7168, 2048, 160, "model.layers.0"
    config = {
        "model_type": "mixtral",
        "hidden_size": hidden,
        "intermediate_size": width,
        "vocab_size": _TOKENS,
        "num_hidden_layers": 1,
        "num_attention_heads": 56,
        "num_local_experts": experts,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (_TOKENS, hidden),
        "model.norm": (hidden,),
    }
    shapes |= {f"{layer}.{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{role}_proj": (hidden, hidden) for role in "qkvo"}
    shapes[f"{layer}.block_sparse_moe.gate"] = (experts, hidden)
    tensors = {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}
    for expert in range(experts):
        for role, shape in (
            ("w1", (width, hidden)),
            ("w3", (width, hidden)),
            ("w2", (hidden, width)),
        ):
            name = f"{layer}.block_sparse_moe.experts.{expert}.{role}.weight"
            tensors[name] = "F8_E4M3", shape
            tensors[f"{name}_scale_inv"] = "F32", (shape[0] // 128, shape[1] // 128)
    _write_safetensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text("{}")
    tokens, merges = _vocabulary()
    pairs = [merge.partition(" ")[::2] for merge in merges]
    bpe = tokenizers.ByteLevelBPETokenizer({token: i for i, token in enumerate(tokens)}, pairs)
    bpe.save(str(folder / "tokenizer.json"))

    began, out = time.perf_counter(), folder / "out.gguf"
    process = subprocess.Popen(command("convert", folder, out))
    peak_kib = os.wait4(process.pid, 0)[2].ru_maxrss
    size, seconds = out.stat().st_size / 1e9, time.perf_counter() - began
    print(f"convert writes {size:.1f} GB in {seconds:.0f} s, with at most {peak_kib >> 10} MiB")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure_conversion(folder)
        time_opening(write_sparse(folder / "whole.gguf"))
        time_refusal("a cut file", write_sparse(folder / "cut.gguf", cut=1))
        time_refusal("an unknown pre", write_sparse(folder / "pre.gguf", pre="novel"))
        odd = write_sparse(folder / "odd.gguf", extra="blk.60.attn_output.scale")
        time_refusal("an unknown tensor", odd)


if __name__ == "__main__":
    main()
