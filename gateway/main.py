"""`moesplit gateway`."""

import asyncio
import logging
import socket
from pathlib import Path

import uvicorn

from gateway.prompting import sandbox
from gateway.rest.access import Access
from gateway.rest.app import create_app
from gateway.upstream.balancer import Balancer
from gateway.upstream.client import Upstream
from moesplit.config.services import GatewayConfig
from moesplit.errors import MoesplitError
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.text.text_files import read_template

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, balancer: Balancer) -> None:
        super().__init__(config)
        self._balancer = balancer

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._balancer.close()  # first, so that open requests end with an error of their own
        await super().shutdown(sockets)


async def _serve(
    listener: socket.socket,
    attention: tuple[Address, ...],
    security: Security,
    template: str | None,
    access: Access,
) -> None:
    balancer = Balancer([Upstream(address, security, template) for address in attention])
    config = uvicorn.Config(
        create_app(balancer, access),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # beyond clients' own, so none reuses a closing connection
        timeout_graceful_shutdown=2,
    )
    await _Server(config, balancer).serve([listener])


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
    access = Access(
        http.api_key, http.cors_origins or (), http.allowed_hosts or (), address.is_loopback
    )
    with address.listen("--port") as listener:
        # Connections inherit this. Without it, a short reply waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        log.info("listening on http://%s", address.bound_to(listener))
        asyncio.run(_serve(listener, config.attention, security, template, access))
