"""Names for the Exchange call of experts.proto. kernels/net/messages.h codes its messages."""

from moesplit import _kernels
from moesplit.errors import InvalidRequest, MoesplitError, Overloaded, Unavailable
from moesplit.v1 import experts_pb2 as pb

METHOD = "/moesplit.v1.Experts/Exchange"
F32, F64, BF16, INT8_BLOCKS = map(
    int, (pb.D_TYPE_F32, pb.D_TYPE_F64, pb.D_TYPE_BF16, pb.D_TYPE_INT8_BLOCKS)
)

_ERRORS: dict[int, type[MoesplitError]] = {
    pb.ExchangeError.KIND_OUT_OF_MEMORY: Overloaded,
    pb.ExchangeError.KIND_UNREADABLE: Unavailable,
}


def sums_of(response: bytes, sum_bytes: int) -> bytes:
    """They must be of this size. Raises the node's error."""
    try:
        error, sums = _kernels.decode_response(response, sum_bytes)
    except ValueError as problem:
        raise MoesplitError(str(problem)) from None
    if error:
        kind, message = error
        raise _ERRORS.get(kind, InvalidRequest)(message)
    return sums
