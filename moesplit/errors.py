"""Failures whose message is meant for the user, and the gRPC status code of each."""


class MoesplitError(Exception):
    """The base of all that moesplit raises on purpose."""

    code = 13  # INTERNAL


class Cancelled(MoesplitError):
    code = 1  # CANCELLED


class InvalidRequest(MoesplitError):
    """The request is wrong, and would fail again."""

    code = 3  # INVALID_ARGUMENT


class UnenforceableConstraint(InvalidRequest):
    """The answer cannot be held to this schema, regex or grammar."""


class Overloaded(MoesplitError):
    """A limit on requests or memory was reached."""

    code = 8  # RESOURCE_EXHAUSTED


class ContextOverflow(InvalidRequest):
    """The prompt leaves no room in the context. The counts are 0 if the server gave none."""

    code = 11  # OUT_OF_RANGE

    def __init__(self, *args: object, prompt_tokens: int = 0, context_tokens: int = 0) -> None:
        super().__init__(*args)
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens


class Unavailable(MoesplitError):
    """A service cannot be reached, or lacks one that it needs."""

    code = 14  # UNAVAILABLE


class Uncovered(Unavailable):
    """Some expert has no node at the moment. The step can be run again when it has."""


class Unauthenticated(MoesplitError):
    """The server wants a token, or another one."""

    code = 16  # UNAUTHENTICATED


_DEADLINE_EXCEEDED = 4
_BY_CODE: dict[int, type[MoesplitError]] = {
    kind.code: kind
    for kind in (
        Cancelled,
        InvalidRequest,
        Overloaded,
        ContextOverflow,
        Unavailable,
        Unauthenticated,
    )
} | {_DEADLINE_EXCEEDED: Unavailable}


def from_status(code: int, message: str) -> MoesplitError:
    return _BY_CODE.get(code, MoesplitError)(message)
