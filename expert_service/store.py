"""A node's layers in native code, and the answer to an Exchange request."""

from collections.abc import Callable
from contextlib import suppress

from moesplit import _kernels
from moesplit.host.cpu import Cpu
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer
from moesplit.weights.model_file import ModelFile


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
        paths = {tensor.path for layer in found for tensor in layer.matrices}
        self._files = files = {path: ModelFile(path) for path in paths}
        self.problem: str | None = None  # once set, it stays
        self.caches = [cpu.expert_layer(layer, files) for layer in found]
        for layer in found:
            layer.router.release()
        self.native = _kernels.Experts(cpu.native, dict(zip(self.layers, self.caches, strict=True)))

    def check_files(self) -> None:
        """Raises RuntimeError, as a failed read does, from the time that one has been written."""
        for file in self._files.values():
            if not self.problem and file.has_changed():
                self.problem = f"{file.path} has changed since the node opened it; restart the node"
                self.native.distrust_files()
        if self.problem:
            raise RuntimeError(self.problem)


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
