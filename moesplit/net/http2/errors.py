"""The ways in which a thin connection or call fails. Native code raises them too."""

from moesplit.net.http2.frames import PROTOCOL_ERROR


class ProtocolError(ConnectionError):
    """The peer broke the rules of HTTP/2. `code` is for the GOAWAY frame."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


class CallError(ConnectionError):
    """The call ended with this gRPC status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
