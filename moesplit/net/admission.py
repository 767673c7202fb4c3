"""Which calls a grpcio server takes: the token, and limits on calls that only hold a thread.

grpcio gathers a whole message before it shows any of it. So a call that waits for its request may
hold as much as the largest message, and one that has sent nothing looks the same as one that lacks
a single byte.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import grpc

from moesplit.net.connection_limiter import SLOW_S, ConnectionLimiter
from moesplit.net.security import WRONG_TOKEN, Security

MAX_WAITING_CALLS = 32  # with fewer, a burst of good calls would displace its own
MAX_WATCHERS = 32  # of health, or by reflection
REQUEST_TIMEOUT_S = 10.0


def _refuse(requests: object, context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)


def _trim_heap() -> None:
    """glibc keeps what a cancelled call frees, in an arena that the next call may not use."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(ctypes.c_size_t(0))


class AdmissionInterceptor(grpc.ServerInterceptor):
    def __init__(
        self,
        security: Security,
        max_slow_calls: int | None,
        self_limited: Mapping[str, ConnectionLimiter],
    ) -> None:
        """The handlers of the methods in `self_limited` take a permit before their first read."""
        self._security = security
        self._self_limited = self_limited
        self._waiting = ConnectionLimiter(MAX_WAITING_CALLS, max_slow=max_slow_calls)
        self._watchers = ConnectionLimiter(MAX_WATCHERS)

    def sweep_until(self, stopped: threading.Event) -> None:
        limiters = [self._waiting, *self._self_limited.values()]
        last_round = round_before = 0
        while not stopped.wait(SLOW_S / 2):
            self._waiting.sweep()
            evictions = sum(limiter.evictions for limiter in limiters)
            if evictions != round_before:  # a call's memory may be free only by the next round
                _trim_heap()
            round_before = last_round
            last_round = evictions

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        authorization = dict(details.invocation_metadata).get("authorization")
        if not self._security.accepts(str(authorization)):
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = continuation(details)
        if handler is None or details.method in self._self_limited:
            return handler
        # Every call is taken as a stream of requests, or grpcio would wait for the first unseen.
        coding = handler.request_deserializer, handler.response_serializer
        if not handler.response_streaming:
            return grpc.stream_unary_rpc_method_handler(partial(self._answer, handler), *coding)
        is_watcher = details.method.startswith("/grpc.")
        stream = partial(self._stream, handler, is_watcher)
        return grpc.stream_stream_rpc_method_handler(stream, *coding)

    def _receive(self, handler: Any, requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        """None at the end of a stream of requests, whose client may also take its time."""
        timeout_s = None if handler.request_streaming else REQUEST_TIMEOUT_S
        with self._waiting.acquire(context.cancel, timeout_s):
            request = next(requests, None)
        if request is None and not handler.request_streaming:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
        return request

    def _answer(self, handler: Any, requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        return handler.unary_unary(self._receive(handler, requests, context), context)

    def _stream(
        self, handler: Any, is_watcher: bool, requests: Iterator[Any], context: grpc.ServicerContext
    ) -> Iterator[Any]:
        if is_watcher:
            context.add_callback(self._watchers.acquire(context.cancel).release)
        receive = partial(self._receive, handler, requests, context)
        first = receive()
        if not handler.request_streaming:
            yield from handler.unary_stream(first, context)
        elif first is not None:
            rest = iter(receive, None) if is_watcher else requests  # reflection waits for each
            yield from handler.stream_stream(chain([first], rest), context)
