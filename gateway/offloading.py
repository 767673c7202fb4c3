"""Where a request's work runs, by what the request costs, so that none waits for a costlier one."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

# A request's cost is about the bytes that it takes once it is parsed.
_TRIVIAL = 64 << 10  # under a millisecond
_HEAVY = 4 << 20
# Several heavy ones at once would fight the event loop for the GIL, take all of the templates'
# processes, and give the garbage collector millions of objects to go through.
_HEAVY_TURN = asyncio.Lock()
_HEAVY_WORK = ThreadPoolExecutor(1, "heavy")

_cost: ContextVar[int] = ContextVar("cost", default=0)
_turn: ContextVar[ExitStack] = ContextVar("turn")

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@asynccontextmanager
async def costing(cost: int) -> AsyncIterator[None]:
    """Around a request's preparation. A heavy one first waits for its turn."""
    _cost.set(cost)
    with ExitStack() as turn:
        _turn.set(turn)
        if cost > _HEAVY:
            await _HEAVY_TURN.acquire()
            turn.callback(_HEAVY_TURN.release)
        yield


def end_turn() -> None:
    """For a request that now only waits for an attention service."""
    _turn.get(ExitStack()).close()


async def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For work that may block. If it is cancelled before it has begun, it never runs."""
    threads = _HEAVY_WORK if _cost.get() > _HEAVY else None
    return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


async def compute(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For work that grows with the request."""
    return work(*arguments) if _cost.get() < _TRIVIAL else await in_thread(work, *arguments)
