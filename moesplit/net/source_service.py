"""The Source service of source.proto, which attention services and nodes both offer."""

import threading
import zlib
from collections.abc import Callable, Sequence
from typing import TypeAlias
from urllib.parse import unquote

import grpc

from moesplit.errors import InvalidRequest, MoesplitError, Overloaded
from moesplit.net.address import Address
from moesplit.net.grpc_server import reporting
from moesplit.v1 import experts_pb2
from moesplit.v1 import source_pb2 as pb
from moesplit.v1.source_pb2_grpc import SourceServicer
from moesplit.weights.expert_bytes import length_of

MAX_READ_BYTES = 4 << 20
MAX_HOPS = 8
_READS_AT_ONCE = 8  # which leaves threads for heartbeats

# Both take the count of hops so far, last.
Read: TypeAlias = Callable[[experts_pb2.ExpertLayer, int | None, range, int], bytes]
Join: TypeAlias = Callable[[Address, str, int], None]


def _check_hops(hops: int) -> None:
    if hops > MAX_HOPS:
        raise InvalidRequest(
            f"over {MAX_HOPS} nodes lie on the way to the file; check their --from"
        )


def _reachable(text: str, peer: str) -> Address:
    """`peer` is the caller, as grpcio writes it."""
    try:
        address = Address.parse(text)
    except MoesplitError as error:
        raise InvalidRequest(str(error)[:300]) from None
    kind, _, place = unquote(peer).partition(":")
    caller = Address.parse(place) if kind in ("ipv4", "ipv6") else Address.parse(":1")
    if address.is_loopback and not caller.is_on_this_host():
        raise InvalidRequest(
            f"{address} cannot be reached from here; give the node another --listen"
        )
    return Address(caller.host, address.port) if address.is_wildcard else address


class SourceService(SourceServicer):
    def __init__(
        self,
        architecture: str,
        layers: Sequence[experts_pb2.ExpertLayer],
        read: Read,
        join: Join,
        is_busy: Callable[[], bool],
    ) -> None:
        self._manifest = pb.GetManifestResponse(architecture=architecture, layers=layers)
        self._layers = {layer.layer: layer for layer in layers}
        self._read = read
        self._join = join
        self._is_busy = is_busy
        self._readers = threading.Semaphore(_READS_AT_ONCE)

    def GetManifest(
        self, request: pb.GetManifestRequest, context: grpc.ServicerContext
    ) -> pb.GetManifestResponse:
        return self._manifest

    def ReadWeights(
        self, request: pb.ReadWeightsRequest, context: grpc.ServicerContext
    ) -> pb.ReadWeightsResponse:
        with reporting(context):
            expert = request.expert if request.HasField("expert") else None
            span = range(request.offset, request.offset + request.length)
            _check_hops(request.hops)
            self._check(request.layer, expert, span)
            if not self._readers.acquire(blocking=False):
                raise Overloaded(f"the source is already serving {_READS_AT_ONCE} reads")
            try:
                data = self._read(request.layer, expert, span, request.hops)
            finally:
                self._readers.release()
            return pb.ReadWeightsResponse(
                data=data, checksum=zlib.crc32(data), busy=self._is_busy()
            )

    def Join(self, request: pb.JoinRequest, context: grpc.ServicerContext) -> pb.JoinResponse:
        with reporting(context):
            _check_hops(request.hops)
            self._join(
                _reachable(request.address, context.peer()), request.instance_id, request.hops
            )
            return pb.JoinResponse()

    def _check(self, layer: experts_pb2.ExpertLayer, expert: int | None, span: range) -> None:
        if self._layers.get(layer.layer) != layer:
            raise InvalidRequest(f"the source has other weights in layer {layer.layer}, or none")
        if expert is not None and expert >= layer.expert_count:
            raise InvalidRequest(f"expert {expert} does not exist")
        length = length_of(layer, expert)
        if not (0 < len(span) <= MAX_READ_BYTES and span.stop <= length):
            raise InvalidRequest(f"a read takes 1 to {MAX_READ_BYTES} of these {length} bytes")
