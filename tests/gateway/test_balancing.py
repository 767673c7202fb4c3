"""The gateway before attention services that come and go."""

import select
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import grpc
import openai
import pytest

from moesplit.net.address import Address
from tests.support.gateway.rest import MESSAGES, SEEDED, connect
from tests.support.gateway.scripted import scripted
from tests.support.services import health, wait_until


def test_a_conversation_stays_with_one_of_several_services_and_a_dead_one_is_skipped(services):
    with scripted(services, ["a"]) as first, scripted(services, ["b"]) as second:
        api = connect(services.gateway(f"{first.address},{second.address}").address)

        def answers(*later):
            openings = [{"role": "user", "content": f"topic {i}"} for i in range(24)]
            replies = [
                api.chat.completions.create(model="", messages=[m, *later]) for m in openings
            ]
            return "".join(reply.choices[0].message.content for reply in replies)

        before = wait_until(
            lambda: set(spread := answers()) == {"a", "b"} and answers() == spread and spread
        )
        assert answers({"role": "assistant", "content": "x"}, MESSAGES[1]) == before
        first.server.stop(0).wait()
        assert answers() == "b" * 24


@pytest.mark.full
def test_a_full_service_is_skipped(services):
    with scripted(services, ["a"]) as full, scripted(services, ["b"]) as free:
        full.failure = {"code": grpc.StatusCode.RESOURCE_EXHAUSTED.value[0], "message": "full"}
        api = connect(services.gateway(f"{full.address},{free.address}").address)

        def has_asked_the_full_one():
            opening = {"role": "user", "content": f"topic {len(free.requests)}"}
            reply = api.chat.completions.create(model="", messages=[opening])
            assert reply.choices[0].message.content == "b"
            return full.requests

        wait_until(has_asked_the_full_one)


@pytest.mark.full
def test_the_gateway_is_healthy_while_any_service_is(services):
    with scripted(services, ["a"]) as service:
        url = services.gateway(f"{services.socket()},{service.address}").address

        wait_until(lambda: health(url) == 200)
    wait_until(lambda: health(url) == 503)


@pytest.mark.full
def test_requests_on_a_frozen_service_fail(services, tiny):
    node = services.expert(tiny.gguf)
    attention = services.attention(tiny.gguf, [node], "--device", "cpu")
    url = services.gateway(attention.address).address
    ask = partial(connect(url).completions.create, prompt="the", timeout=50, **SEEDED)
    ask()

    attention.process.send_signal(signal.SIGSTOP)

    with pytest.raises(openai.InternalServerError, match="stopped answering"):
        ask()


@pytest.mark.full
def test_a_gateway_that_stops_during_a_health_check_answers_it(services):
    address = Address.parse(services.socket())
    gateway = services.gateway(address)
    with address.listen() as silent, ThreadPoolExecutor(1) as pool:
        while not select.select([silent], [], [], 0.1)[0]:
            health(gateway.address)  # until its channel is stuck on the silent listener
        checked = pool.submit(health, gateway.address)
        wait([checked], timeout=0.5)

        gateway.process.terminate()

        assert checked.result() == 503
    assert gateway.process.wait(30) == 0


@pytest.mark.full
def test_the_gateway_follows_an_attention_service_that_restarts(services, tiny):
    node = services.expert(tiny.gguf)
    attention = services.attention(tiny.gguf, [node], "--device", "cpu")
    url = services.gateway(attention.address).address
    ask = partial(connect(url).completions.create, prompt="the", **SEEDED)
    expected = ask().choices
    attention.process.kill()
    attention.process.wait()
    with pytest.raises(openai.InternalServerError, match="503"):
        ask()

    services.attention(tiny.gguf, [node], "--device", "cpu", listen=attention.address)

    wait_until(lambda: health(url) == 200)
    assert ask().choices == expected
