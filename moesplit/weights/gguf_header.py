"""Parses a GGUF header, trusting none of its counts.

`gguf.GGUFReader` takes ten seconds over a large vocabulary, and fails on types it does not know.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from moesplit.weights.tensor_types import BLOCKS, NAMES, bytes_of

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
# Several times what any model needs, and little enough to walk through at once.
_MAX_ENTRIES = 1 << 16  # keys, or tensors
_MAX_VALUES = 1 << 22  # in all arrays together
MAX_HEADER_BYTES = 1 << 28


class BadHeader(Exception):
    """The message completes a sentence that starts with the file's name."""


class CutShort(BadHeader):
    def __str__(self) -> str:
        return "ends inside its header: it is truncated or damaged; download it again"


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
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._values_left = _MAX_VALUES
        self.position = 0

    def _take(self, size: int) -> int:
        start = self.position
        if size > self._end - start:
            raise CutShort
        self.position += size
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._data, self._take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.scalar("Q")
        if count > limit:
            raise BadHeader(f"is damaged: it claims {count} {what}; download it again")
        return count

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        data = self._data
        end = self.position
        unpack = _LENGTH.unpack_from
        values = []
        for _ in range(count):
            start = end + 8
            if start > self._end or (end := start + unpack(data, end)[0]) > self._end:
                raise CutShort
            values.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return values

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind = self.scalar("I")
            count = self.count("values in an array", self._values_left)
            self._values_left -= count
            if kind == _STRING:
                return self.strings(count)
            if kind in _SCALARS:
                dtype = np.dtype(f"<{_SCALARS[kind]}")
                start = self._take(count * dtype.itemsize)
                return np.frombuffer(self._data[start : self.position], dtype).tolist()
        raise BadHeader(f"is damaged: it has a value of the unknown type {kind}; download it again")


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if start.startswith(b"version https://git-lfs"):
        raise BadHeader("is a Git LFS pointer, not the model; run `git lfs pull`")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise BadHeader("is a web page, not a GGUF file; download it again from the direct link")
    if start[8:9] == b"{":
        raise BadHeader("is a safetensors file, not a GGUF file; name its folder instead")
    raise BadHeader(f"is {'not' if start else 'empty, not'} a GGUF file; download the model again")


def _tensor_bytes(name: str, shape: tuple[int, ...], type_id: int) -> tuple[str, int]:
    kind = NAMES.get(type_id)
    if kind is None:
        raise BadHeader(
            f"stores {name!r} in the unsupported tensor type {type_id}, which may be private to "
            "another engine; use a standard quantisation such as Q4_K_M"
        )
    if 0 in shape or shape[-1] % BLOCKS[kind].values:
        raise BadHeader(f"is damaged: {name!r} cannot be {kind} with the shape {shape}")
    return kind, bytes_of(kind, math.prod(shape))


def parse_header(data: bytes | mmap.mmap, file_size: int) -> Header:
    """`data` is the start of a file. Every tensor of the result lies within that file."""
    _check_magic(data[:64])
    reader = _Reader(data)
    _ = reader.scalar("I")
    version = reader.scalar("I")
    if version not in (2, 3):
        raise BadHeader(f"has GGUF version {version}; only little-endian versions 2 and 3 are read")
    tensor_count = reader.count("tensors", _MAX_ENTRIES)
    key_count = reader.count("keys", _MAX_ENTRIES)
    metadata = {reader.string(): reader.value(reader.scalar("I")) for _ in range(key_count)}

    entries = []
    for _ in range(tensor_count):
        name = reader.string()
        rank = reader.scalar("I")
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
    needed = start
    previous_type = ""
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset < needed and previous_type == "Q2_0":
            raise BadHeader(
                "has Q2_0 in blocks of 128, which only a fork of llama.cpp reads; "
                "download a file with the standard blocks of 64"
            )
        previous_type = tensor.type
        if tensor.offset < needed or tensor.offset % alignment:
            raise BadHeader(f"is damaged: {tensor.name!r} is out of place; download it again")
        needed = tensor.offset + tensor.nbytes
    if tensors and needed > file_size:
        raise BadHeader(
            f"is truncated: it has {file_size:,} of {needed:,} bytes; download it again"
        )
    return Header(metadata, tensors)
