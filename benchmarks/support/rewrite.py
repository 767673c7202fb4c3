"""Copies a GGUF file with changes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.tensor_types import BLOCKS, NAMES

WIDE_ARRAYS = ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes")
TYPE_IDS: dict[str, Any] = {name: number for number, name in NAMES.items()}


def rewrite(
    source: Path,
    target: Path,
    metadata: Mapping[str, object] = {},
    tensors: Mapping[str, tuple[str, NDArray[Any]] | None] = {},
) -> Path:
    """A tensor is its type and its data. None removes a key or a tensor."""
    checkpoint = Checkpoint(source)
    keys = {**checkpoint.metadata, **metadata}
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"))
    for key, value in keys.items():
        if value is not None:
            # The header's parser forgets integer types, and llama.cpp wants single ones unsigned.
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
            is_wide = key.endswith(WIDE_ARRAYS)
            item_kind = gguf.GGUFValueType.UINT64 if is_wide else None
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value), item_kind)
    kept = {n: (t.type, t.data.reshape(*t.shape[:-1], -1)) for n, t in checkpoint.tensors.items()}
    for name, tensor in {**kept, **tensors}.items():
        if tensor is not None:
            data = np.ascontiguousarray(tensor[1]).view(np.int8)
            block = BLOCKS[tensor[0]]
            shape = *data.shape[:-1], data.shape[-1] // block.nbytes * block.values
            writer.add_tensor(name, data, shape, TYPE_IDS[tensor[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
