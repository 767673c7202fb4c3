"""The thin end on both sides of nginx and HAProxy."""

import subprocess
from contextlib import closing, suppress

import grpc
import pytest

from moesplit import Security
from moesplit.net import channels
from moesplit.net.address import Address
from tests.support.programs import program
from tests.support.services import wait_until
from tests.support.thin_ends import METHOD, call_to

SIZES = [0, 1, 16_380, 70_000, 9 << 20, 5]
NGINX = """
user root root; daemon off; master_process off; pid {folder}/pid; events {{}}
http {{
    access_log off; client_max_body_size 0;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen unix:{front}; http2 on; location / {{ grpc_pass grpc://unix:{back}; }} }}
}}
"""
HAPROXY = """
defaults
    mode http
    timeout connect 5s
    timeout client 1m
    timeout server 1m
listen experts
    bind {front} proto h2
    server node {back} proto h2
"""

pytestmark = pytest.mark.parametrize("address", ["unix"], indirect=True)


def listens(address):
    with suppress(OSError), address.connect(1):
        return True


@pytest.fixture(params=["nginx", "haproxy"])
def proxy(request, thin_server, services):
    folder = services.folder
    front = Address(path=f"{folder}/proxy")
    is_nginx = request.param == "nginx"
    text = NGINX if is_nginx else HAPROXY
    settings = folder / "settings"
    settings.write_text(text.format(folder=folder, front=front.path, back=thin_server.path))
    flags = ["-e", "stderr", "-p", folder, "-c"] if is_nginx else ["-db", "-f"]
    with subprocess.Popen([program(request.param), *flags, settings]) as process:
        try:
            wait_until(lambda: process.poll() is not None or listens(front))
            yield front
        finally:
            process.kill()


def test_thin_calls_pass_one_after_another(proxy, rng):
    for _ in range(3):
        with closing(call_to(proxy)) as call:
            for message in map(rng.bytes, SIZES):
                call.send(message)
                assert call.receive() == message[::-1]


def test_grpcio_gets_messages_and_statuses_through(proxy, rng):
    messages = [rng.bytes(size) for size in SIZES]

    with channels.channel(proxy, Security()) as channel:
        for _ in range(2):
            replies = channel.stream_stream(METHOD)(iter(messages), timeout=30)
            assert list(replies) == [message[::-1] for message in messages]
            with pytest.raises(grpc.RpcError, match="serves only"):
                channel.unary_unary("/test.Echo/Other")(b"", timeout=10)
