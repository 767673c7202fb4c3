"""A node's life, as a fleet sees it."""

import pytest

from attention_service.fleet.node_state import NodeState
from tests.support.fleets import connected
from tests.support.services import wait_until


def test_a_node_is_connected_then_down_then_refused_and_at_last_closed(services, tiny, tiny_model):
    process = services.expert(tiny.gguf)
    with connected(tiny.gguf, [process]) as fleet:
        [node] = fleet.nodes
        assert (node.state, node.losses) == (NodeState.CONNECTED, 0)

        process.process.kill()
        process.process.wait()
        wait_until(lambda: node.state is NodeState.DOWN)
        assert (node.link, node.refusal) == (None, None)

        services.expert(tiny_model(seed=1).gguf, listen=process.address)
        wait_until(lambda: node.state is NodeState.REFUSED)
        assert "other weights" in str(node.refusal)

    wait_until(lambda: node.state is NodeState.CLOSED)
    assert node.losses == 1


@pytest.mark.full
def test_a_node_that_drains_is_released_and_a_new_one_may_take_its_address(services, tiny):
    processes = services.experts(tiny.gguf, [], [])
    with connected(tiny.gguf, processes) as fleet:
        leaving, staying = fleet.nodes

        processes[0].process.terminate()

        assert processes[0].process.wait(30) == 0
        wait_until(lambda: leaving.link is None)
        assert (leaving.state, leaving.losses) == (NodeState.RELEASED, 0)
        assert staying.resident.all()

        services.expert(tiny.gguf, listen=processes[0].address)
        wait_until(lambda: leaving.state is NodeState.CONNECTED and leaving.resident.any())
        assert not leaving.leaving
