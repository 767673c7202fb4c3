"""The experts that a node keeps in memory, and the answer to an Exchange request."""

import numpy as np

from moesplit import _kernels, exchange
from moesplit.arrays import Bytes
from moesplit.checkpoint import Checkpoint
from moesplit.cpu import Cpu
from moesplit.errors import InvalidRequest
from moesplit.expert_layers import ExpertLayer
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
    def __init__(self, checkpoint: Checkpoint, cpu: Cpu, layers: range | None) -> None:
        self.layers = _chosen_layers(checkpoint, layers)
        found = [ExpertLayer.find(checkpoint, index) for index in self.layers]
        self.descriptions = [layer.describe() for layer in found]
        self.native = _kernels.Experts(cpu.native)
        self.resident_bytes = 0
        for layer in found:
            gate, up, down = map(cpu.repack, (layer.gate, layer.up, layer.down))
            biases = [bias.floats() for bias in layer.biases]
            self.native.add_layer(layer.index, gate, up, down, layer.clamped, biases)
            self.resident_bytes += gate.nbytes + up.nbytes + down.nbytes


class Responder:
    """Answers one stream's requests, from a buffer that it reuses."""

    def __init__(self, store: ExpertStore) -> None:
        self._store = store
        self._sums = memoryview(b"")

    def __call__(self, message: memoryview) -> tuple[Bytes, ...]:
        layers = self._store.layers
        try:
            layer, top_k, ids, weights, hidden, wide = exchange.decode_request(message)
            if layer not in layers:
                return exchange.encode_error(
                    pb.ExchangeError.KIND_LAYER_NOT_HERE,
                    f"layer {layer} is not loaded here ({layers[0]}-{layers[-1]} are)",
                )
            size = len(hidden) << wide
            if size >= len(self._sums):
                self._sums = np.empty(size + 1, np.uint8).data
            sums = self._sums[:size]
            compute_ns = self._store.native.run(layer, top_k, hidden, ids, weights, wide, sums)
        except (InvalidRequest, ValueError) as error:
            return exchange.encode_error(pb.ExchangeError.KIND_INVALID_REQUEST, str(error))
        except MemoryError:
            return exchange.encode_error(
                pb.ExchangeError.KIND_OUT_OF_MEMORY, "the node is out of memory; send fewer tokens"
            )
        return exchange.encode_response(sums, compute_ns)
