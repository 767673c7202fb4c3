"""What a kernel may write besides its result, and what it must not."""

import torch
from torch import Tensor

from attention_service.backends.start_check.arguments import find
from attention_service.backends.start_check.steps import Trials
from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.panels import PanelMatrix
from attention_service.backends.torch.states import History, Recurrence
from attention_service.batch import Limits

_SUMMED_BYTES = 1 << 24  # at a time, since torch first widens them to 64 bits


def _states_of(value: object) -> list[Tensor]:
    states = [x for each in find(value, Recurrence) for x in (each.matrices, each.histories)]
    return states + [each.data for each in find(value, History)]


def _pages_of(value: object) -> list[Tensor]:
    return [pages for cache in find(value, Slots) for pages in cache.pages()]


def has_memory(arguments: object) -> bool:
    """Whether an op with these arguments uses a cache or a recurrent state."""
    return bool(find(arguments, Slots) or _states_of(arguments))


class TrialMemory:
    """The pages and states that the trials use, in whichever caches and recurrences it is shown."""

    def __init__(self, trials: Trials, limits: Limits, device: torch.device) -> None:
        self._states = torch.tensor(trials.states, dtype=torch.int64, device=device)
        self._pages = {  # by how many a cache has
            count: torch.tensor(pages, dtype=torch.int64, device=device)
            for count, pages in (
                (limits.pages, trials.pages),
                (limits.window_pages, trials.window_pages),
            )
        }

    def _slots_in(self, cache: Slots) -> Tensor:
        pages = self._pages[cache.page_count]
        offsets = torch.arange(cache.per_page, device=pages.device)
        return (pages[:, None] * cache.per_page + offsets).flatten()

    def fill(self, value: object, generator: torch.Generator) -> None:
        """With a random past, so that a long sequence needs no prefill."""

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=generator.device)

        for cache in find(value, Slots):
            slots = self._slots_in(cache)
            cache.write(slots, noise(len(slots), cache.heads * cache.size))
        for states in _states_of(value):
            states[self._states] = noise(len(self._states), *states.shape[1:])

    def save(self, value: object) -> list[Tensor]:
        return [tensor[rows] for tensor, rows in self._parts(value)]

    def restore(self, value: object, saved: list[Tensor]) -> None:
        for (tensor, rows), values in zip(self._parts(value), saved, strict=True):
            tensor[rows] = values

    def read(self, value: object) -> list[Tensor]:
        """As floats, with a row for each slot or state."""
        caches = [cache.read(self._slots_in(cache)).transpose(0, 1) for cache in find(value, Slots)]
        states = [states[self._states] for states in _states_of(value)]
        return [values.flatten(1) for values in caches + states]

    def _parts(self, value: object) -> list[tuple[Tensor, Tensor]]:
        pages = [
            (tensor, self._pages[cache.page_count])
            for cache in find(value, Slots)
            for tensor in cache.pages()
        ]
        return pages + [(tensor, self._states) for tensor in _states_of(value)]


def clear(model: object) -> None:
    """All of every cache and state, since a wrong kernel may have written anywhere."""
    for tensor in _pages_of(model) + _states_of(model):
        tensor.zero_()


def weights_of(model: object) -> list[Tensor]:
    return [*find(model, Tensor), *(matrix.panels for matrix in find(model, PanelMatrix))]


def checksum(weights: list[Tensor]) -> int:
    parts = [x.reshape(-1).view(torch.uint8).split(_SUMMED_BYTES) for x in weights]
    return int(torch.stack([part.sum() for each in parts for part in each]).sum())
