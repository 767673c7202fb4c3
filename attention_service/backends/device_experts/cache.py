"""Slots of experts in the device's memory, and the fills that change them while steps run."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from attention_service.backends.device_experts.copier import Copier
from attention_service.backends.device_experts.node_memory import Strip
from attention_service.backends.device_experts.own_file import Unreadable
from attention_service.backends.device_experts.policy import CachePolicy, Fill
from attention_service.backends.device_experts.streams import Event, Transfers
from attention_service.backends.torch.experts import ExpertForm, ExpertStack
from attention_service.memory.expert_memory import ExpertMemory

_ROW = attrgetter("row")


class ExpertCache:
    """A slot leaves the table between steps, is filled meanwhile, and returns when that has ended.

    So the host's table and the device's agree throughout a step, and no step waits for a fill.
    """

    def __init__(
        self,
        memory: ExpertMemory,
        forms: Mapping[int, ExpertForm],
        biases: Mapping[int, tuple[Tensor, ...]],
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
        self._filling: Future[list[Fill]] | None = None

        device = transfers.device
        self._device_table = torch.empty(self.table.shape, dtype=torch.int32, device=device)
        pools = {
            size: torch.empty(count, size, dtype=torch.uint8, device=device)
            for size, count in memory.slots.items()
        }
        self.stacks = {
            layer: ExpertStack(form, pools[form.nbytes], self._device_table[row], biases[layer])
            for row, (layer, form) in enumerate(forms.items())
        }
        for fill in self._fill(self._policy.first_fills(), self._publish()):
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
                self._filling = self._filler.submit(self._fill_if_readable, planned, published)

    def _publish(self) -> Event:
        """After the event, no work that knows an earlier table is left, as from a dropped step."""
        stream = self._transfers.compute_stream()
        stream.upload(self._device_table, self.table)
        return stream.record()

    def _fill_if_readable(self, fills: Sequence[Fill], published: Event) -> list[Fill]:
        try:
            return self._fill(fills, published)
        except Unreadable:
            return []

    def _fill(self, fills: Sequence[Fill], published: Event) -> list[Fill]:
        """Returns those that came out right."""
        stream = self._copier.stream
        stream.wait(published)
        copies: list[tuple[list[Fill], list[Strip]]] = []
        for row, group in groupby(sorted(fills, key=_ROW), _ROW):
            of_layer = list(group)
            layer = self._layers[row]
            slots = [self.stacks[layer].memory[fill.slot] for fill in of_layer]
            strips = self._copier.copy(layer, [fill.expert for fill in of_layer], slots)
            copies.append((of_layer, strips))
        stream.record().synchronize()
        right = (of_layer for of_layer, strips in copies if all(s.is_current for s in strips))
        return [fill for of_layer in right for fill in of_layer]
