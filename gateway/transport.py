"""HTTP plumbing: bounded bodies, event streams, and noticing that a client has left."""

import asyncio
import codecs
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from gateway import errors
from gateway.replies import Json
from moesplit.errors import MoesplitError

MAX_BODY_BYTES = 32 << 20

T = TypeVar("T")


async def read_body(request: Request) -> bytes:
    """Whatever the content type says, since `curl -d` calls everything a form."""
    too_large = HTTPException(413, f"a request can have at most {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body).removeprefix(codecs.BOM_UTF8)


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The body must have been read."""
    task, left = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        left.cancel()
        task.cancel()


class EventStream(StreamingResponse):
    def __init__(self, chunks: AsyncIterator[Json], close: Callable[[], Awaitable[None]]) -> None:
        """`close` is called however the response ends, even if that is before its first chunk."""
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_events(chunks), headers=headers, media_type="text/event-stream")
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._close()


async def _events(chunks: AsyncIterator[Json]) -> AsyncGenerator[str]:
    try:
        async for chunk in chunks:
            yield _event(chunk)
    except MoesplitError as error:
        yield _event(errors.describe(error)[1])
    yield "data: [DONE]\n\n"


def _event(body: Json) -> str:
    # In ASCII, because some clients also break lines at U+2028 and U+0085.
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
