"""Which nodes a fleet accepts: those of its model, each listed once."""

from pathlib import Path

import pytest

from moesplit import InferenceClient, MoesplitError, Unavailable
from moesplit.net.address import Address
from tests.support.fleets import (
    NATIVE,
    PROMPT,
    connected,
)
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.services import run, wait_until


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [({"seed": 1}, "0-2")],
            "other weights than this service: its router hash differs in layer 0",
        ),
        long([({"family": "qwen3moe"}, "0-2")], "its expert width differs"),
        long([({}, "0-2"), ({"kind": "Q8_0"}, "2-2")], "have other weights in layer 2"),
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


@pytest.mark.full
def test_a_node_that_returns_with_other_weights_stays_out(services, tiny, tiny_model):
    node = services.expert(tiny.gguf)
    attention = services.attention(tiny.gguf, [node], *NATIVE, "--recovery-wait", 0)
    node.process.kill()
    node.process.wait()

    services.expert(tiny_model(seed=1).gguf, listen=node.address)

    attention.wait_for_log("has other weights")
    with (
        InferenceClient(attention.address) as client,
        pytest.raises(Unavailable, match="other weights"),
    ):
        complete(client, PROMPT)


@pytest.mark.full
def test_all_nodes_can_move_to_another_quantisation(services, tiny, tiny_model):
    nodes = [services.expert(tiny.gguf) for _ in range(2)]
    attention = services.attention(tiny.gguf, nodes, *NATIVE)
    for node in nodes:
        node.process.kill()
    with InferenceClient(attention.address) as client:
        wait_until(lambda: all("is down" in node.problem for node in client.status().nodes))

    for node in nodes:
        services.expert(tiny_model(kind="Q8_0").gguf, listen=node.address)

    with InferenceClient(attention.address) as client:
        wait_until(client.is_serving, timeout_s=20)
        assert len(complete(client, PROMPT, max_tokens=3).ids) == 3


def test_one_node_under_two_addresses_is_refused(services, tiny):
    node = services.expert(tiny.gguf)
    alias = Path(services.folder) / "alias.sock"
    alias.symlink_to(Address.parse(node.address).path)

    with (
        pytest.raises(MoesplitError, match="are the same expert node"),
        connected(tiny.gguf, [node, f"unix:{alias}"]),
    ):
        pass
