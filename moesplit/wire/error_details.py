"""An error with its typed details, as GenerateMany's events and Generate's trailers carry it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from moesplit.errors import ContextOverflow, MoesplitError, UnenforceableConstraint, from_status
from moesplit.v1 import inference_pb2 as pb

_TRAILER = "moesplit-error-details-bin"


def _details_of(error: MoesplitError) -> pb.ErrorDetails | None:
    if isinstance(error, ContextOverflow):
        counts = pb.ErrorDetails.ContextOverflow(
            prompt_tokens=error.prompt_tokens, context_tokens=error.context_tokens
        )
        return pb.ErrorDetails(context_overflow=counts)
    if isinstance(error, UnenforceableConstraint):
        return pb.ErrorDetails(unenforceable_constraint=pb.ErrorDetails.UnenforceableConstraint())
    return None


def _error_of(code: int, message: str, details: pb.ErrorDetails) -> MoesplitError:
    if details.HasField("context_overflow"):
        counts = details.context_overflow
        return ContextOverflow(
            message, prompt_tokens=counts.prompt_tokens, context_tokens=counts.context_tokens
        )
    if details.HasField("unenforceable_constraint"):
        return UnenforceableConstraint(message)
    return from_status(code, message)


def to_failure(error: MoesplitError) -> pb.GenerateManyResponse.Failure:
    return pb.GenerateManyResponse.Failure(
        code=error.code, message=str(error), details=_details_of(error)
    )


def from_failure(failure: pb.GenerateManyResponse.Failure) -> MoesplitError:
    return _error_of(failure.code, failure.message, failure.details)


def to_trailers(error: MoesplitError) -> tuple[tuple[str, bytes], ...]:
    details = _details_of(error)
    return () if details is None else ((_TRAILER, details.SerializeToString()),)


def from_trailers(code: int, message: str, trailers: Iterable[tuple[str, Any]]) -> MoesplitError:
    details = pb.ErrorDetails()
    with suppress(DecodeError):  # the status stands without them
        details = pb.ErrorDetails.FromString(next((v for k, v in trailers if k == _TRAILER), b""))
    return _error_of(code, message, details)
