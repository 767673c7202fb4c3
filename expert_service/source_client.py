"""A node's side of Source."""

import time
import zlib
from collections.abc import Callable

from moesplit.errors import MoesplitError, Overloaded, Unavailable
from moesplit.net import channels
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.net.source_service import MAX_READ_BYTES
from moesplit.v1 import experts_pb2
from moesplit.v1 import source_pb2 as pb
from moesplit.v1.source_pb2_grpc import SourceStub
from moesplit.weights.expert_bytes import length_of

_CALL_TIMEOUT_S = 2.0
_READ_TIMEOUT_S = 20.0
_RETRY_S = 0.1
# While either end computes, a transfer that nothing waits for takes a quarter of the time.
_PAUSE_PER_SECOND = 3


class SourceClient:
    """For any thread. Its methods raise MoesplitError."""

    def __init__(self, address: Address, security: Security) -> None:
        self.address = address
        self.fetched_bytes = 0
        self.retries = 0
        self._is_closed = False
        self._security = security
        self._channels = channels.Renewing(channels.channel, address, security)

    @property
    def _stub(self) -> SourceStub:
        return SourceStub(self._channels.current)

    def close(self) -> None:
        """Transfers are no longer tried again, so that the process can end."""
        self._is_closed = True

    def manifest(self) -> pb.GetManifestResponse:
        with channels.translating(self.address):
            return self._stub.GetManifest(
                pb.GetManifestRequest(), timeout=_CALL_TIMEOUT_S, metadata=self._security.metadata
            )

    def join(self, address: Address, instance_id: str, hops: int) -> None:
        request = pb.JoinRequest(address=str(address), instance_id=instance_id, hops=hops)
        with channels.translating(self.address):
            self._stub.Join(request, timeout=_CALL_TIMEOUT_S, metadata=self._security.metadata)

    def read(
        self, layer: experts_pb2.ExpertLayer, expert: int | None, span: range, hops: int = 0
    ) -> pb.ReadWeightsResponse:
        """One attempt."""
        request = pb.ReadWeightsRequest(
            layer=layer, expert=expert, offset=span.start, length=len(span), hops=hops
        )
        with channels.translating(self.address):
            reply = self._stub.ReadWeights(
                request, timeout=_READ_TIMEOUT_S, metadata=self._security.metadata
            )
        if len(reply.data) != len(span) or zlib.crc32(reply.data) != reply.checksum:
            raise Unavailable(f"what {self.address} sent was damaged on the way")
        return reply

    def fetch(
        self,
        layer: experts_pb2.ExpertLayer,
        expert: int | None,
        patience_s: float,
        is_busy: Callable[[], bool] | None = None,
    ) -> list[bytes]:
        """In pieces. It goes on after a failure, until there has been no progress for so long.

        With `is_busy`, it gives way to exchanges here and at the source.
        """
        whole = range(length_of(layer, expert))
        pieces = []
        for start in whole[::MAX_READ_BYTES]:
            reply, seconds = self._insist(
                layer, expert, whole[start : start + MAX_READ_BYTES], patience_s
            )
            pieces.append(reply.data)
            self.fetched_bytes += len(pieces[-1])
            if is_busy and (reply.busy or is_busy()):
                time.sleep(_PAUSE_PER_SECOND * seconds)
        return pieces

    def _insist(
        self, layer: experts_pb2.ExpertLayer, expert: int | None, span: range, patience_s: float
    ) -> tuple[pb.ReadWeightsResponse, float]:
        """With how long the attempt that worked took."""
        give_up_at = time.monotonic() + patience_s
        while True:
            started_at = time.monotonic()
            try:
                return self.read(layer, expert, span), time.monotonic() - started_at
            except MoesplitError as error:  # of any kind, since damage on the way can cause any
                if isinstance(error, Overloaded):  # so the source is alive
                    give_up_at = time.monotonic() + patience_s
                if self._is_closed or time.monotonic() >= give_up_at:
                    raise
            self.retries += 1
            time.sleep(_RETRY_S)
