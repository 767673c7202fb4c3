"""Tells a kernel that merely fails from one that leaves the device unusable."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attention_service.backends.base import is_out_of_memory
from moesplit.errors import MoesplitError

_LONGEST_CAUSE = 200


class KernelFailure(Exception):
    """The device still works. The message follows the kernel's name."""


def cause_of(error: BaseException) -> str:
    """Triton puts the source before a compiler's message, and torch its advice after its own."""
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if re.match(r"at \d+:\d+:", lines[0]) else lines[0]
    return f"{type(error).__name__}: {line.strip()}"[:_LONGEST_CAUSE]


def probe(device: torch.device) -> None:
    """Raises what any earlier launch has caused. After a bad access, every later call does."""
    torch.ones(1, device=device).item()


@contextmanager
def contained(device: torch.device, culprit: str, remedy: str) -> Iterator[None]:
    """Raises KernelFailure, or MoesplitError if the process cannot go on. Memory is no fault."""
    try:
        yield
        probe(device)
    except Exception as error:  # a compiler and a driver may raise anything
        if isinstance(error, MoesplitError) or is_out_of_memory(error):
            raise
        try:
            probe(device)
        except RuntimeError:
            raise MoesplitError(
                f"{culprit} has left {device} unusable ({cause_of(error)}); "
                f"start again with {remedy}"
            ) from None
        raise KernelFailure(f"fails with {cause_of(error)}") from None
