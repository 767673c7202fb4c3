"""Where a request's work runs, by what the request costs, so that none waits for a costlier one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

# Of the present request, as the bytes that it takes once it is parsed.
COST: ContextVar[int] = ContextVar("cost", default=0)

_TRIVIAL = 64 << 10  # under a millisecond
_HEAVY = 4 << 20
# More would only fight the event loop for the GIL, and take all of the templates' processes.
_HEAVY_WORK = ThreadPoolExecutor(1, "heavy")

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For work that may block. If it is cancelled before its turn, it never runs."""
    threads = _HEAVY_WORK if COST.get() > _HEAVY else None
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


async def compute(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For work that grows with the request."""
    return work(*arguments) if COST.get() < _TRIVIAL else await in_thread(work, *arguments)
