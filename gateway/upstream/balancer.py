"""Chooses among the attention services, so that a conversation finds its prefix again."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from gateway.upstream.client import STOPPING, Session, Upstream
from moesplit.errors import Overloaded, Unavailable

_CHECK_S = 1.0
_EAGER_CHECK_S = 0.25
_HEALTH_WAIT_S = 0.05

T = TypeVar("T")


class Balancer:
    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self.upstreams = upstreams
        self.is_draining = False  # it takes no new requests
        self._watchers = [asyncio.create_task(self._watch(upstream)) for upstream in upstreams]

    async def attempt(self, work: Callable[[Session], Awaitable[T]], key: str = "") -> T:
        """Tries the services that are ready first, each key in an order of its own."""
        digest = hashlib.blake2b(key[-(1 << 16) :].encode()).digest()

        def rank(upstream: Upstream) -> tuple[bool, bytes]:
            return bool(upstream.problem), hashlib.blake2b(
                digest + str(upstream.address).encode()
            ).digest()

        first, *others = sorted(self.upstreams, key=rank)
        for upstream in others:
            try:
                return await work(await first.session())
            except (Unavailable, Overloaded):
                if upstream.problem and not first.problem:
                    raise
                first = upstream
        return await work(await first.session())

    async def session(self) -> Session:
        async def itself(session: Session) -> Session:
            return session

        return await self.attempt(itself)

    async def problem(self) -> str | None:
        """Why no service is ready. One that is slow to answer is judged by its last answer."""
        if self.is_draining:
            return STOPPING
        await asyncio.wait([each.check() for each in self.upstreams], timeout=_HEALTH_WAIT_S)
        problems = [upstream.problem or "" for upstream in self.upstreams]
        return "; ".join(dict.fromkeys(problems)) if all(problems) else None

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for upstream in self.upstreams:
            await upstream.close()

    async def _watch(self, upstream: Upstream) -> None:
        while True:
            await asyncio.wait([upstream.check()])
            await asyncio.sleep(_EAGER_CHECK_S if upstream.problem else _CHECK_S)
