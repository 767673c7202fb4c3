"""The gateway's side of one attention service: every request shares one GenerateMany call."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gateway.offloading import compute, end_turn
from gateway.prompting.template import ChatTemplate
from gateway.request_log import current_record
from moesplit.errors import InvalidRequest, MoesplitError, Overloaded, Unavailable
from moesplit.net import channels
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.release import FIRST_RELEASE
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.inference_pb2_grpc import InferenceStub
from moesplit.wire.error_details import from_failure
from moesplit.wire.request_limits import MAX_REQUEST_BYTES

if TYPE_CHECKING:
    from moesplit.v1.inference_pb2_grpc import InferenceAsyncStub

KEEP_ALIVE_S = 3.0
_TIMEOUT_S = 3.0
_CALL_TIMEOUT_S = 60.0
_MAX_UNREAD = 1 << 16
_MAX_MESSAGE_BYTES = MAX_REQUEST_BYTES * 15 // 16
_BYTES_AT_ONCE = 2 << 20
_IDS_AT_ONCE = 1 << 16
STOPPING = "the gateway is stopping"
_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name

# A response with the index of its request. None is a keep-alive, for a silent connection.
Arrival: TypeAlias = tuple[int, pb.GenerateResponse] | None
_Inbox: TypeAlias = asyncio.Queue[Arrival | MoesplitError]
HasIds = TypeVar("HasIds", pb.TokenIds, pb.DetokenizeRequest)


def with_ids(message: HasIds, ids: Sequence[int]) -> HasIds:
    """In slices, so that other threads get the GIL."""
    for start in range(0, len(ids), _IDS_AT_ONCE):
        message.ids.extend(ids[start : start + _IDS_AT_ONCE])
    return message


def _start_messages(
    ids: list[int], requests: Sequence[pb.GenerateRequest]
) -> list[pb.GenerateManyRequest]:
    """Several for large prompts, since the event loop waits while one is serialised."""
    sizes = [request.ByteSize() for request in requests]
    if sum(sizes) > _MAX_MESSAGE_BYTES:
        raise InvalidRequest(f"the prompts come to more than {_MAX_MESSAGE_BYTES >> 20} MiB")
    messages: defaultdict[int, pb.GenerateManyRequest] = defaultdict(pb.GenerateManyRequest)
    for request_id, request, end in zip(ids, requests, itertools.accumulate(sizes), strict=True):
        messages[end // _BYTES_AT_ONCE].start.add(id=request_id).request.CopyFrom(request)
    return list(messages.values())


class Session:
    """One call, and the model behind it. A restarted service may have another model."""

    def __init__(self, upstream: "Upstream", info: pb.GetModelInfoResponse) -> None:
        self.info = info
        self.template = ChatTemplate(info, upstream.template)
        self.lost: Unavailable | None = None
        self._upstream = upstream
        self._ids = itertools.count()
        self._inboxes: dict[int, tuple[int, _Inbox]] = {}
        self._outgoing: asyncio.Queue[pb.GenerateManyRequest | None] = asyncio.Queue()
        self._tasks = asyncio.create_task(self._read()), asyncio.create_task(self._keep_alive())

    async def generate(self, requests: Sequence[pb.GenerateRequest]) -> AsyncGenerator[Arrival]:
        """Yields first when all are accepted. Raises MoesplitError. Closing it cancels them."""
        record = current_record()
        record.model = self.info.name
        for request in requests:
            self._check_understood(request)
            request.request_id = record.id
            request.tenant = record.key
        ids = [next(self._ids) for _ in requests]
        inbox = _Inbox()
        messages = await compute(_start_messages, ids, requests)
        if self.lost:
            raise Unavailable(str(self.lost))
        self._inboxes |= {request_id: (index, inbox) for index, request_id in enumerate(ids)}
        while messages:
            self._outgoing.put_nowait(messages.pop(0))
        end_turn()
        unaccepted = set(range(len(ids)))
        unfinished = sum(request.n or 1 for request in requests)
        early: list[Arrival] = []
        try:
            while unfinished:
                arrival = await inbox.get()
                if isinstance(arrival, MoesplitError):
                    raise arrival
                if arrival:
                    record.observe(*arrival)
                unfinished -= bool(arrival and arrival[1].finish_reason)
                if not unaccepted:
                    yield arrival
                elif arrival:
                    unaccepted.discard(arrival[0])
                    early.append(arrival)
                    if not unaccepted:
                        for held in early:
                            yield held
        finally:
            for request_id in ids:
                self._inboxes.pop(request_id, None)
            if unfinished:
                self._outgoing.put_nowait(pb.GenerateManyRequest(cancel=ids))

    def _check_understood(self, request: pb.GenerateRequest) -> None:
        """The first release would silently ignore what is new."""
        sampling = request.sampling
        is_new = {
            "min_tokens": request.min_tokens,
            "stop_token_ids": request.stop_token_ids,
            "bad_words": request.bad_words,
            "dry_multiplier": sampling.dry_multiplier,
            "repeat_last_n": sampling.penalty_last_n > 0 and sampling.repetition_penalty > 1,
        }
        for name in filter(is_new.__getitem__, () if self.info.release else is_new):
            raise InvalidRequest(f"{name} needs a newer attention service than {FIRST_RELEASE}")

    async def tokenize(self, pieces: Sequence[pb.Piece], add_bos: bool) -> Sequence[int]:
        request = pb.TokenizeRequest(pieces=pieces, add_bos=add_bos)
        end_turn()
        upstream = self._upstream
        with upstream.asking():
            reply = await upstream.stub.Tokenize(
                request, timeout=_CALL_TIMEOUT_S, metadata=upstream.metadata
            )
        return reply.ids  # as a list, they would take ten times as much

    async def detokenize(self, ids: Sequence[int]) -> str:
        request = await compute(with_ids, pb.DetokenizeRequest(), ids)
        end_turn()
        upstream = self._upstream
        with upstream.asking():
            reply = await upstream.stub.Detokenize(
                request, timeout=_CALL_TIMEOUT_S, metadata=upstream.metadata
            )
        return str(reply.text)

    def lose(self, cause: str) -> None:
        self.end(f"the attention service at {self._upstream.address} was lost ({cause})")

    def end(self, problem: str) -> None:
        if not self.lost:
            self.lost = Unavailable(problem)
            self._outgoing.put_nowait(None)
            for _, inbox in self._inboxes.values():
                inbox.put_nowait(Unavailable(str(self.lost)))
            for task in self._tasks:
                task.cancel()

    async def _requests(self) -> AsyncIterator[pb.GenerateManyRequest]:
        while (message := await self._outgoing.get()) is not None:
            if message.cancel or message.start[0].id in self._inboxes:  # else it is given up
                yield message

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            for _, inbox in self._inboxes.values():
                if inbox.empty():
                    inbox.put_nowait(None)

    async def _read(self) -> None:
        cause = "it ended the call"
        upstream = self._upstream
        try:
            async for message in upstream.stub.GenerateMany(
                self._requests(), metadata=upstream.metadata
            ):
                for event in message.events:
                    self._deliver(event)
        except grpc.RpcError as error:
            cause = str(channels.translate(error, upstream.address))
        finally:
            self.lose(cause)

    def _deliver(self, event: pb.GenerateManyResponse.Event) -> None:
        if event.id not in self._inboxes:
            return
        index, inbox = self._inboxes[event.id]
        if event.HasField("failure"):
            inbox.put_nowait(from_failure(event.failure))
        elif inbox.qsize() < _MAX_UNREAD:
            inbox.put_nowait((index, event.response))
        else:
            inbox.put_nowait(Overloaded(f"the client has left {_MAX_UNREAD} tokens unread"))
            del self._inboxes[event.id]
            self._outgoing.put_nowait(pb.GenerateManyRequest(cancel=[event.id]))


class Upstream:
    def __init__(self, address: Address, security: Security, template: str | None) -> None:
        self.address = address
        self.template = template
        self.problem: str | None = "the attention service has not answered yet"
        self.info: pb.GetModelInfoResponse | None = None  # the last that it gave
        self._security = security
        self._channels = channels.Renewing(channels.async_channel, address, security)
        self._session: Session | None = None
        self._check: asyncio.Task[None] | None = None
        self._silences = 0
        self._closed = False

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return self._security.metadata

    @property
    def stub(self) -> "InferenceAsyncStub":
        return InferenceStub(self._channels.current)

    async def session(self) -> Session:
        """Raises Unavailable."""
        if self._session is None or self._session.lost:
            with self.asking():
                info = await self.stub.GetModelInfo(
                    pb.GetModelInfoRequest(), timeout=_TIMEOUT_S, metadata=self.metadata
                )
            if self._session is None or self._session.lost:  # another request may have been quicker
                self._session = Session(self, info)
                self.info = info
        return self._session

    async def status(self, expert_load: bool = False) -> pb.GetStatusResponse:
        """Raises Unavailable."""
        request = pb.GetStatusRequest(expert_load=expert_load)
        with self.asking():
            return await self.stub.GetStatus(request, timeout=_TIMEOUT_S, metadata=self.metadata)

    def check(self) -> asyncio.Task[None]:
        """Brings `problem` up to date. One check runs at a time, however many ask."""
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._check_health())
        return self._check

    async def _check_health(self) -> None:
        request = health_pb2.HealthCheckRequest(service=_SERVICE)
        began = asyncio.get_running_loop().time()
        try:
            with self.asking():
                stub = health_pb2_grpc.HealthStub(self._channels.current)
                reply = await stub.Check(request, timeout=_TIMEOUT_S, metadata=self.metadata)
                problem = None
                if reply.status != health_pb2.HealthCheckResponse.SERVING:
                    problem = (await self.status()).problem or "the attention service is not ready"
            await self.session()  # so that its model is known
            self.problem = problem
        except MoesplitError as error:
            self.problem = str(error)
        timed_out = asyncio.get_running_loop().time() - began >= _TIMEOUT_S and self.problem
        self._silences = self._silences + 1 if timed_out else 0
        if self._silences >= 3 and self._session:  # frozen or cut off, it would never end its call
            self._session.lose("it has stopped answering")

    async def close(self) -> None:
        self._closed = True
        if self._session:
            self._session.end(STOPPING)
        for channel in self._channels.all:
            await channel.close()

    @contextmanager
    def asking(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            cause = channels.translate(error, self.address)
            if isinstance(cause, InvalidRequest | Overloaded):
                raise cause from None
            raise Unavailable(f"the attention service is not ready: {cause}") from None
        except (asyncio.CancelledError, grpc.aio.UsageError):  # what a closed channel gives
            if not self._closed:
                raise
            raise Unavailable(STOPPING) from None
