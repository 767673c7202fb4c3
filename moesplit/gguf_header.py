"""Parses a GGUF header, trusting none of its counts.

`gguf.GGUFReader` takes ten seconds over a large vocabulary, and fails on types it does not know.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_ENTRIES = 1 << 20  # keys, or tensors
_MAX_ARRAY = 1 << 24


class BadHeader(Exception):
    """The message completes a sentence that starts with the file's name."""


@dataclass(frozen=True, slots=True)
class TensorRecord:
    name: str
    type: str
    shape: tuple[int, ...]  # slowest dimension first, as in numpy
    offset: int  # from the start of the file
    nbytes: int


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorRecord]


class _Reader:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        self.position = 0

    def _take(self, size: int) -> int:
        start = self.position
        if size > len(self._data) - start:
            raise BadHeader("ends inside its header: it is truncated or damaged; download it again")
        self.position += size
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self._take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.scalar("Q")
        if count > limit:
            raise BadHeader(f"is damaged: it claims {count} {what}")
        return count

    def string(self) -> str:
        start = self._take(_LENGTH.unpack_from(self._data, self._take(8))[0])
        return self._data[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind, count = self.scalar("I"), self.count("values in an array", _MAX_ARRAY)
            if kind == _STRING:
                return [self.string() for _ in range(count)]
            if kind in _SCALARS:
                dtype = np.dtype(f"<{_SCALARS[kind]}")
                start = self._take(count * dtype.itemsize)
                return np.frombuffer(self._data[start : self.position], dtype).tolist()
        raise BadHeader(f"is damaged: it has a value of the unknown type {kind}")


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if start.startswith(b"version https://git-lfs"):
        raise BadHeader("is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise BadHeader("is a web page, not a GGUF file; download it again from the direct link")
    if start[8:9] == b"{":
        raise BadHeader("is a safetensors file, not a GGUF file; name its folder instead")
    raise BadHeader("is not a GGUF file" if start else "is empty, not a GGUF file")


def _tensor_bytes(name: str, shape: tuple[int, ...], type_id: int) -> tuple[str, int]:
    try:
        kind = GGMLQuantizationType(type_id)
    except ValueError:
        raise BadHeader(
            f"stores {name!r} in the unsupported tensor type {type_id}, which may be private to "
            "another engine; use a standard quantisation such as Q4_K_M"
        ) from None
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % block_values:
        raise BadHeader(f"is damaged: {name!r} cannot be {kind.name} with the shape {shape}")
    return kind.name, math.prod(shape) // block_values * block_bytes


def parse_header(data: bytes | mmap.mmap) -> Header:
    """`data` is the whole file. Every tensor of the result lies within it."""
    _check_magic(data[:64])
    reader = _Reader(data)
    _, version = reader.scalar("I"), reader.scalar("I")
    if version not in (2, 3):
        raise BadHeader(f"has GGUF version {version}; only little-endian versions 2 and 3 are read")
    tensor_count = reader.count("tensors", _MAX_ENTRIES)
    key_count = reader.count("keys", _MAX_ENTRIES)
    metadata = {reader.string(): reader.value(reader.scalar("I")) for _ in range(key_count)}

    entries = []
    for _ in range(tensor_count):
        name, rank = reader.string(), reader.scalar("I")
        if not 1 <= rank <= 4:
            raise BadHeader(f"is damaged: {name!r} has {rank} dimensions")
        shape = tuple(reversed([reader.scalar("Q") for _ in range(rank)]))
        entries.append(
            (name, shape, *_tensor_bytes(name, shape, reader.scalar("I")), reader.scalar("Q"))
        )

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise BadHeader(f"is damaged: its alignment is {alignment!r:.40}")
    start = -(-reader.position // alignment) * alignment
    tensors = [
        TensorRecord(name, kind, shape, start + offset, nbytes)
        for name, shape, kind, nbytes, offset in entries
    ]
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if needed > len(data):
        raise BadHeader(
            f"is truncated: it has {len(data):,} of {needed:,} bytes; download it again"
        )
    return Header(metadata, tensors)
