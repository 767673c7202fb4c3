"""A GGUF file's keys, each checked for its type and range as it is read."""

import logging
import math
from pathlib import Path
from typing import Any, TypeVar

from moesplit.errors import MoesplitError

log = logging.getLogger(__name__)

ANOTHER_FILE = "download another file of the model, or convert it again"
_MAX_LAYERS = 1024

T = TypeVar("T")


class Metadata:
    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self.path = path
        self.metadata = metadata
        self._read: set[str] = set()
        self.architecture = self.get("general.architecture", str, "")
        self._said: set[str] = set()

    def assume(self, key: str, meaning: str) -> None:
        """Logs, once, what stands in for a key if the file lacks it."""
        if key not in self.metadata and key not in self._said:
            self._said.add(key)
            log.info("%s lacks the key %s, so assuming %s", self.path.name, key, meaning)

    def warn(self, problem: str) -> None:
        """Once."""
        if problem not in self._said:
            self._said.add(problem)
            log.warning("%s %s", self.path.name, problem)

    def unread_keys(self) -> list[str]:
        return [key for key in self.metadata if key not in self._read]

    @property
    def layers(self) -> range:
        """Without the trailing ones, which serve only multi-token prediction."""
        count = self.size("block_count") - self.count("nextn_predict_layers")
        if not 0 < count <= _MAX_LAYERS:
            raise self.error(f"has {count} layers; moesplit runs 1 to {_MAX_LAYERS}")
        return range(count)

    @property
    def moe_layers(self) -> range:
        layers = self.layers[self.count("leading_dense_block_count") :]
        if not layers:
            raise self.error("has only dense layers; moesplit serves Mixture-of-Experts models")
        return layers

    def error(self, problem: str) -> MoesplitError:
        return MoesplitError(f"{self.path} {problem}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A metadata value, which is required if there is no default."""
        self._read.add(key)
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"lacks the key {key}; {ANOTHER_FILE}")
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

    def switches(self, key: str, default: list[bool] | None = None) -> list[bool]:
        """One for each layer, under the prefix."""
        values = self.get(key := f"{self.architecture}.{key}", list, default)
        if len(values) < len(self.layers) or not all(isinstance(v, int) for v in values):
            raise self.error(f"needs true or false for each of its layers in {key}")
        return [bool(value) for value in values[: len(self.layers)]]

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number under the architecture's prefix. With a default, 0 means unset."""
        value = self.get(f"{self.architecture}.{key}", float, default) or default or 0.0
        if not 0 < value < math.inf:
            raise self.error(f"has {value} for {self.architecture}.{key}, which must be positive")
        return value
