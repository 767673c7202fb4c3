"""Writes the GGUF file, a few rows at a time."""

import logging
import math
import os
import re
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from moesplit.conversion.encoders import plan_encoder
from moesplit.conversion.families import family_of
from moesplit.conversion.families.base import Family
from moesplit.conversion.plan import Planned
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards
from moesplit.conversion.vocabulary import write_vocabulary
from moesplit.errors import MoesplitError
from moesplit.host.system import whole_or_nothing
from moesplit.sizes import show_size

log = logging.getLogger(__name__)

# Together these bound the memory, most of which is numpy's temporaries.
_SLICE_VALUES = 1 << 20
_THREADS = min(8, os.cpu_count() or 1)
# Small tensors that make choices, or that llama.cpp reads only as F32.
_EXACT = re.compile(
    r"(ffn_gate_inp|indexer\.proj|_conv1d(_.)?|_fn|_ape|_inject|norm\w*)\.weight$|\.bias$|^v\.p\w+_embd|\.ssm_[ad]$"
)


def _stored_type(tensor: Planned, wanted: Type) -> Type:
    if tensor.encoded:
        return tensor.encoded
    if len(tensor.shape) == 1 or _EXACT.search(tensor.name):
        return Type.F32
    if wanted == Type.Q4_0 and not tensor.name.startswith("blk."):
        wanted = Type.Q8_0  # the embeddings and the head are small, and their errors count most
    return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encode(tensor: Planned, kind: Type, matrix: int, first: int, end: int) -> bytes:
    rows = tensor.read(matrix, first, end)
    if tensor.encoded:
        return rows.tobytes()
    parts = np.array_split(rows, min(len(rows), max(1, rows.size // _SLICE_VALUES)))
    try:
        with np.errstate(over="raise" if kind == Type.F16 else "ignore", invalid="ignore"):
            return b"".join(gguf.quantize(np.ascontiguousarray(p), kind).tobytes() for p in parts)
    except FloatingPointError:
        raise MoesplitError(f"{tensor.name} has values beyond F16; use --type BF16") from None


def _encoded_slices(tensor: Planned, kind: Type, pool: ThreadPoolExecutor) -> Iterator[bytes]:
    """In order, with the threads only a little ahead."""
    count, rows, columns = (1, 1, *tensor.shape)[-3:]
    step = max(1, _SLICE_VALUES // (columns * tensor.run)) * tensor.run
    ahead: deque[Future[bytes]] = deque()
    for matrix in range(count):
        for first in range(0, rows, step):
            ahead.append(pool.submit(_encode, tensor, kind, matrix, first, min(first + step, rows)))
            if len(ahead) > _THREADS:
                yield ahead.popleft().result()
    yield from (future.result() for future in ahead)


def start_writer(family: Family, folder: Path) -> gguf.GGUFWriter:
    """With the model's metadata and vocabulary."""
    writer = gguf.GGUFWriter(None, family.architecture)
    family.write_metadata(writer)
    write_vocabulary(writer, folder, family.config, family.pre)
    return writer


@dataclass(frozen=True, slots=True)
class _File:
    prefix: str  # before the name of the model's own
    writer: gguf.GGUFWriter
    tensors: list[tuple[Planned, Type]]
    nbytes: int

    @classmethod
    def of(
        cls, prefix: str, writer: gguf.GGUFWriter, plan: list[Planned], type_name: str, name: str
    ) -> "_File":
        writer.add_name(name)
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if type_name == "F32" else f"MOSTLY_{type_name}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        tensors = [(tensor, _stored_type(tensor, Type[type_name])) for tensor in plan]
        total = 0
        for tensor, kind in tensors:
            shape = gguf.quant_shape_to_byte_shape(tensor.stored_shape or tensor.shape, kind)
            writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), math.prod(shape), kind)
            total += math.prod(shape)
        return cls(prefix, writer, tensors, total)


def _encoder_files(family: Family, source: Shards, type_name: str, name: str) -> list[_File]:
    """It is small, and is not quantised."""
    try:
        planned = plan_encoder(family, source)
    except MoesplitError as error:
        log.warning("the encoder for images is left out: %s", error)
        return []
    kind = type_name if type_name in ("F32", "BF16") else "F16"
    return [_File.of("mmproj-", *planned, kind, name)] if planned else []


def _prepare(folder: Path, type_name: str, name: str) -> list[_File]:
    """Checks everything, and reads no tensor. The model's own file comes last."""
    config = JsonFile.read(folder / "config.json")
    family = family_of(config)
    source = Shards(folder, config)
    plan = list(family.plan(source))
    if source.unused:
        raise MoesplitError(
            f"{folder} has the tensor {min(source.unused)!r}, which is not supported"
        )
    files = _encoder_files(family, source, type_name, name)
    if block := family.plan_separate_block(source, plan):
        writer = start_writer(family, folder)
        family.declare_block(writer)
        files.append(_File.of("mtp-", writer, block, type_name, name))
    writer = start_writer(family, folder)
    family.write_stored_settings(writer, source)
    if family.has_block:
        family.declare_block(writer)
    return [*files, _File.of("", writer, plan, type_name, name)]


def _write_header(writer: gguf.GGUFWriter, path: Path) -> BinaryIO:
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    assert writer.fout
    [file] = writer.fout
    writer.write_padding(file, file.tell())
    return file


def convert_headers(folder: Path, target: Path, type_name: str) -> None:
    """To a sparse file that has zeros for weights."""
    *_, model = _prepare(folder, type_name, target.stem)
    with closing(model.writer) as writer:
        file = _write_header(writer, target)
        file.truncate(file.tell() + model.nbytes + len(model.tensors) * writer.data_alignment)


def convert(folder: Path, target: Path, type_name: str, name: str) -> list[Path]:
    """Returns `target` and any files that go beside it. They appear whole or not at all."""
    files = _prepare(folder, type_name, name)
    paths = [target.with_name(file.prefix + target.name) for file in files]
    total = sum(file.nbytes for file in files)
    progress = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)
    )
    try:
        free = shutil.disk_usage(target.parent).free
        if free < total:
            raise MoesplitError(
                f"{target} needs {show_size(total)}, but {show_size(free)} are free"
            )
        log.info("converting %s to %s", name, type_name)
        with ExitStack() as finishing, progress, ThreadPoolExecutor(_THREADS) as pool:
            bar = progress.add_task("Converting", total=total)
            for file, path in zip(files[::-1], paths[::-1], strict=True):  # the target ends last
                draft = finishing.enter_context(whole_or_nothing(path))
                writer = finishing.enter_context(closing(file.writer))
                output = _write_header(writer, draft)
                for tensor, kind in file.tensors:
                    for data in _encoded_slices(tensor, kind, pool):
                        progress.advance(bar, output.write(data))
                    writer.write_padding(output, output.tell())
    except OSError as error:
        raise MoesplitError(f"cannot write {target}: {error.strerror or error}") from None
    return paths[::-1]
