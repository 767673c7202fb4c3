"""Sends a reply, whole or as an event stream, and notices that its client has left."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from gateway.conversation import Json
from gateway.dialects.common import Reply
from gateway.request_log import current_record
from moesplit.errors import MoesplitError

# In ASCII, because some clients also break lines at U+2028 and U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_encode_text = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode
_NUMBERS_AT_ONCE = 1 << 13
_BYTES_AT_ONCE = 1 << 15

T = TypeVar("T")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The body must have been read."""
    task = asyncio.ensure_future(work)
    left = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        left.cancel()
        task.cancel()
        await asyncio.wait([task])


async def _cancel(reply: Reply) -> None:
    if reply.started:
        await reply.started.arrivals.aclose()


def _pieces(value: Json) -> Iterator[str]:
    """As `json.dumps` would write it, but long lists in slices, so that others get their turns."""
    for index, (key, item) in enumerate(value.items()):
        yield f"{',' if index else '{'}{_encode_text(key)}:"
        if isinstance(item, str) or not isinstance(item, Sequence):
            yield _encode_text(item)
            continue
        yield "["
        step = _NUMBERS_AT_ONCE if item and isinstance(item[0], int) else 1
        for start in range(0, len(item), step):
            yield ("," if start else "") + _encode_text(item[start : start + step])[1:-1]
        yield "]"
    yield "}"


async def json_response(value: Json) -> Response:
    body = bytearray()
    pause_at = _BYTES_AT_ONCE
    for piece in _pieces(value):
        body += piece.encode()
        if len(body) > pause_at:
            pause_at = len(body) + _BYTES_AT_ONCE
            await asyncio.sleep(0)
    return Response(memoryview(body), media_type="application/json")


async def respond(request: Request, reply: Reply, as_stream: bool) -> Response:
    if as_stream:
        return _EventStream(reply)
    try:
        return await json_response(await while_connected(request, reply.whole()))
    finally:
        await _cancel(reply)


class _EventStream(StreamingResponse):
    def __init__(self, reply: Reply) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._lines(), headers=headers, media_type="text/event-stream")
        self._reply = reply
        self._record = current_record()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # however it ends, even before its first event
            await _cancel(self._reply)

    async def _lines(self) -> AsyncIterator[str]:
        reply = self._reply
        is_silent = False
        try:
            async for event in reply.events():
                if event or is_silent:
                    yield self._line(event or reply.keep_alive())
                is_silent = event is None
        except (asyncio.CancelledError, GeneratorExit):
            self._record.failure = "Cancelled"
            raise
        except MoesplitError as error:
            self._record.failure = type(error).__name__
            yield self._line(reply.failure(error))
        if reply.says_done and not reply.names_events:
            yield "data: [DONE]\n\n"

    def _line(self, event: Json) -> str:
        name = f"event: {event['type']}\n" if self._reply.names_events else ""
        return f"{name}data: {_encode(event)}\n\n"
