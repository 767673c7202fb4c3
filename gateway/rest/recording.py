"""Gives every HTTP request its id and its line in the log."""

import logging

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.request_log import ID_HEADER, recording
from gateway.status_page.files import FILES

_POLLED = frozenset(["/health", "/metrics", "/status", "/markdown", *FILES])


def recorded(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        route = f"{scope['method']} {scope['path']}"
        level = logging.DEBUG if scope["path"] in _POLLED else logging.INFO
        with recording(route, Headers(scope=scope).get(ID_HEADER, ""), level) as record:

            async def send_with_id(message: Message) -> None:
                if message["type"] == "http.response.start":
                    record.status = message["status"]
                    MutableHeaders(scope=message)[ID_HEADER] = record.id
                await send(message)

            await app(scope, receive, send_with_id)

    return serve
