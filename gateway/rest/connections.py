"""Uvicorn's HTTP, with the limits on idle and slow peers that it lacks."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from moesplit.net.connection_limiter import ConnectionLimiter, Priority

MAX_HEADER_BYTES = 64 << 10
HEADER_S = 30.0
KEEP_ALIVE_S = 75  # beyond clients' own, so none reuses a closing connection


class LimitedProtocol(HttpToolsProtocol):
    """At the limit, a connection without a request goes first, and then one that is uploading."""

    def __init__(self, *arguments: Any, limiter: ConnectionLimiter, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._limiter = limiter
        self._header_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # received since the parser last gave anything but a header

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._permit = self._limiter.acquire(transport.abort)
        self._expect_headers(HEADER_S)

    def connection_lost(self, error: Exception | None) -> None:
        self._permit.release()
        self._stop_timer()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers can have at most {MAX_HEADER_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._header_bytes = 0
        self._permit.touch(Priority.AUTHENTICATED)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._permit.touch(Priority.CONNECTED)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.cycle.response_complete:
            self._permit.touch(Priority.ACTIVE)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.transport.is_closing():
            self._permit.priority = Priority.CONNECTED
            self._expect_headers(KEEP_ALIVE_S + HEADER_S)

    def end_upload(self) -> None:
        """Closes the connection if it is waiting for the rest of a request."""
        if self._permit.priority is Priority.AUTHENTICATED:
            self.transport.close()

    def _expect_headers(self, within_s: float) -> None:
        self._stop_timer()
        self._header_timer = self.loop.call_later(within_s, self.transport.close)

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
