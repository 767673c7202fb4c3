"""Copies a GGUF file with changes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from moesplit.weights.checkpoint import Checkpoint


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
            writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    kept = {n: (t.type, t.data.reshape(*t.shape[:-1], -1)) for n, t in checkpoint.tensors.items()}
    for name, tensor in {**kept, **tensors}.items():
        if tensor is not None:
            data = np.ascontiguousarray(tensor[1]).view(np.uint8)
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
