"""Chooses among the attention services, by model, and so that a chat finds its prefix again."""

import asyncio
import copy
import hashlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from gateway.errors import UnknownModel
from gateway.upstream.client import STOPPING, Session, Upstream
from moesplit.errors import Overloaded, Unavailable
from moesplit.v1.inference_pb2 import GetModelInfoResponse

_CHECK_S = 1.0
_EAGER_CHECK_S = 0.25
_HEALTH_WAIT_S = 0.05
_MEETING_S = 0.2

T = TypeVar("T")


class Balancer:
    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self.upstreams = upstreams
        self.is_draining = False  # it takes no new requests
        self._model: GetModelInfoResponse | None = None  # that all of them must have
        self._watchers = [asyncio.create_task(self._watch(upstream)) for upstream in upstreams]

    def by_model(self) -> dict[str, list[Upstream]]:
        """Those that have ever answered. Different models of one name get their ids after it."""
        infos = {each: each.info for each in self.upstreams if each.info}
        ids: defaultdict[str, set[str]] = defaultdict(set)
        for info in infos.values():
            ids[info.name] |= {info.model_id} - {""}
        models = defaultdict(list)
        for upstream, info in infos.items():
            is_ambiguous = info.model_id and len(ids[info.name]) > 1
            models[f"{info.name}@{info.model_id}" if is_ambiguous else info.name].append(upstream)
        return dict(models)

    async def for_model(self, name: str) -> "Balancer":
        """With only the services of that model. While there is just one, any name stands for it."""
        if len(self.upstreams) == 1:
            return self
        if name not in self.by_model():
            await self.meet_all()
        models = self.by_model()
        if name not in models and len(models) > 1:
            fault = f"there is no model {name!r:.100}" if name else "`model` is needed"
            raise UnknownModel(f"{fault}; this gateway has {', '.join(models)}")
        narrowed = copy.copy(self)
        narrowed.upstreams = models.get(name, self.upstreams)
        narrowed._model = narrowed.upstreams[0].info if name in models else None
        return narrowed

    async def meet_all(self) -> None:
        """Gives those that have never answered a moment to say what they serve."""
        if unknown := [each.check() for each in self.upstreams if not each.info]:
            await asyncio.wait(unknown, timeout=_MEETING_S)

    async def _session_of(self, upstream: Upstream) -> Session:
        session = await upstream.session()
        if self._model and session.info.name != self._model.name:
            raise Unavailable(f"{upstream.address} no longer serves {self._model.name}")
        return session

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
                return await work(await self._session_of(first))
            except (Unavailable, Overloaded):
                if upstream.problem and not first.problem:
                    raise
                first = upstream
        return await work(await self._session_of(first))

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
