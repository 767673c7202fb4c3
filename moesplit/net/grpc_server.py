"""A grpcio server with health, reflection, TLS, the token, and limits on its peers."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moesplit.errors import MoesplitError
from moesplit.net.address import Address
from moesplit.net.admission import MAX_WAITING_CALLS, MAX_WATCHERS, AdmissionInterceptor
from moesplit.net.connection_limiter import ConnectionLimiter, connection_limit
from moesplit.net.security import Security
from moesplit.v1 import source_pb2

_SOURCE = source_pb2.DESCRIPTOR.services_by_name["Source"].full_name  # both kinds offer it
_SPARE_THREADS = 32  # for short calls, such as health checks
STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}


class Server:
    """It starts unhealthy."""

    def __init__(
        self,
        addresses: Sequence[Address],
        service: str,
        security: Security,
        max_calls: int,
        max_message_bytes: int,
        max_slow_calls: int | None = None,
        self_limited: Mapping[str, ConnectionLimiter] | None = None,
        idle_s: int = 3,
    ) -> None:
        """Claim the addresses first: grpcio gives no cause, and would take over a unix socket."""
        self._admission = AdmissionInterceptor(security, max_slow_calls, self_limited or {})
        self._service = service
        max_calls += MAX_WAITING_CALLS + MAX_WATCHERS + _SPARE_THREADS
        self.grpc = grpc.server(
            ThreadPoolExecutor(max_calls, thread_name_prefix="grpc"),
            interceptors=[self._admission],
            options=[
                ("grpc.so_reuseport", 0),
                # Or each connection that has once sent fast keeps megabytes.
                ("grpc.experimental.tcp_max_read_buffer_size", 256 << 10),
                ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
                ("grpc.max_receive_message_length", max_message_bytes),
                # grpcio turns newcomers away at this, and lets us close no connection. So one
                # without a call soon goes; its client reconnects unseen.
                ("grpc.max_allowed_incoming_connections", connection_limit()),
                ("grpc.server_handshake_timeout_ms", 5_000),
                ("grpc.max_connection_idle_ms", 1000 * idle_s),
            ],
            maximum_concurrent_rpcs=max_calls,
        )
        self._health = health.HealthServicer(experimental_non_blocking=False)
        self._healthy = True
        self.set_healthy(False)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [service, _SOURCE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        for address in addresses:
            security.warn_if_open(address)
            try:
                if credentials := security.server_credentials(address):
                    self.grpc.add_secure_port(str(address), credentials)
                else:
                    self.grpc.add_insecure_port(str(address))
            except RuntimeError:
                raise MoesplitError(f"cannot listen on {address}") from None

    def set_healthy(self, healthy: bool) -> None:
        states = health_pb2.HealthCheckResponse
        if healthy != self._healthy:  # watchers would hear of it even if nothing changed
            self._healthy = healthy
            for name in ("", self._service):
                self._health.set(name, states.SERVING if healthy else states.NOT_SERVING)

    @contextmanager
    def running(self) -> Iterator[None]:
        stopped = threading.Event()
        threading.Thread(target=self._admission.sweep_until, args=[stopped], daemon=True).start()
        self.grpc.start()
        try:
            yield
        finally:
            stopped.set()
            self.grpc.stop(grace=0).wait()


@contextmanager
def reporting(context: grpc.ServicerContext) -> Iterator[None]:
    """Ends a handler's call with the status of a MoesplitError raised inside."""
    try:
        yield
    except MoesplitError as error:
        context.abort(STATUS_CODES[error.code], str(error))
