"""Slots of experts in the device's memory, and the fills that change them while steps run."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch

from attention_service.backends.device_experts.copier import Copier
from attention_service.backends.device_experts.own_file import Unreadable
from attention_service.backends.device_experts.policy import CachePolicy, Fill
from attention_service.backends.device_experts.streams import Event, Transfers
from attention_service.backends.torch.experts import ExpertForm, ExpertStack, ExpertVectors
from attention_service.memory.expert_memory import ExpertMemory

log = logging.getLogger(__name__)

_ROW = attrgetter("row")


class ExpertCache:
    """A slot leaves the table between steps, is filled meanwhile, and returns when that has ended.

    So the host's table and the device's agree throughout a step, and no step waits for a fill.
    """

    def __init__(
        self,
        memory: ExpertMemory,
        forms: Mapping[int, ExpertForm],
        vectors: Mapping[int, ExpertVectors],
        transfers: Transfers,
        copier: Copier,
        filler: Executor,
    ) -> None:
        """Returns with every slot filled. From then on, only the `filler` uses the copier."""
        sizes = memory.sizes
        self.fills = self.filled_bytes = 0
        self._policy = CachePolicy(sizes.by_layer, sizes.experts, memory.slots)
        self.table = self._policy.table
        self.uses = np.zeros_like(self.table)  # since the last `advance`
        self._layers = list(forms)
        self._transfers = transfers
        self._copier = copier
        self._filler = filler
        self._last_failure: str | None = None
        self._filling: Future[list[Fill]] | None = None

        device = transfers.device
        self._device_table = torch.empty(self.table.shape, dtype=torch.int32, device=device)
        pools = {
            size: torch.empty(count, size, dtype=torch.uint8, device=device)
            for size, count in memory.slots.items()
        }
        self.stacks = {
            layer: ExpertStack(form, pools[form.nbytes], self._device_table[row], vectors[layer])
            for row, (layer, form) in enumerate(forms.items())
        }
        first = sorted(self._policy.first_fills(), key=_ROW)
        for fill in self._fill([list(each) for _, each in groupby(first, _ROW)], self._publish()):
            self._policy.finish(fill)
        self._publish()

    def advance(self, budget_bytes: int) -> None:
        """Between two steps. It may start to fill so many bytes."""
        self._policy.observe(self.uses)
        self.uses[:] = 0
        if self._filling and not self._filling.done():
            return
        finished = self._filling.result() if self._filling else []
        self._filling = None
        for fill in finished:
            self._policy.finish(fill)
            self.fills += 1
            self.filled_bytes += self.stacks[self._layers[fill.row]].form.nbytes
        planned = self._policy.plan(budget_bytes) if budget_bytes else []
        if finished or planned:
            published = self._publish()
            if planned:
                self._filling = self._filler.submit(self._fill_singly, planned, published)

    def _publish(self) -> Event:
        """After the event, no work that knows an earlier table is left, as from a dropped step."""
        stream = self._transfers.compute_stream()
        stream.upload(self._device_table, self.table)
        return stream.record()

    def _fill_singly(self, fills: Sequence[Fill], published: Event) -> list[Fill]:
        """So that a step's own uploads wait behind one expert at most."""
        try:
            return self._fill([[fill] for fill in fills], published)
        except Unreadable:
            return []
        except Exception as error:  # a fault of the device's shows in the next step too
            if str(error) != self._last_failure:
                log.warning("a fill of the cache of experts has failed: %s", error)
            self._last_failure = str(error)
            return []

    def _fill(self, batches: Sequence[Sequence[Fill]], published: Event) -> list[Fill]:
        """Each batch is of one layer. Returns the fills that came out right."""
        stream = self._copier.stream
        stream.wait(published)
        right: list[Fill] = []
        for fills in batches:
            layer = self._layers[fills[0].row]
            slots = [self.stacks[layer].memory[fill.slot] for fill in fills]
            strips = self._copier.copy(layer, [fill.expert for fill in fills], slots)
            stream.record().synchronize()
            if all(strip.is_current for strip in strips):
                right += fills
        return right
