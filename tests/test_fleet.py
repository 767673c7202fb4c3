"""Several nodes, wrong nodes and lost nodes."""

import signal
from contextlib import closing

import numpy as np
import pytest

from attention_service.fleet import Fleet
from attention_service.placement import place
from moesplit import InferenceClient, Unavailable
from moesplit.address import Address
from moesplit.checkpoint import Checkpoint
from moesplit.v1 import experts_pb2 as pb
from tests.support.families import HIDDEN
from tests.support.generating import complete
from tests.support.services import health, run, wait_until

PROMPT = list(range(10, 60))
NATIVE = ("--device", "cpu", "--threads", 1)


def test_experts_are_spread_evenly_over_the_nodes_that_have_their_layer():
    model = {index: pb.ExpertLayer(layer=index, expert_count=12) for index in range(2)}
    held = {"c": [0, 1], "a": [0], "b": [0, 1]}
    nodes = [
        pb.DescribeResponse(name=n, layers=[model[i] for i in layers]) for n, layers in held.items()
    ]

    owners = place(model, nodes)

    assert [np.bincount(owners[i], minlength=3).tolist() for i in range(2)] == [
        [4, 4, 4],
        [6, 0, 6],
    ]
    assert (place(model, nodes[::-1])[0] == 2 - owners[0]).all()  # whatever the order of --experts


def test_three_nodes_give_the_same_bits_as_one_and_each_is_needed(server, services, tiny):
    nodes = [
        services.expert(tiny.gguf, "--threads", 1),
        services.expert(tiny.gguf, "--threads", 3, listen="127.0.0.1:0"),
        services.expert(tiny.gguf, "--threads", 1, "--layers", "1-2"),
    ]
    expected = complete(server.client, PROMPT, max_tokens=60).tokens

    with InferenceClient(services.attention(tiny.gguf, nodes, *NATIVE).address) as client:
        assert complete(client, PROMPT, max_tokens=60).tokens == expected
        for node in nodes[::2]:
            node.process.kill()
            node.process.wait()
            with pytest.raises(Unavailable, match=node.address):
                complete(client, PROMPT, max_tokens=60)
            services.expert(tiny.gguf, "--threads", 1, listen=node.address)
            wait_until(client.is_serving)
            assert complete(client, PROMPT, max_tokens=60).tokens == expected


def test_a_frozen_node_gives_an_error_and_service_resumes(services, tiny):
    node = services.expert(tiny.gguf)
    attention = services.attention(tiny.gguf, [node], *NATIVE)
    url = services.gateway(attention.address).address

    with InferenceClient(attention.address) as client:
        expected = complete(client, PROMPT, max_tokens=5).tokens
        node.process.send_signal(signal.SIGSTOP)
        with pytest.raises(Unavailable, match="does not answer its health check"):
            complete(client, PROMPT, max_tokens=5)
        wait_until(lambda: health(url) == 503)
        node.process.send_signal(signal.SIGCONT)
        wait_until(lambda: health(url) == 200)
        assert complete(client, PROMPT, max_tokens=5).tokens == expected


def test_services_start_in_any_order(services, tiny):
    node_address, attention_address = (
        f"unix:{services.folder}/node",
        f"unix:{services.folder}/front",
    )
    url = services.gateway(attention_address).address
    assert health(url) == 503
    services.attention(tiny.gguf, [node_address], *NATIVE, listen=attention_address, wait=False)
    assert health(url) == 503
    with (
        InferenceClient(attention_address) as client,
        pytest.raises(Unavailable, match="not connected"),
    ):
        complete(client, PROMPT)

    services.expert(tiny.gguf, listen=node_address)

    wait_until(lambda: health(url) == 200)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [({"seed": 1}, "0-2")],
            "other weights than this service: its router hash differs in layer 0",
        ),
        ([({"family": "qwen3moe"}, "0-2")], "its expert width differs"),
        ([({}, "0-2"), ({"kind": "Q8_0"}, "2-2")], "have other weights in layer 2"),
        ([({}, "0-1")], "no expert node has layer 2"),
    ],
)
def test_nodes_that_do_not_make_up_the_model_are_refused(
    nodes, message, services, tiny, tiny_model
):
    started = [
        services.expert(tiny_model(**model).gguf, "--layers", layers) for model, layers in nodes
    ]
    experts = ",".join(node.address for node in started)

    result = run(
        "attention", tiny.gguf, "--listen", services.socket(), "--experts", experts, *NATIVE
    )

    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr


def test_a_node_that_returns_with_other_weights_stays_out(services, tiny, tiny_model):
    node = services.expert(tiny.gguf)
    attention = services.attention(tiny.gguf, [node], *NATIVE)
    node.process.kill()
    node.process.wait()

    services.expert(tiny_model(seed=1).gguf, listen=node.address)

    attention.wait_for_log("has other weights")
    with (
        InferenceClient(attention.address) as client,
        pytest.raises(Unavailable, match="other weights"),
    ):
        complete(client, PROMPT)


def test_all_nodes_can_move_to_another_quantisation(services, tiny, tiny_model):
    nodes = [services.expert(tiny.gguf) for _ in range(2)]
    attention = services.attention(tiny.gguf, nodes, *NATIVE)
    for node in nodes:
        node.process.kill()
        attention.wait_for_log(f"{node.address} closed its connection")

    for node in nodes:
        services.expert(tiny_model(kind="Q8_0").gguf, listen=node.address)

    with InferenceClient(attention.address) as client:
        wait_until(client.is_serving, timeout_s=20)
        assert len(complete(client, PROMPT, max_tokens=3).ids) == 3


def test_an_exchange_that_a_healthy_node_never_answers_is_given_up(services, tiny, monkeypatch):
    monkeypatch.setattr("attention_service.node.EXCHANGE_TIMEOUT_S", 0.2)
    with closing(
        Fleet(Checkpoint(tiny.gguf), [Address.parse(services.expert(tiny.gguf).address)])
    ) as fleet:
        fleet.connect()
        fleet.nodes[0]._call.send = lambda parts: None  # as if the network had swallowed it
        hidden = np.ones((1, HIDDEN), np.float32)
        fleet.send(0, hidden, np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))

        with pytest.raises(Unavailable, match="left an exchange unanswered"):
            fleet.collect(hidden)
