"""`moesplit gateway`."""

import asyncio
import gc
import logging
import math
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from gateway.chat_service import ChatService, serving_chat
from gateway.keys import Keys
from gateway.prompting import sandbox
from gateway.rest.access import Access
from gateway.rest.app import create_app
from gateway.rest.connections import KEEP_ALIVE_S, LimitedProtocol
from gateway.rest.https import Https
from gateway.upstream.balancer import Balancer
from gateway.upstream.client import Upstream
from moesplit.config.services import GatewayConfig
from moesplit.errors import MoesplitError
from moesplit.host import process
from moesplit.net.address import Address
from moesplit.net.connection_limiter import ConnectionLimiter, connection_limit
from moesplit.net.security import Security
from moesplit.net.sockets import keep_alive
from moesplit.text.text_files import read_template

log = logging.getLogger(__name__)

_UNREAD_S = 300  # for a client that has vanished, or reads nothing
_SWITCH_S = 0.001  # a stream needs the GIL several times for each token


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, balancer: Balancer, chat: ChatService, drain_wait_s: float
    ) -> None:
        super().__init__(config)
        self._chat = chat
        self._balancer = balancer
        self._drain_wait_s = drain_wait_s
        self._stop_by = math.inf

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        signal.signal(signal.SIGINT, self._stop)
        process.drain_on_sigterm(self._drain, self._drain_wait_s, self._stop)
        yield

    async def on_tick(self, counter: int) -> bool:
        has_drained = self._balancer.is_draining and not (
            self.server_state.tasks or self._chat.calls
        )
        return await super().on_tick(counter) or has_drained or time.monotonic() >= self._stop_by

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._balancer.close()  # first, so that open requests end with an error of their own
        for connection in list(self.server_state.connections):
            if isinstance(connection, LimitedProtocol):
                connection.end_upload()
        await super().shutdown(sockets)

    def _drain(self) -> None:
        self._balancer.is_draining = True
        self._stop_by = time.monotonic() + self._drain_wait_s

    def _stop(self, *_: object) -> None:
        self.should_exit = True


async def _serve(
    listener: socket.socket,
    config: GatewayConfig,
    security: Security,
    template: str | None,
    access: Access,
    https: Https,
) -> None:
    balancer = Balancer([Upstream(address, security, template) for address in config.attention])
    protocol: Any = partial(LimitedProtocol, limiter=ConnectionLimiter(connection_limit()))
    settings = uvicorn.Config(
        create_app(balancer, access),
        http=protocol,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=2,
    )
    settings.load()
    settings.ssl = https.context
    chat = ChatService(balancer, access)
    gc.freeze()  # or each full collection would go through all that the libraries hold
    sys.setswitchinterval(_SWITCH_S)
    async with AsyncExitStack() as cleanup:
        if config.http.chat_port is not None:
            address = Address(config.http.host, config.http.chat_port)
            with address.listen("--chat-port") as probe:
                address = address.bound_to(probe)
            await cleanup.enter_async_context(serving_chat(chat, address, https.security))
            log.info("chat over gRPC is at %s", address)
        await _Server(settings, balancer, chat, config.drain_wait).serve([listener])


def _read_template(path: str) -> str:
    source = read_template(Path(path), keep_line_numbers=True)
    try:
        sandbox.render(source, None)
    except MoesplitError as error:
        raise MoesplitError(f"{path}: {error}") from None
    if not source.strip():
        raise MoesplitError(f"--chat-template {path} is empty")
    return source


def run(config: GatewayConfig) -> None:
    http = config.http
    address = Address(http.host, http.port)
    security = config.credentials.load()
    template = _read_template(http.chat_template) if http.chat_template else None
    keys = Keys(http.api_key, http.api_key_file)
    https = Https(http)
    process.on_sighup(keys.reload)
    process.on_sighup(https.reload)
    access = Access(keys, http.cors_origins or (), http.allowed_hosts or (), address.is_loopback)
    with address.listen("--port") as listener:
        # Connections inherit this. Without it, a short reply waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(listener, _UNREAD_S)
        log.info("listening on %s://%s", http.scheme, address.bound_to(listener))
        asyncio.run(_serve(listener, config, security, template, access, https))
