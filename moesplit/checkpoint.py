"""A GGUF model on disk: its metadata, and its tensors mapped into memory."""

import math
import mmap
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray

from moesplit import _kernels
from moesplit.arrays import Floats
from moesplit.errors import MoesplitError
from moesplit.gguf_header import BadHeader, Header, parse_header

ARCHITECTURES = ("granitemoe", "qwen3moe")

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Tensor:
    path: Path
    name: str
    type: str
    shape: tuple[int, ...]  # slowest dimension first
    offset: int
    data: NDArray[np.uint8]  # [rows, bytes in a row], a view of the file
    mapping: mmap.mmap

    def floats(self) -> Floats:
        values = gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type])
        return np.array(values).reshape(self.shape)

    def release(self) -> None:
        """Takes the file's pages out of this process's memory. They come back if read again."""
        self.mapping.madvise(mmap.MADV_DONTNEED)


def _map(path: Path) -> tuple[mmap.mmap, Header]:
    try:
        with path.open("rb") as file:
            if not file.read(1):
                parse_header(b"")
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping, parse_header(mapping)
    except OSError as error:
        raise MoesplitError(f"cannot read {path}: {error.strerror}") from None
    except BadHeader as error:
        raise MoesplitError(f"{path} {error}") from None


def parts_of(path: Path) -> list[Path]:
    """All the files of a model, given any of them."""
    if match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name):
        stem, count = match.groups()
        names = [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]
        return [path.with_name(name) for name in names] or [path]
    return [path]


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        for part in parts_of(path):
            mapping, header = _map(part)
            self.metadata = header.metadata | self.metadata
            for record in header.tensors:
                data = np.frombuffer(mapping, np.uint8, record.nbytes, record.offset)
                rows = data.reshape(math.prod(record.shape[:-1]), -1)
                self.tensors[record.name] = Tensor(
                    part, record.name, record.type, record.shape, record.offset, rows, mapping
                )
        self.architecture = self.get("general.architecture", str)

    @classmethod
    def open_supported(cls, path: Path) -> "Checkpoint":
        """Opens a model, or says at once why it cannot be served."""
        self = cls(path)
        if self.architecture not in ARCHITECTURES:
            raise self.error(
                f"has the unsupported architecture {self.architecture!r}; "
                f"moesplit runs {', '.join(ARCHITECTURES)}"
            )
        types = _kernels.tensor_types()
        for tensor in self.tensors.values():
            if tensor.type not in types:
                raise self.error(
                    f"stores {tensor.name!r} in the unsupported tensor type {tensor.type}; "
                    f"moesplit reads {', '.join(types)}"
                )
        return self

    def error(self, problem: str) -> MoesplitError:
        return MoesplitError(f"{self.path} {problem}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A metadata value, which is required if there is no default."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"lacks the key {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"has {value!r:.40} for {key}, which must be of type {kind.__name__}")
        return value

    def get_list(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:  # arrays in a header are of one type
            raise self.error(f"has {values[0]!r:.40} in {key}, which must hold {kind.__name__}")
        return values

    def size(self, key: str, default: int | None = None) -> int:
        """A positive whole number under the architecture's prefix."""
        value = self.get(f"{self.architecture}.{key}", int, default)
        if value < 1:
            raise self.error(f"has {value} for {self.architecture}.{key}, which must be positive")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number under the architecture's prefix. With a default, 0 means unset."""
        value = self.get(f"{self.architecture}.{key}", float, default) or default or 0.0
        if not 0 < value < math.inf:
            raise self.error(f"has {value} for {self.architecture}.{key}, which must be positive")
        return value

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """A tensor that must have this shape. None stands for any size."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise self.error(f"lacks the tensor {name}")
        if len(shape) != len(tensor.shape) or any(
            wanted not in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        ):
            raise self.error(f"has {name} in the shape {tensor.shape}, where {shape} is expected")
        return tensor
