"""A node's layers in native code, and the answer to an Exchange request."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

from moesplit import _kernels
from moesplit.host.cpu import Cpu
from moesplit.v1 import experts_pb2 as pb
from moesplit.wire.expert_sets import ExpertSet

_BUSY_S = 0.25  # after an exchange, when the next is likely to be on its way


class ExpertStore(ABC):
    """It starts with no expert in memory."""

    def __init__(
        self,
        architecture: str,
        descriptions: Sequence[pb.ExpertLayer],
        caches: Sequence[_kernels.ExpertLayer],
        cpu: Cpu,
    ) -> None:
        self.architecture = architecture
        self.descriptions = descriptions
        self.caches = caches
        self.layers = [layer.layer for layer in descriptions]
        self._usual_layers = sum(not layer.predicts for layer in descriptions)
        self.hidden_size = descriptions[0].hidden_size
        self.expert_count = descriptions[0].expert_count
        self.native = _kernels.Experts(cpu.native, dict(zip(self.layers, caches, strict=True)))
        self.problem: str | None = None  # why its files cannot be believed
        self._last_exchange = 0, -_BUSY_S  # the count, and when it was first seen

    def listed(self, with_prediction: bool) -> int:
        """How many of its layers a client sees. Earlier releases would refuse the block's."""
        return len(self.layers) if with_prediction else self._usual_layers

    def is_busy(self) -> bool:
        now = time.monotonic()
        if self.native.running or self.native.exchanges != self._last_exchange[0]:
            self._last_exchange = self.native.exchanges, now
        return now < self._last_exchange[1] + _BUSY_S

    @abstractmethod
    def read(self, layer: pb.ExpertLayer, expert: int | None, span: range, hops: int) -> bytes:
        """For another node, as source.proto says."""

    def check_files(self) -> None:
        """Brings `problem` up to date. Raises RuntimeError with it, as a failed read does."""

    def compare_memory(self, seconds: float) -> bool:
        """Checks the resident experts for about so long, and says whether there are more."""
        return False

    def expect(self, share: ExpertSet) -> None:
        """The loader is about to load some of these, which are all that clients ask for."""

    def settle(self) -> None:
        """The loader has caught up."""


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
