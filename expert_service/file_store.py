"""The layers of a node that has the model's file."""

import threading
import time
from itertools import product

from expert_service.store import ExpertStore
from moesplit.host.cpu import Cpu
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_bytes import FileExperts
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.fingerprints import remember_contents
from moesplit.weights.model_file import ModelFile

_CHANGED = "has changed since the node opened it; restart the node"


def _chosen_layers(checkpoint: Checkpoint, wanted: range | None) -> list[int]:
    """Those with experts. `wanted` may also name the model's others."""
    held = checkpoint.moe_layers
    count = max(checkpoint.size("block_count"), held[-1] + 1)
    wanted = wanted or range(count)
    if wanted[-1] >= count:
        raise checkpoint.error(f"has layers 0-{count - 1}, so --layers cannot reach {wanted[-1]}")
    chosen = [layer for layer in held if layer in wanted]
    if checkpoint.prediction_layer == wanted[-1] + 1:  # it goes with the last layer
        chosen.append(wanted[-1] + 1)
    if chosen in ([], [checkpoint.prediction_layer]):
        raise checkpoint.error(f"has experts only in layers {held[0]}-{held[-1]}; change --layers")
    return chosen


class FileStore(ExpertStore):
    """It keeps the files open."""

    def __init__(self, checkpoint: Checkpoint, cpu: Cpu, layers: range | None) -> None:
        found = [
            ExpertLayer.find(checkpoint, index) for index in _chosen_layers(checkpoint, layers)
        ]
        self._experts = FileExperts(found, checkpoint.files)
        self._files = remember_contents(checkpoint, [name for each in found for name in each.names])
        caches = [cpu.expert_layer(layer, checkpoint.files) for layer in found]
        for layer in found:
            layer.router.release()
        super().__init__(checkpoint.architecture, self._experts.descriptions, caches, cpu)
        self._compared_touches = 0
        self._uncompared: list[tuple[int, int]] = []  # indices into `caches`, and experts
        self._differing: ModelFile | None = None  # from what is in memory
        self._file_of = [checkpoint.files[layer.down.path] for layer in found]
        self._lock = threading.Lock()

    def read(self, layer: pb.ExpertLayer, expert: int | None, span: range, hops: int) -> bytes:
        return self._experts.read(layer, expert, span)

    def check_files(self) -> None:
        with self._lock:
            changed = next((file for file in self._files if file.has_changed()), self._differing)
            problem = f"{changed.path} {_CHANGED}" if changed else None
            self.problem = problem
            self.native.distrust_files(bool(problem))
        if problem:
            raise RuntimeError(problem)

    def compare_memory(self, seconds: float) -> bool:
        """After a touch, reads the resident experts again, for about so long. For the loader.

        Unlike `check_files`, this misses no byte. It says whether there is more to compare.
        """
        touches = sum(file.touches for file in self._files)
        if touches != self._compared_touches:
            self._compared_touches = touches
            self._uncompared = list(product(range(len(self.caches)), range(self.expert_count)))
        deadline = time.monotonic() + seconds
        while self._uncompared and time.monotonic() < deadline:
            index, expert = self._uncompared.pop()
            if not self.caches[index].matches_file(expert):
                self._differing = self._file_of[index]
                self._uncompared.clear()
            elif not self._uncompared:
                self._differing = None
        return bool(self._uncompared)
