"""A GGUF model on disk: its metadata, and its tensors mapped into memory."""

import math
import mmap
import stat
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from moesplit import _kernels
from moesplit.architectures import why_unsupported
from moesplit.errors import MoesplitError
from moesplit.gguf_header import BadHeader, Header, parse_header
from moesplit.gguf_names import parts_of
from moesplit.tensors import Tensor

_MAX_LAYERS = 1024

T = TypeVar("T")


def _map(path: Path) -> tuple[mmap.mmap, Header]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadHeader("is not a regular file; name a GGUF file")
        with path.open("rb") as file:
            if not file.read(1):
                parse_header(b"")
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping, parse_header(mapping)
    except OSError as error:
        raise MoesplitError(f"cannot read {path}: {error.strerror}") from None
    except BadHeader as error:
        raise MoesplitError(f"{path} {error}") from None


class Checkpoint:
    def __init__(self, path: Path, lazily: bool = False) -> None:
        """`lazily` opens the parts after the first only as `seek` needs them."""
        self.path = path
        self.tensors: dict[str, Tensor] = {}
        self._parts = parts_of(path)
        self._unopened = set(range(1, len(self._parts)))
        self._failures: list[MoesplitError] = []
        self.metadata: dict[str, Any] = self._open_part(0)
        while self._unopened and not lazily:
            self._open_part(min(self._unopened))
        self.architecture = self.get("general.architecture", str, "")

    @classmethod
    def open_supported(cls, path: Path, lazily: bool = False) -> "Checkpoint":
        """Opens a model, or says at once why it cannot be served."""
        self = cls(path, lazily)
        if problem := why_unsupported(self.metadata, self.tensors):
            raise self.error(problem)
        return self

    def _open_part(self, index: int) -> dict[str, Any]:
        self._unopened.discard(index)
        path, count = self._parts[index], len(self._parts)
        if count > 1 and not path.exists():
            raise MoesplitError(
                f"{path} is missing; download all {count} parts of the model into one folder"
            )
        mapping, header = _map(path)
        claim = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if claim != (index, count):
            raise MoesplitError(
                f"{path} says that it is split number {claim[0]!r:.10} (from 0) of "
                f"{claim[1]!r:.10}, which its name does not; give each part its original name, "
                "such as NAME-00001-of-00003.gguf"
            )
        types = _kernels.tensor_types()
        for record in header.tensors:
            if record.type not in types:
                raise MoesplitError(
                    f"{path} stores {record.name!r} in the unsupported tensor type {record.type}; "
                    f"use a quantisation made of {', '.join(types)}"
                )
            if record.name in self.tensors:
                raise MoesplitError(
                    f"{path} repeats the tensor {record.name!r}; download the model again"
                )
            data = np.frombuffer(mapping, np.uint8, record.nbytes, record.offset)
            rows = data.reshape(math.prod(record.shape[:-1]), -1)
            self.tensors[record.name] = Tensor(
                path, record.name, record.type, record.shape, record.offset, rows, mapping
            )
        return header.metadata

    def seek(self, layer: int, *names: str) -> None:
        """Opens parts, the likeliest first, until one of these tensors of a layer is known.

        Only a tensor that is in none of the others makes a missing or damaged part an error.
        """
        guess = (layer + 0.5) / self.size("block_count") * len(self._parts) - 0.5
        while self.tensors.keys().isdisjoint(names):
            if not self._unopened:
                if self._failures:
                    raise MoesplitError(
                        f"no part that can be read has {names[0]}: {self._failures[0]}"
                    )
                return
            try:
                self._open_part(min(self._unopened, key=lambda index: abs(index - guess)))
            except MoesplitError as error:
                self._failures.append(error)

    @property
    def layers(self) -> range:
        """Without the trailing ones, which serve only multi-token prediction."""
        count = self.size("block_count") - self.count("nextn_predict_layers")
        if not 0 < count <= _MAX_LAYERS:
            raise self.error(f"has {count} layers; moesplit runs 1 to {_MAX_LAYERS}")
        return range(count)

    @property
    def moe_layers(self) -> range:
        if not (layers := self.layers[self.count("leading_dense_block_count") :]):
            raise self.error("has only dense layers; moesplit serves Mixture-of-Experts models")
        return layers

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

    def count(self, key: str, default: int = 0) -> int:
        """A whole number under the architecture's prefix, which may be 0."""
        value = self.get(f"{self.architecture}.{key}", int, default)
        if value < 0:
            raise self.error(f"has {value} for {self.architecture}.{key}, which is negative")
        return value

    def size(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """A positive whole number under the prefix. With a layer, it may come from an array."""
        key = f"{self.architecture}.{key}"
        if layer is not None and isinstance(self.metadata.get(key), list):
            if layer >= len(values := self.get_list(key, int)):
                raise self.error(f"has no entry for layer {layer} in {key}")
            value = values[layer]
        else:
            value = self.get(key, int, default)
        if value < 1:
            raise self.error(f"has {value} for {key}, which must be positive")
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
            raise self.error(f"lacks the tensor {name}, so it is not a whole model")
        actual = (1,) * len(shape) + tensor.shape  # writers keep or drop leading sizes of 1
        extra, actual = actual[: -len(shape)], actual[-len(shape) :]
        if math.prod(extra) != 1 or any(
            wanted not in (None, size) for wanted, size in zip(shape, actual, strict=True)
        ):
            raise self.error(f"has {name} in the shape {tensor.shape}, where {shape} is expected")
        return replace(tensor, shape=actual)

    def unknown_tensor(self, name: str) -> MoesplitError:
        """Ignoring a tensor, such as a scale, would give wrong answers without a sign."""
        return self.error(
            f"has the tensor {name!r}, which moesplit does not know in a {self.architecture} "
            "model; use a standard quantisation such as Q4_K_M"
        )
