"""Writes GGUF files of a given shape, whose weights are random or missing."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np

from benchmarks.models.random_blocks import drawn_blocks, random_blocks
from benchmarks.support.rewrite import TYPE_IDS, WIDE_ARRAYS
from moesplit.text.byte_level import token_text
from moesplit.weights.tensor_types import bytes_of

Plan: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape
Vocabulary: TypeAlias = tuple[list[str], list[str], str]  # tokens, merges and the pre-tokenizer


def plain_vocabulary(size: int, pre: str) -> Vocabulary:
    tokens = [token_text(bytes([byte])) for byte in range(256)] + ["ab"]
    return tokens + [f"t{index}" for index in range(len(tokens), size)], ["a b"], pre


def write_header(
    path: Path, architecture: str, keys: Mapping[str, Any], plan: Plan, vocabulary: Vocabulary
) -> gguf.GGUFWriter:
    writer, (tokens, merges, pre) = gguf.GGUFWriter(path, architecture), vocabulary
    for key, value in keys.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        item_kind = gguf.GGUFValueType.UINT64 if key.endswith(WIDE_ARRAYS) else None
        writer.add_key_value(f"{architecture}.{key}", value, kind, item_kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    for name, (type_name, shape) in plan.items():
        size = bytes_of(type_name, math.prod(shape))
        writer.add_tensor_info(name, shape, np.dtype(np.int8), size, TYPE_IDS[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def leave_sparse(path: Path, writer: gguf.GGUFWriter, cut: int = 0) -> Path:
    """Ends a started file with weights of zero, which take no disk."""
    size = sum(-(-info.nbytes // 32) * 32 for info in writer.tensors[0].values())
    writer.close()
    os.truncate(path, -(-path.stat().st_size // 32) * 32 + size - cut)
    return path


def fill_randomly(writer: gguf.GGUFWriter, plan: Plan, quickly: bool = False) -> None:
    blocks = drawn_blocks if quickly else random_blocks
    rng = np.random.default_rng(0)
    for name, (type_name, shape) in plan.items():
        if "norm" in name or name.endswith("ssm_a"):
            writer.write_tensor_data(np.full(shape, 1 if "norm" in name else -0.1, np.float32))
            continue
        if type_name == "I32":  # the experts of each token id
            experts = plan[name.replace("tid2eid", "inp")][1][0]
            chosen = rng.random((shape[0], experts)).argsort(1)[:, : shape[1]]
            writer.write_tensor_data(chosen.astype(np.int32))
            continue
        # Large embeddings keep tokens distinct, so that routing is spread over all experts.
        spread = 1.0 if name == "token_embd.weight" else 0.5 if "conv1d" in name else 0.01
        writer.write_tensor_data(blocks(rng, type_name, shape, spread))
    writer.close()
