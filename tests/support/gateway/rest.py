"""What the tests of the REST API share."""

import json
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import openai

MESSAGES = [{"role": "system", "content": "the mat"}, {"role": "user", "content": "the cat"}]
SEEDED = {"model": "any", "seed": 1, "extra_body": {"ignore_eos": True}}


def connect(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def post(url, route, body, **options):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return httpx.post(f"{url}{route}", content=content, trust_env=False, timeout=90, **options)


def raw_connection(url, sent=b""):
    parts = urlsplit(url)
    connection = socket.create_connection((parts.hostname, parts.port), timeout=30)
    connection.sendall(sent)
    return connection


def head_for(route, length):
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def read_to_end(connection):
    received = b""
    with connection, suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            received += data
    return received
