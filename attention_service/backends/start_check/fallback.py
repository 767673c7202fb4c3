"""Puts the plain ops in the place of single kernels."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attention_service.backends.start_check.arguments import find
from attention_service.backends.torch.panels import PanelMatrix, PanelOps
from attention_service.memory.panel_layouts import LAYOUTS
from attention_service.ops import Loading
from moesplit.errors import MoesplitError

ALL, GRAPHS = "all", "graphs"  # what --plain-ops takes besides ops and types
EXPERTS = "experts"  # an op whose place the nodes take
FORCED = "is named by --plain-ops"


def kernel_ops(kind: type[PanelOps]) -> list[str]:
    """The names of the ops that this class does not take from the plain ones."""
    return [
        name
        for name, plain in inspect.getmembers(PanelOps, inspect.isfunction)
        if not name.startswith("_") and not hasattr(Loading, name)
        if getattr(kind, name) is not plain
    ]


def kernel_name(op: str, arguments: object) -> str:
    """Such as attention, or project:Q4_K. Each type of matrix has kernels of its own."""
    types = sorted({matrix.type for matrix in find(arguments, PanelMatrix)})
    return f"{op}:{'+'.join(types)}" if types else op


def _parts(name: str) -> set[str]:
    return set(name.lower().replace("+", ":").split(":"))


def require_known(names: Sequence[str], kind: type[PanelOps]) -> None:
    ops = [*kernel_ops(kind), EXPERTS]
    known = {name.lower() for name in (*ops, *LAYOUTS)}
    for name in names:
        if name.lower() not in (ALL, GRAPHS) and not _parts(name) <= known:
            raise MoesplitError(
                f"--plain-ops: {name!r} is not {ALL}, {GRAPHS}, a tensor type such as Q4_K, "
                f"or one of {', '.join(ops)}"
            )


def is_named(name: str, names: Sequence[str]) -> bool:
    """Both project and Q4_K name project:Q4_K."""
    return any(_parts(each) <= _parts(name) for each in names)


class Fallback:
    """The kernels and the plain ops of one backend, which share its weights and caches."""

    def __init__(self, ops: PanelOps) -> None:
        self._ops = ops
        self._plain = PanelOps(ops.device, ops.limits)
        self.replaced: set[str] = set()  # names of kernels

    def plain_ops(self) -> PanelOps:
        """Pointed at the current step."""
        self._plain.step = self._ops.step
        return self._plain

    def run(self, op: str, *args: Any, **options: Any) -> Any:
        """With the kernel, unless that has been replaced."""
        is_replaced = kernel_name(op, (args, options)) in self.replaced
        ops = self.plain_ops() if is_replaced else self._ops
        return getattr(type(ops), op)(ops, *args, **options)

    def divert(self, call: Callable[..., Any]) -> None:
        """Sends every op that has a kernel to call(op, *args, **options)."""
        for op in kernel_ops(type(self._ops)):
            setattr(self._ops, op, partial(call, op))

    def settle(self) -> None:
        """Ends the diversion, so an op whose kernels all passed pays nothing for the check."""
        affected = {name.partition(":")[0] for name in self.replaced}
        for op in kernel_ops(type(self._ops)):
            vars(self._ops).pop(op, None)
            if op in affected:
                setattr(self._ops, op, partial(self.run, op))
