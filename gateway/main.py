"""`moesplit gateway`."""

import asyncio
import logging
import socket

import uvicorn

from gateway.app import create_app
from gateway.upstream import Upstream
from moesplit.address import Address
from moesplit.security import Security

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, upstream: Upstream) -> None:
        super().__init__(config)
        self._upstream = upstream

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._upstream.close()  # first, so that open requests end with an error of their own
        await super().shutdown(sockets)


async def _serve(
    listener: socket.socket, attention: Address, security: Security, api_key: str | None
) -> None:
    upstream = Upstream(attention, security)
    config = uvicorn.Config(
        create_app(upstream, api_key),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2,
    )
    await _Server(config, upstream).serve([listener])


def run(
    attention: Address, host: str, port: int, api_key: str | None, **secrets: str | None
) -> None:
    address, security = Address(host, port), Security(**secrets)
    with address.listen() as listener:
        # Connections inherit this. Without it, a short reply waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        log.info("listening on http://%s", address.bound_to(listener))
        asyncio.run(_serve(listener, attention, security, api_key))
