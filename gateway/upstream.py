"""The gateway's side of the attention service: every request shares one GenerateMany call."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gateway.template import ChatTemplate
from moesplit import rpc
from moesplit.address import Address
from moesplit.errors import MoesplitError, Unavailable, from_status
from moesplit.security import Security
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.inference_pb2_grpc import InferenceStub

_TIMEOUT_S = 3.0

Inbox: TypeAlias = asyncio.Queue[pb.GenerateResponse | MoesplitError]


class Link:
    """One call, and the model behind it. A restarted service may have another model."""

    def __init__(
        self,
        channel: grpc.aio.Channel,
        address: Address,
        security: Security,
        info: pb.GetModelInfoResponse,
    ) -> None:
        self.info, self.template = info, ChatTemplate(info)
        self.lost: Unavailable | None = None
        self._ids = itertools.count()
        self._inboxes: dict[int, Inbox] = {}
        self._outgoing: asyncio.Queue[pb.GenerateManyRequest | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read(channel, address, security))

    async def generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse]:
        """Raises MoesplitError. Closing the iterator cancels the request."""
        if self.lost:
            raise Unavailable(str(self.lost))
        request_id = next(self._ids)
        inbox = self._inboxes[request_id] = Inbox()
        start = pb.GenerateManyRequest.Start(id=request_id, request=request)
        self._outgoing.put_nowait(pb.GenerateManyRequest(start=[start]))
        unfinished = request.n or 1
        try:
            while unfinished:
                result = await inbox.get()
                if isinstance(result, MoesplitError):
                    unfinished = 0
                    raise result
                unfinished -= bool(result.finish_reason)
                yield result
        finally:
            del self._inboxes[request_id]
            if unfinished:
                self._outgoing.put_nowait(pb.GenerateManyRequest(cancel=[request_id]))

    async def _requests(self) -> AsyncIterator[pb.GenerateManyRequest]:
        while (message := await self._outgoing.get()) is not None:
            yield message

    async def _read(self, channel: grpc.aio.Channel, address: Address, security: Security) -> None:
        cause = "it ended the call"
        try:
            async for message in InferenceStub(channel).GenerateMany(
                self._requests(), metadata=security.metadata
            ):
                for event in message.events:
                    if inbox := self._inboxes.get(event.id):
                        failure = event.failure
                        inbox.put_nowait(
                            from_status(failure.code, failure.message)
                            if failure.code
                            else event.response
                        )
        except grpc.RpcError as error:
            cause = str(rpc.translate(error, address))
        finally:
            self.lost = Unavailable(f"the attention service at {address} was lost ({cause})")
            self._outgoing.put_nowait(None)
            for inbox in self._inboxes.values():
                inbox.put_nowait(Unavailable(str(self.lost)))


class Upstream:
    def __init__(self, address: Address, security: Security) -> None:
        self._address, self._security = address, security
        self._channel = rpc.async_channel(address, security)
        self._link: Link | None = None
        self._closed = False

    async def link(self) -> Link:
        """Raises Unavailable."""
        if self._link is None or self._link.lost:
            with self._asking():
                stub = InferenceStub(self._channel)
                info = await stub.GetModelInfo(
                    pb.GetModelInfoRequest(), timeout=_TIMEOUT_S, metadata=self._security.metadata
                )
            if self._link is None or self._link.lost:  # another request may have been quicker
                self._link = Link(self._channel, self._address, self._security, info)
        return self._link

    async def check_health(self) -> None:
        """Raises Unavailable."""
        service, metadata = (
            pb.DESCRIPTOR.services_by_name["Inference"].full_name,
            self._security.metadata,
        )
        with self._asking():
            request = health_pb2.HealthCheckRequest(service=service)
            reply = await health_pb2_grpc.HealthStub(self._channel).Check(
                request, timeout=_TIMEOUT_S, metadata=metadata
            )
            if reply.status != health_pb2.HealthCheckResponse.SERVING:
                stub = InferenceStub(self._channel)
                status = await stub.GetStatus(
                    pb.GetStatusRequest(), timeout=_TIMEOUT_S, metadata=metadata
                )
                raise Unavailable(status.problem or "the attention service is not ready")

    async def close(self) -> None:
        self._closed = True
        await self._channel.close()

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            cause = rpc.translate(error, self._address)
            raise Unavailable(f"the attention service is not ready: {cause}") from None
        except (asyncio.CancelledError, grpc.aio.UsageError):  # what a closed channel gives
            if not self._closed:
                raise
            raise Unavailable("the gateway is stopping") from None
