"""The Exchange messages of experts.proto, encoded and decoded without copying their tensors.

Protobuf objects would copy megabytes into fresh memory several times for each layer of a prefill.
"""

import struct
from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from moesplit._kernels import MAX_STRIPS, protobuf_fields
from moesplit.arrays import Bytes
from moesplit.errors import InvalidRequest, MoesplitError, Overloaded, Unavailable
from moesplit.v1 import experts_pb2 as pb

METHOD = "/moesplit.v1.Experts/Exchange"
DTYPES = F32, F64, BF16, INT8_BLOCKS = tuple(
    map(int, (pb.D_TYPE_F32, pb.D_TYPE_F64, pb.D_TYPE_BF16, pb.D_TYPE_INT8_BLOCKS))
)

_VARINT, _FIXED64, _BYTES = 0, 1, 2
# A key is a field's number and its wire type.
_LAYER, _TOP_K, _DTYPE, _SUM_DTYPE, _STRIP, _STRIPS = (n << 3 | _VARINT for n in (1, 2, 3, 4, 8, 9))
_EXPERT_IDS, _WEIGHTS, _HIDDEN = (number << 3 | _BYTES for number in (5, 6, 7))
_ERROR, _COMPUTE_NS, _SUMS = 1 << 3 | _BYTES, 2 << 3 | _FIXED64, 3 << 3 | _BYTES
_COMPUTE_FIELD = struct.Struct("<BQ")
_ERRORS: dict[int, type[MoesplitError]] = {
    pb.ExchangeError.KIND_OUT_OF_MEMORY: Overloaded,
    pb.ExchangeError.KIND_UNREADABLE: Unavailable,
}


class Request(NamedTuple):
    layer: int
    top_k: int
    expert_ids: Bytes
    weights: Bytes
    hidden: Bytes
    dtype: int = F32
    sum_dtype: int = F32
    strip: int = 0
    strips: int = 1


@lru_cache(maxsize=4096)
def _keyed(*keys_and_values: int) -> bytes:
    """Varints one after another: a key, then its value or the length of its bytes."""
    encoded = bytearray()
    for value in keys_and_values:
        while value > 127:
            encoded.append(value & 127 | 128)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def _fields(message: memoryview) -> dict[int, Any]:
    """uint32 numbers and views by key. Fields come in any order, and the last of a key counts."""
    try:
        return protobuf_fields(message)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def encode_request(request: Request) -> tuple[Bytes, ...]:
    layer, top_k, ids, weights, hidden, dtype, sum_dtype, strip, strips = request
    return (
        _keyed(_DTYPE, dtype, _SUM_DTYPE, sum_dtype, _STRIP, strip, _STRIPS, strips),
        _keyed(_LAYER, layer, _TOP_K, top_k, _EXPERT_IDS, len(ids)),
        ids,
        _keyed(_WEIGHTS, len(weights)),
        weights,
        _keyed(_HIDDEN, len(hidden)),
        hidden,
    )


def decode_request(message: memoryview) -> Request:
    """Native code checks the shapes."""
    get = _fields(message).get
    dtype, sum_dtype = get(_DTYPE) or F32, get(_SUM_DTYPE) or F32
    strip, strips = get(_STRIP, 0), get(_STRIPS) or 1
    if dtype not in (F32, INT8_BLOCKS):
        raise InvalidRequest(f"dtype {dtype} is not supported; send F32 or INT8_BLOCKS")
    if sum_dtype > BF16:
        raise InvalidRequest(f"sum_dtype {sum_dtype} is not supported; ask for F32, F64 or BF16")
    if not strip < strips <= MAX_STRIPS:
        raise InvalidRequest(f"there is no strip {strip} of {strips}; the most is {MAX_STRIPS}")
    return Request(
        get(_LAYER, 0),
        get(_TOP_K, 0),
        get(_EXPERT_IDS, b""),
        get(_WEIGHTS, b""),
        get(_HIDDEN, b""),
        dtype,
        sum_dtype,
        strip,
        strips,
    )


def encode_response(sums: Bytes, compute_ns: int) -> tuple[Bytes, ...]:
    return _COMPUTE_FIELD.pack(_COMPUTE_NS, compute_ns), _keyed(_SUMS, len(sums)), sums


def encode_error(kind: "pb.ExchangeError.Kind.ValueType", message: str) -> tuple[Bytes, ...]:
    error = pb.ExchangeError(kind=kind, message=message)
    return (pb.ExchangeResponse(error=error).SerializeToString(),)


def decode_response(message: memoryview, sum_bytes: int) -> tuple[memoryview, int]:
    """The sums, which must be of this size, and the compute time. Raises the node's error."""
    fields = _fields(message)
    if _ERROR in fields:
        try:
            error = pb.ExchangeError.FromString(bytes(fields[_ERROR]))
        except DecodeError:
            raise MoesplitError("the node sent an error that cannot be read") from None
        raise _ERRORS.get(error.kind, InvalidRequest)(error.message)
    sums = fields.get(_SUMS, b"")
    if len(sums) != sum_bytes:
        raise MoesplitError(f"the node sent {len(sums)} bytes of sums instead of {sum_bytes}")
    return sums, int.from_bytes(fields.get(_COMPUTE_NS, b""), "little")
