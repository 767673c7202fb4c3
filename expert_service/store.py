"""A node's layers in native code, and the answer to an Exchange request."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product

from moesplit import _kernels
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.fingerprints import remember_contents
from moesplit.weights.model_file import ModelFile

_CHANGED = "has changed since the node opened it; restart the node"


def _chosen_layers(checkpoint: Checkpoint, wanted: range | None) -> range:
    """Those with experts. `wanted` may also name the model's others."""
    held = checkpoint.moe_layers
    count = checkpoint.size("block_count")
    wanted = wanted or held
    if wanted[-1] >= count:
        raise checkpoint.error(f"has layers 0-{count - 1}, so --layers cannot reach {wanted[-1]}")
    chosen = range(max(wanted.start, held.start), min(wanted.stop, held.stop))
    if not chosen:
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
        self._files = remember_contents(checkpoint, [name for each in found for name in each.names])
        self.caches = [cpu.expert_layer(layer, checkpoint.files) for layer in found]
        for layer in found:
            layer.router.release()
        self.native = _kernels.Experts(cpu.native, dict(zip(self.layers, self.caches, strict=True)))
        self.problem: str | None = None  # why its files cannot be believed
        self._compared_touches = 0
        self._uncompared: list[tuple[int, int]] = []  # indices into `caches`, and experts
        self._differing: ModelFile | None = None  # from what is in memory
        self._file_of = [checkpoint.files[layer.down.path] for layer in found]
        self._lock = threading.Lock()

    def check_files(self) -> None:
        """Brings `problem` up to date. Raises RuntimeError with it, as a failed read does."""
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


class Responder(_kernels.Responder):
    """Answers one stream's requests in native code, which calls back for the rare things."""

    def __init__(
        self, store: ExpertStore, charge: Callable[[int], None], on_first_answer: Callable[[], None]
    ) -> None:
        """`charge` hears of the growth of the answers' buffer."""
        super().__init__(store.native)
        self._store = store
        self.charge = charge
        self.on_first_answer = on_first_answer

    def file_problem(self) -> str | None:
        with suppress(RuntimeError):
            self._store.check_files()
        return self._store.problem
