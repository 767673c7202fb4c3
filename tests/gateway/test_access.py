"""Who may call the REST API."""

import httpx
import openai
import pytest

from tests.support.gateway.rest import connect
from tests.support.services import health, run, wait_until


def test_keys_hosts_and_origins_guard_the_api(server, services):
    flags = (
        "--api-key",
        "sesame,barley",
        "--cors-origins",
        "https://ui.test/",
        "--allowed-hosts",
        "proxy.test",
    )
    url, key = services.gateway(server.grpc, *flags).address, {"x-api-key": "barley"}

    def ask(headers, method="GET", path="/v1/models", url=url):
        return httpx.request(method, url + path, headers=headers, trust_env=False)

    assert connect(url, "sesame").models.list().data
    with pytest.raises(openai.AuthenticationError):
        connect(url, "sesam").completions.create(model="any", prompt="a")
    wait_until(lambda: health(url) == 200)
    assert ask({}, "POST", "/v1/messages").json()["error"]["type"] == "authentication_error"
    assert ask({}, path="/tokenizer_info").status_code == 401
    assert "key is missing" in ask({}).text
    assert "key is wrong" in ask({"x-api-key": "sesam"}).text
    assert "wants an API key; give --api-key" in run("chat", "--url", url, input="").stderr
    assert "wants another" in run("chat", "--url", url, "--api-key", "sesam", input="").stderr
    for host, status in (
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("proxy.test", 200),
        ("localhost.evil.test", 403),
    ):
        assert ask(key | {"host": host}).status_code == status
    for origin, status in (
        (url, 200),
        ("https://ui.test", 200),
        ("https://evil.test", 403),
        ("null", 403),
    ):
        assert ask(key | {"origin": origin}).status_code == status
    preflight = {"origin": "https://ui.test", "access-control-request-method": "POST"}
    assert ask(preflight, "OPTIONS").headers["access-control-allow-origin"] == "https://ui.test"
    assert "access-control-allow-origin" not in ask(preflight, "OPTIONS", url=server.url).headers


def test_neither_a_name_that_ends_in_localhost_nor_an_empty_key_gets_in(server, services):
    url = services.gateway(server.grpc, "--api-key", "sesame,").address

    def status(headers):
        return httpx.get(url + "/v1/models", headers=headers, trust_env=False).status_code

    assert status({"x-api-key": "sesame", "host": "ui.localhost"}) == 200
    assert status({"x-api-key": "sesame", "host": "notlocalhost"}) == 403
    assert status({}) == 401
