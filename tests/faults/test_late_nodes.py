"""Nodes whose exchanges are late, and what the fleet says about its memory and its list."""

import threading
from contextlib import closing

import pytest

from attention_service.fleet import node as node_module
from attention_service.fleet.membership import Membership
from moesplit import InferenceClient
from tests.support.fleets import NATIVE, Work, before_loads, connected, memory_for, settled
from tests.support.marks import long
from tests.support.relay import relay_stream
from tests.support.services import wait_until


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(node_module, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(node_module, "IDLE_TIMEOUT_S", 0.5)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("late", [1, long(0), long(2)])
def test_only_the_late_node_is_blamed(late, services, tiny, rng):
    """It trickles for longer than the others' deadline, and then stops."""
    nodes = services.experts(tiny.gguf, [], [], [])
    with closing(relay_stream(nodes[late])) as relay, connected(tiny.gguf, nodes) as fleet:
        work = Work(fleet, rng)
        relay.reply_bytes = 256
        relay.delay_s = 0.1
        threading.Timer(1, relay.is_open.clear).start()
        threading.Timer(3, relay.is_open.set).start()
        threading.Timer(3, setattr, [relay, "delay_s", 0]).start()

        work.check()

        wait_until(lambda: fleet.nodes[late].losses)
        assert [index for index, node in enumerate(fleet.nodes) if node.losses] == [late]


@pytest.mark.full
@pytest.mark.usefixtures("impatient")
def test_a_reply_that_trickles_in_is_waited_for(services, tiny, rng, monkeypatch):
    monkeypatch.setattr(node_module, "IDLE_TIMEOUT_S", 1)
    nodes = services.experts(tiny.gguf, [], [])
    with closing(relay_stream(nodes[0])) as relay, connected(tiny.gguf, nodes) as fleet:
        work = Work(fleet, rng, tokens=4000, top_k=6)
        relay.delay_s = 0.03  # a reply has three frames, which then take half a second each
        threading.Timer(2.5, setattr, [relay, "delay_s", 0]).start()

        work.check()

        assert [node.losses for node in fleet.nodes] == [0, 0]


@pytest.mark.full
def test_nodes_that_come_and_go_raise_no_alarm_about_memory(services, tiny, tmp_path):
    slowly = before_loads("loader._BATCH_BYTES = 1; time.sleep(0.03)")
    nodes = [services.expert(tiny.gguf, "--threads", 1, wrapper=slowly) for _ in range(3)]
    listing = tmp_path / "nodes"
    listing.write_text(nodes[0].address)
    attention = services.attention(tiny.gguf, [f"@{listing}"], *NATIVE)

    with InferenceClient(attention.address) as client:
        listing.write_text(",".join(node.address for node in nodes))
        settled(client, 3)
        nodes[0].process.terminate()
        nodes[0].process.wait()
        settled(client, 2)
        nodes[1].process.kill()
        settled(client, 1)

    assert "degraded" not in attention.log


@pytest.mark.full
def test_the_end_of_a_true_alarm_is_logged(services, tiny):
    small = services.expert(tiny.gguf, *memory_for(8))
    large = services.expert(tiny.gguf)
    attention = services.attention(tiny.gguf, [small, large], *NATIVE)

    large.process.kill()
    attention.wait_for_log("degraded: the nodes lack")
    services.expert(tiny.gguf, listen=large.address)

    attention.wait_for_log("no longer degraded")
    with InferenceClient(attention.address) as client:
        assert client.status().missing_bytes == 0


@pytest.mark.parametrize("left", ["", "\n", "\ufeff \r\n", "# the nodes\n"])
def test_a_list_that_is_emptied_keeps_its_nodes(left, tmp_path, caplog):
    listing = tmp_path / "nodes"
    listing.write_text("127.0.0.1:1\n")
    membership = Membership([f"@{listing}"])
    before = membership.addresses()

    listing.write_text(left)
    assert membership.addresses() == membership.addresses() == before != []
    assert caplog.text.count("is empty of addresses") == 1

    listing.write_text("127.0.0.1:2\n")
    assert [address.port for address in membership.addresses()] == [2]
