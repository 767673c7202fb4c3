"""A model's experts as Source sends them: how long each is, and reading one from the file."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from moesplit.errors import Unavailable
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.model_file import ModelFile
from moesplit.weights.tensor_types import bytes_of


def layer_key(layer: pb.ExpertLayer) -> str:
    """It differs between models, and between their quantisations."""
    hashes = [layer.router_hash, *(t.head_hash for t in (layer.gate, layer.up, layer.down))]
    return f"{layer.layer}-{hashlib.sha256(b''.join(hashes)).hexdigest()[:24]}"


def matrix_bytes(layer: pb.ExpertLayer) -> list[int]:
    """Of one expert's gate, up and down."""
    values = layer.hidden_size * layer.expert_width
    gate_values = 0 if layer.activation == pb.ACTIVATION_SQUARED_RELU else values
    return [
        bytes_of(layer.gate.type, gate_values),
        bytes_of(layer.up.type, values),
        bytes_of(layer.down.type, values),
    ]


def vector_counts(layer: pb.ExpertLayer) -> list[int]:
    """Of the three biases, and then of the three scales."""
    rows = layer.expert_width, layer.expert_width, layer.hidden_size
    biases = [layer.expert_count * each * layer.biased for each in rows]
    return biases + [layer.expert_count * layer.scaled] * 3


def length_of(layer: pb.ExpertLayer, expert: int | None) -> int:
    """None stands for the layer's biases and scales."""
    return 4 * sum(vector_counts(layer)) if expert is None else sum(matrix_bytes(layer))


class FileExperts:
    """For any thread."""

    def __init__(self, layers: Sequence[ExpertLayer], files: Mapping[Path, ModelFile]) -> None:
        self.descriptions = [layer.describe() for layer in layers]
        self._layers = {layer.index: layer for layer in layers}
        self._files = files
        for layer in layers:
            layer.router.release()

    def read(self, layer: pb.ExpertLayer, expert: int | None, span: range) -> bytes:
        """Raises Unavailable."""
        found = self._layers[layer.layer]
        self._require_unchanged()  # reading the mapping of a file that was cut would be fatal
        if expert is None:
            vectors = [bias.floats() for bias in found.biases] + found.scale_values()
            return b"".join(vector.tobytes() for vector in vectors)[span.start : span.stop]
        pieces = []
        passed = 0
        for tensor, size in zip(found.matrices, matrix_bytes(layer), strict=True):
            start = max(span.start - passed, 0)
            length = min(span.stop - passed, size) - start
            passed += size
            if length > 0:
                offset = tensor.offset + expert * tensor.stride + start
                pieces.append(_read_exactly(self._files[tensor.path], offset, length))
        self._require_unchanged()
        return b"".join(pieces)

    def _require_unchanged(self) -> None:
        if any(file.has_changed() for file in self._files.values()):
            raise Unavailable("the source's file has changed since it was opened")


def _read_exactly(file: ModelFile, offset: int, length: int) -> bytes:
    try:
        data = os.pread(file.descriptor, length, offset)
    except OSError as error:
        raise Unavailable(f"the source cannot read its file: {error.strerror}") from None
    if len(data) < length:
        raise Unavailable("the source's file has been cut short")
    return data
