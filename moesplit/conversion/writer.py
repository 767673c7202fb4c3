"""Writes the GGUF file, a tensor at a time."""

import logging
import math
import shutil
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from moesplit.conversion.families import Planned, family_of
from moesplit.conversion.source import JsonFile, Safetensors
from moesplit.conversion.vocabulary import write_vocabulary
from moesplit.errors import MoesplitError
from moesplit.system import whole_or_nothing

log = logging.getLogger(__name__)

_SLICE_VALUES = 1 << 22  # quantised at a time, which bounds numpy's temporaries


def _stored_type(tensor: Planned, wanted: Type) -> Type:
    if len(tensor.shape) == 1 or tensor.name.endswith("ffn_gate_inp.weight"):
        return Type.F32
    return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encode(tensor: Planned, kind: Type) -> np.ndarray:
    rows = np.empty(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)
    flat, filled = rows.reshape(-1), 0
    for read in tensor.parts:
        values = read().reshape(-1, tensor.shape[-1])
        for part in np.array_split(values, -(-values.size // _SLICE_VALUES)):
            encoded = gguf.quantize(part, kind).view(np.uint8).reshape(-1)
            flat[filled : filled + len(encoded)] = encoded
            filled += len(encoded)
    return rows


def convert(folder: Path, target: Path, type_name: str, name: str) -> None:
    """Checks everything before it reads a tensor. `target` appears whole or not at all."""
    config = JsonFile.read(folder / "config.json")
    family, source = family_of(config), Safetensors(folder)
    tensors = [(tensor, _stored_type(tensor, Type[type_name])) for tensor in family.plan(source)]
    if source.unused:
        raise MoesplitError(
            f"{folder} has the tensor {min(source.unused)!r}, which is not supported"
        )

    writer = gguf.GGUFWriter(None, family.architecture)
    writer.add_name(name)
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if type_name == "F32" else f"MOSTLY_{type_name}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    family.write_metadata(writer)
    write_vocabulary(writer, folder, config)
    total = 0
    for tensor, kind in tensors:
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        total += math.prod(shape)

    progress = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)
    )
    try:
        if (free := shutil.disk_usage(target.parent).free) < total:
            raise MoesplitError(
                f"{target} needs {total / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free"
            )
        log.info("converting %s to %s", name, type_name)
        with whole_or_nothing(target) as path, closing(writer), progress:
            bar = progress.add_task("Converting", total=total)
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor, kind in tensors:
                data = _encode(tensor, kind)
                writer.write_tensor_data(data)
                progress.advance(bar, data.nbytes)
    except OSError as error:
        raise MoesplitError(f"cannot write {target}: {error.strerror or error}") from None
