"""The ways in which a thin connection or call fails. Native code raises them too."""


class ProtocolError(ConnectionError):
    """The peer broke the rules of HTTP/2."""


class CallError(ConnectionError):
    """The call ended with this gRPC status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
