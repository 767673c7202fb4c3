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
        self.prediction_layer: int | None = None  # set once its block is to be used
        self.image_layers = 0  # once images are to be taken: the layers that their rows enter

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
        trailing = self.count("nextn_predict_layers") * self._lists_prediction_blocks()
        count = self.size("block_count") - trailing
        if not 0 < count <= _MAX_LAYERS:
            raise self.error(f"has {count} layers; moesplit runs 1 to {_MAX_LAYERS}")
        return range(count)

    @property
    def moe_layers(self) -> list[int]:
        """Any prediction block that is used comes last."""
        layers = list(self.layers[self.count("leading_dense_block_count") :])
        if self.architecture == "nemotron_h_moe":  # whose layers have one branch each
            layers = [layer for layer in layers if self.count("feed_forward_length", layer=layer)]
        if not layers:
            raise self.error("has only dense layers; moesplit serves Mixture-of-Experts models")
        return layers if self.prediction_layer is None else [*layers, self.prediction_layer]

    @property
    def top_k(self) -> int:
        """The most experts that a token uses in a layer."""
        return max(self.size("expert_used_count", layer=layer) for layer in self.moe_layers)

    @property
    def expert_hidden(self) -> int:
        """The width of the experts' inputs and outputs."""
        latent = self.count("expert_latent_length") or self.count("moe_latent_size")
        return latent or self.size("embedding_length")

    def _lists_prediction_blocks(self) -> bool:
        """Whether `block_count` includes those that the file declares."""
        return True

    def ignore(self, *keys: str) -> None:
        """Keys under the prefix that change nothing in this family."""
        self._read.update(f"{self.architecture}.{key}" for key in keys)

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

    def of_layer(self, key: str, kind: type[T], default: T | None, layer: int | None) -> T:
        """A value under the architecture's prefix. With a layer, it may come from an array."""
        key = f"{self.architecture}.{key}"
        if layer is None or not isinstance(self.metadata.get(key), list):
            return self.get(key, kind, default)
        values = self.get_list(key, kind)
        if layer >= len(values):
            raise self.error(f"has no entry for layer {layer} in {key}")
        return values[layer]

    def count(self, key: str, default: int = 0, layer: int | None = None) -> int:
        """A whole number under the prefix, which may be 0."""
        value = self.of_layer(key, int, default, layer)
        if value < 0:
            raise self.error(f"has {value} for {self.architecture}.{key}, which is negative")
        return value

    def size(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """A positive whole number under the prefix."""
        value = self.of_layer(key, int, default, layer)
        if value < 1:
            raise self.error(f"has {value} for {self.architecture}.{key}, which must be positive")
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
