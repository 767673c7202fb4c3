"""Reads a request's JSON within limits, whatever its content type: `curl -d` calls it a form."""

import asyncio
import codecs
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

from starlette.exceptions import HTTPException
from starlette.requests import Request

from gateway.json_shape import Shape, mend_surrogates
from gateway.offloading import compute
from gateway.rest import parsing
from gateway.rest.parsing import B
from gateway.upstream.balancer import Balancer
from moesplit.errors import Overloaded
from moesplit.host.workers import Overwhelmed, WorkerPool
from moesplit.net.connection_limiter import MAX_CONNECTIONS, ConnectionLimiter, Permit, Priority

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20  # by the requests that an attention service has not accepted yet
SILENCE_S = 30.0  # within an upload
UPLOAD_S = 600.0
_CONTAINER_BYTES = 1 << 10  # parsed and validated
_VALUE_BYTES = 32
_SMALL_BYTES = 1 << 16  # counted without a thread
_LARGE_BYTES = 1 << 20  # parsed in a process, one at a time

_HELD = ConnectionLimiter(2 * MAX_CONNECTIONS, MAX_HELD_BYTES)
_PARSER = WorkerPool(Path(parsing.__file__), 1)
_LARGE_BODIES = ThreadPoolExecutor(1, "parser")
_CLOSE = {"Connection": "close"}
_TOO_LARGE = (
    f"a request can have at most {MAX_BODY_BYTES >> 20} MiB, the images of all its turns included"
)
_NO_ROOM = f"other requests' bodies take the {MAX_HELD_BYTES >> 20} MiB for them; try again soon"


def _checked_shape(body: bytearray) -> Shape:
    shape = Shape()
    shape.add(body)
    if excess := shape.excess():
        raise HTTPException(413, f"a request can have at most {excess}")
    mend_surrogates(body)
    return shape


class Upload:
    """When memory runs out, the upload that has been silent for longest is ended."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._body = bytearray()
        self._timeout: asyncio.Timeout | None = None
        self._is_evicted = False
        self._parsed_bytes = 0
        self._permit: Permit = _HELD.acquire(self._evict)

    def close(self) -> None:
        self._permit.release()
        self._body = bytearray()

    async def receive(self) -> None:
        self._check_size(int(self._request.headers.get("content-length", 0)))
        now = asyncio.get_running_loop().time
        deadline = now() + UPLOAD_S
        try:
            async with asyncio.timeout(SILENCE_S) as self._timeout:
                async for chunk in self._request.stream():
                    self._check_size(len(self._body) + len(chunk))
                    self._charge(len(chunk))
                    self._body += chunk
                    self._permit.touch(Priority.AUTHENTICATED)
                    self._timeout.reschedule(min(now() + SILENCE_S, deadline))
        except TimeoutError:
            if self._is_evicted:
                raise HTTPException(429, _NO_ROOM, _CLOSE) from None
            limits = f"may pause for {SILENCE_S:.0f} s, and take {UPLOAD_S:.0f} s"
            raise HTTPException(408, f"the body is not whole; an upload {limits}", _CLOSE) from None
        finally:
            self._timeout = None
        if self._body.startswith(codecs.BOM_UTF8):
            del self._body[: len(codecs.BOM_UTF8)]

    async def weigh(self) -> int:
        """Returns about how many bytes it will take when it is parsed."""
        body = self._body
        self._permit.priority = Priority.ACTIVE  # so that no upload evicts it
        if len(body) < _SMALL_BYTES:
            shape = _checked_shape(body)
        else:
            threads = _LARGE_BODIES if len(body) > _LARGE_BYTES else None
            shape = await asyncio.get_running_loop().run_in_executor(threads, _checked_shape, body)
        self._parsed_bytes = shape.containers * _CONTAINER_BYTES + shape.commas * _VALUE_BYTES
        return len(body) + self._parsed_bytes

    async def parse(self, kind: type[B], balancer: Balancer) -> B:
        body = self._body
        self._charge(self._parsed_bytes)
        if len(body) <= _LARGE_BYTES:
            return await compute(parsing.parse, body, kind)
        run = asyncio.get_running_loop().run_in_executor
        infos = [(await balancer.session()).info, *(each.info for each in balancer.upstreams)]
        context_tokens = max(info.context_tokens for info in infos if info)
        try:
            parsed = await run(_LARGE_BODIES, _PARSER.ask, body, kind, context_tokens)
        except Overwhelmed as error:
            raise HTTPException(413, f"the body cannot be read: {error}") from None
        body.clear()
        if isinstance(parsed, Exception):
            raise parsed
        return cast(B, parsed)

    def _check_size(self, nbytes: int) -> None:
        if nbytes > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)

    def _charge(self, nbytes: int) -> None:
        """It can evict only uploads that are not whole yet."""
        priority = self._permit.priority
        self._permit.priority = Priority.AUTHENTICATED
        try:
            self._permit.charge(nbytes)
        except ConnectionAbortedError:
            raise Overloaded(_NO_ROOM) from None
        self._permit.priority = priority

    def _evict(self) -> None:
        self._is_evicted = True
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(0)
