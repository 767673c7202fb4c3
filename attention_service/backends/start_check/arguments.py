"""Looks inside an op's arguments, or a model, without knowing which op or family it is."""

from collections.abc import Hashable, Iterator
from dataclasses import fields, is_dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from attention_service.backends.torch.cache import Slots
from attention_service.backends.torch.panels import PanelMatrix
from attention_service.backends.torch.states import History, Recurrence

_Leaf = TypeVar("_Leaf")


def leaves(value: object, whole: type | None = None) -> Iterator[object]:
    """Matrices, caches and states are not taken apart, and nor is the type `whole`."""
    if isinstance(value, (PanelMatrix, Slots, Recurrence, History, whole or Tensor)):
        yield value
    elif is_dataclass(value):
        yield from leaves([getattr(value, field.name) for field in fields(value)], whole)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()), whole)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, whole)
    else:
        yield value


def find(value: object, kind: type[_Leaf]) -> list[_Leaf]:
    return [leaf for leaf in leaves(value, kind) if isinstance(leaf, kind)]


def _form(leaf: object) -> Hashable:
    match leaf:
        case Tensor():  # Triton also compiles a kernel anew for a pointer that is not aligned
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.data_ptr() % 16
        case PanelMatrix():
            return leaf.type, leaf.count, leaf.rows, leaf.columns
        case Slots():
            return leaf.heads, leaf.size, leaf.ratio
        case History():
            return leaf.data.shape
        case Recurrence():
            return signature(leaf.spec)
        case np.ndarray():
            return tuple(leaf.shape)
        case int() | float() | str():
            return leaf
    return type(leaf).__name__


def signature(arguments: object) -> Hashable:
    """Equal for two calls that differ only in their tensors' values."""
    return tuple(map(_form, leaves(arguments)))
