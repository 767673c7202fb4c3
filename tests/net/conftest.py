from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from moesplit import Security
from moesplit.net.address import Address
from moesplit.net.connection_limiter import ConnectionLimiter
from moesplit.net.http2 import calls as thin
from moesplit.net.sockets import accepting
from tests.support.thin_ends import METHOD, reverse


@pytest.fixture(params=["tcp", "unix"])
def address(request, services):
    return Address.parse("127.0.0.1:0" if request.param == "tcp" else services.socket())


@pytest.fixture
def security(request, certificates):
    return certificates.mutual() if getattr(request, "param", False) else Security()


@pytest.fixture
def thin_server(address, security):
    service = thin.Service(METHOD, reverse, security, security.server_context(address))

    def serve(sock, permit):
        thin.serve_connection(sock, service, permit)

    with address.listen() as listener, accepting(listener, ConnectionLimiter(8, 1 << 30), serve):
        yield address.bound_to(listener)


@pytest.fixture
def grpcio_server(address, security):
    def handle(messages, context):
        for message in messages:
            if message == b"fail":
                context.abort(grpc.StatusCode.NOT_FOUND, "nö such 100%")
            yield message[::-1]

    server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.max_receive_message_length", -1)])
    methods = {"Reverse": grpc.stream_stream_rpc_method_handler(handle)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", methods)])
    address = address.claim()
    if credentials := security.server_credentials(address):
        server.add_secure_port(str(address), credentials)
    else:
        server.add_insecure_port(str(address))
    server.start()
    yield address
    server.stop(0)
