"""A node's layers in native code, and the answer to an Exchange request."""

from collections.abc import Callable

import numpy as np

from moesplit import _kernels, exchange
from moesplit.arrays import Bytes
from moesplit.checkpoint import Checkpoint
from moesplit.cpu import Cpu, grid_of
from moesplit.errors import InvalidRequest, MoesplitError
from moesplit.expert_layers import ExpertLayer
from moesplit.model_file import ModelFile
from moesplit.v1 import experts_pb2 as pb


def _chosen_layers(checkpoint: Checkpoint, wanted: range | None) -> range:
    """Those with experts. `wanted` may also name the model's others."""
    held, count = checkpoint.moe_layers, checkpoint.size("block_count")
    wanted = wanted or held
    if wanted[-1] >= count:
        raise checkpoint.error(f"has layers 0-{count - 1}, so --layers cannot reach {wanted[-1]}")
    if not (chosen := range(max(wanted.start, held.start), min(wanted.stop, held.stop))):
        raise checkpoint.error(f"has experts only in layers {held[0]}-{held[-1]}; change --layers")
    return chosen


class ExpertStore:
    """It starts with no expert in memory, and keeps the files open."""

    def __init__(self, checkpoint: Checkpoint, cpu: Cpu, layers: range | None) -> None:
        self.layers = _chosen_layers(checkpoint, layers)
        self.hidden_size = checkpoint.size("embedding_length")
        self.expert_count = checkpoint.size("expert_count")
        found = [ExpertLayer.find(checkpoint, index) for index in self.layers]
        self.descriptions = [layer.describe() for layer in found]
        paths = {tensor.path for layer in found for tensor in layer.matrices}
        self._files = files = {path: ModelFile(path) for path in paths}
        self.problem: str | None = None  # once set, it stays
        self.caches = []  # one for each layer
        for layer in found:
            biases = [bias.floats() for bias in layer.biases] or [np.empty(0, np.float32)] * 3
            gate, up, down = (
                (t.type, files[t.path].native, t.offset, t.stride, grid_of(t.type), bias)
                for t, bias in zip(layer.matrices, biases, strict=True)
            )
            sizes = self.expert_count, self.hidden_size, layer.gate.shape[1]
            try:
                self.caches.append(
                    _kernels.ExpertLayer(cpu.native, *sizes, gate, up, down, layer.activation)
                )
            except ValueError as error:
                raise MoesplitError(f"{layer.gate.path}: layer {layer.index}: {error}") from None
            layer.router.release()
        self.native = _kernels.Experts(cpu.native, dict(zip(self.layers, self.caches, strict=True)))

    def check_files(self) -> None:
        """Raises RuntimeError, as a failed read does, from the time that one has been written."""
        for file in self._files.values():
            if not self.problem and file.has_changed():
                self.problem = f"{file.path} has changed since the node opened it; restart the node"
        if self.problem:
            raise RuntimeError(self.problem)


class Responder:
    """Answers one stream's requests, from a buffer that it reuses."""

    def __init__(
        self, store: ExpertStore, charge: Callable[[int], None], on_first: Callable[[], None]
    ) -> None:
        """`charge` hears of the buffer's growth, and `on_first` of the first good request."""
        self._store, self._charge = store, charge
        self._on_first: Callable[[], None] | None = on_first
        self._sums = memoryview(b"")
        self._file_reads = store.native.experts_from_file
        self._row_bytes = {
            kind: _kernels.row_bytes(kind, store.hidden_size) for kind in exchange.DTYPES
        }

    def __call__(self, message: memoryview) -> tuple[Bytes, ...]:
        store, layers, kinds = self._store, self._store.layers, pb.ExchangeError
        try:
            request = exchange.decode_request(message)
            if request.layer not in layers:
                problem = f"layer {request.layer} is not loaded here ({layers[0]}-{layers[-1]} are)"
                return exchange.encode_error(kinds.KIND_LAYER_NOT_HERE, problem)
            tokens = min(len(request.hidden) // self._row_bytes[request.dtype], _kernels.MAX_TOKENS)
            size = tokens * self._row_bytes[request.sum_dtype]
            if size >= len(self._sums):
                self._charge(size + 1 - len(self._sums))
                self._sums = np.empty(size + 1, np.uint8).data
            sums = self._sums[:size]
            compute_ns = store.native.run(sums, *request)
            if (reads := store.native.experts_from_file) != self._file_reads or store.problem:
                self._file_reads = reads
                store.check_files()
        except (InvalidRequest, ValueError) as error:
            return exchange.encode_error(kinds.KIND_INVALID_REQUEST, str(error))
        except MemoryError:
            return exchange.encode_error(
                kinds.KIND_OUT_OF_MEMORY, "the node is out of memory; send fewer tokens"
            )
        except RuntimeError as error:
            return exchange.encode_error(kinds.KIND_UNREADABLE, str(error))
        if self._on_first:
            self._on_first()
            self._on_first = None
        return exchange.encode_response(sums, compute_ns)
