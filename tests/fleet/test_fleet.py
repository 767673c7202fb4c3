"""Nodes that join, leave, differ and share the work."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from attention_service.fleet import membership
from attention_service.fleet.node import Node
from moesplit import ExpertClient, InferenceClient, MoesplitError, Unavailable
from moesplit.host import memory_budget, system
from moesplit.net.address import Address
from moesplit.wire.exchange import BF16, INT8_BLOCKS
from tests.support.fleets import (
    EXPERT_BYTES,
    NATIVE,
    PROMPT,
    Work,
    cold_until,
    connected,
    memory_for,
    settled,
    streaming,
)
from tests.support.generating import complete, request_for
from tests.support.marks import long
from tests.support.models.blocks import relative_error
from tests.support.models.families import EXPERTS, LAYERS
from tests.support.services import Services, health, wait_until
from tests.support.spying import Spy

ALL = LAYERS * EXPERTS


@pytest.fixture
def sent(monkeypatch):
    """Every request that this process sends."""
    return Spy(monkeypatch).requests


def test_one_two_three_or_five_nodes_give_the_same_bits(server, services, tiny, tmp_path):
    nodes = services.experts(
        tiny.gguf,
        [],
        ["--threads", 3, "--listen", ":0"],
        ["--layers", "1-2"],
        ["--weight", 3],
        memory_for(2),
    )
    expected, listing = complete(server.client, PROMPT, max_tokens=60).tokens, tmp_path / "nodes"
    listing.write_text(nodes[0].address)

    with InferenceClient(services.attention(tiny.gguf, [f"@{listing}"], *NATIVE).address) as client:
        for count in (1, 2, 3, 5):
            listing.write_text("\n".join(node.address for node in nodes[:count]))
            before = settled(client, count)
            assert complete(client, PROMPT, max_tokens=60).tokens == expected
            assert all(
                a.exchanges > b.exchanges
                for a, b in zip(client.status().nodes, before.nodes, strict=True)
            )
            assert sum(node.experts_held for node in before.nodes) == ALL


@pytest.mark.full
def test_shares_follow_weights_and_the_rest_of_a_short_fleet_comes_from_disk(
    server, services, tiny
):
    nodes = services.experts(tiny.gguf, memory_for(4), memory_for(11))
    attention = services.attention(tiny.gguf, nodes, *NATIVE)

    with InferenceClient(attention.address) as client:
        status = settled(client, 2)
        assert (
            complete(client, PROMPT, max_tokens=30).tokens
            == complete(server.client, PROMPT, max_tokens=30).tokens
        )

    assert [(n.experts_held, n.held_bytes // EXPERT_BYTES) for n in status.nodes] == [
        (4, 4),
        (11, 11),
    ]
    assert (status.missing_bytes, status.cold_experts) == (9 * EXPERT_BYTES, 9)
    attention.wait_for_log("degraded: the nodes lack 648.0 KiB of memory")


def test_a_budget_beyond_the_cgroups_limit_is_lowered(monkeypatch, caplog):
    from expert_service.main import _budget

    monkeypatch.setattr(system, "memory_limit", lambda: 10 << 30)

    assert [_budget(asked, None) >> 30 for asked in (None, 4 << 30, 64 << 30)] == [9, 4, 9]
    assert "--memory is more than the 10.0 GiB" in caplog.text


@pytest.mark.full
def test_services_start_in_any_order(services, tiny):
    node_address, attention_address = (
        f"unix:{services.folder}/node",
        f"unix:{services.folder}/front",
    )
    url = services.gateway(attention_address).address
    assert health(url) == 503
    services.attention(
        tiny.gguf,
        [node_address],
        *NATIVE,
        "--recovery-wait",
        60,
        listen=attention_address,
        wait=False,
    )
    assert health(url) == 503

    with InferenceClient(attention_address) as client, ThreadPoolExecutor(1) as pool:
        early = pool.submit(complete, client, PROMPT, max_tokens=3)
        services.expert(tiny.gguf, listen=node_address)

        assert len(early.result().ids) == 3
    wait_until(lambda: health(url) == 200)


@pytest.mark.full
def test_a_new_node_gets_no_work_until_it_is_warm(services, tiny, tmp_path, rng):
    gate, listing = tmp_path / "gate", tmp_path / "nodes"
    old, new = services.expert(tiny.gguf), services.expert(tiny.gguf, wrapper=cold_until(gate))
    listing.write_text(old.address)

    with connected(tiny.gguf, [f"@{listing}"]) as fleet:
        work = Work(fleet, rng)
        listing.write_text(f"{old.address},{new.address}")
        wait_until(lambda: fleet.nodes[-1].loading and fleet.nodes[-1].link)
        work.check()
        assert fleet.nodes[1].timings.exchanges == fleet.nodes[1].losses == 0
        assert fleet.nodes[0].resident.all()  # it has handed nothing over yet

        gate.touch()
        wait_until(lambda: fleet.nodes[0].resident.sum() == ALL // 2)
        work.check()
        assert fleet.nodes[1].timings.exchanges > 0


@pytest.mark.full
def test_sigterm_hands_a_nodes_experts_over_before_it_stops(server, services, tiny):
    leaver, heir = nodes = services.experts(tiny.gguf, [], ["--metrics-listen", ":0"])
    with InferenceClient(services.attention(tiny.gguf, nodes, *NATIVE).address) as client:
        settled(client, 2)
        with streaming(client, server.client):
            leaver.process.terminate()
            assert leaver.process.wait(20) == 0

        assert [node.losses for node in client.status().nodes] == [0, 0]
    assert heir.metrics()["moesplit_expert_file_reads_total"] == 0


@pytest.mark.parametrize("which", [long("only node"), long("attention"), "serve"])
def test_sigterm_lets_a_running_request_finish(which, services, tiny):
    if which == "serve":
        target, address = services.serve(tiny.gguf, *NATIVE)
    else:
        node = services.expert(tiny.gguf)
        attention = services.attention(tiny.gguf, [node], *NATIVE)
        target, address = attention if which == "attention" else node, attention.address

    with InferenceClient(address) as client:
        responses = client.generate_many([request_for(PROMPT, max_tokens=900)] * 8)
        next(responses)
        target.process.terminate()
        if which == "serve":  # as systemd does, but late enough that two are not taken for one
            wait_until(lambda: not client.is_serving())
            for child in psutil.Process(target.process.pid).children():
                child.terminate()

        assert sum(len(response.tokens) for _, response in responses) == 8 * 900
    assert target.process.wait(20) == 0


@pytest.mark.full
def test_attention_services_share_a_fleet_and_find_it_loaded(server, services, tiny):
    nodes = services.experts(tiny.gguf, [], ["--weight", 2])
    first = services.attention(tiny.gguf, nodes, *NATIVE)
    for node in nodes:
        node.wait_for_log("holding")
    first.process.kill()
    others = [services.attention(tiny.gguf, order, *NATIVE) for order in (nodes, nodes[::-1])]

    with InferenceClient(others[0].address) as one, InferenceClient(others[1].address) as two:
        with streaming(one, server.client), streaming(two, server.client):
            pass
        assert [node.experts_held for node in settled(one, 2).nodes] == [ALL // 3, 2 * ALL // 3]
    assert [node.log.count("holding") for node in nodes] == [1, 1]  # nothing was loaded again


@pytest.mark.full
def test_a_name_with_several_addresses_is_followed(services, tiny, monkeypatch, rng):
    first = services.expert(tiny.gguf, "--name", "a", listen="127.0.0.1:0")
    port = Address.parse(first.address).port
    second = services.expert(tiny.gguf, "--name", "b", listen=f"127.0.0.2:{port}")
    hosts, look_up = ["127.0.0.1"], socket.getaddrinfo

    def answer(host, *arguments, **options):
        if not hosts:
            raise socket.gaierror("no such name")
        return [
            e
            for h in (hosts if host == "experts.test" else [host])
            for e in look_up(h, *arguments, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", answer)
    with connected(tiny.gguf, [f"experts.test:{port}"]) as fleet:
        work = Work(fleet, rng)
        hosts.append("127.0.0.2")
        wait_until(lambda: [n.resident.sum() for n in fleet.nodes] == [ALL // 2] * 2)
        hosts.pop(0)
        wait_until(lambda: [str(n.address) for n in fleet.nodes] == [second.address])
        assert fleet.nodes[0].resident.all()  # before the first was let go
        hosts.clear()
        wait_until(lambda: fleet._membership.problems)
        work.check()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_list_of_nodes_is_read_as_people_save_it(encoding, tmp_path):
    path = tmp_path / "my nodes.txt"
    path.write_bytes(
        "# café\r\n\r\n 127.0.0.1:1 , [::1]:2\t# spare\r\n127.0.0.1:1\r\n".encode(encoding)
    )
    members = membership.Membership([f"@{path}"])
    assert members.addresses() == [Address("127.0.0.1", 1), Address("::1", 2)]

    path.write_text("127.0.0.1:3\noops")

    assert len(members.addresses()) == 2
    with pytest.raises(MoesplitError, match="line 2: 'oops' is not an address"):
        membership.Membership([f"@{path}"])


@pytest.mark.full
def test_serve_adds_a_local_node_to_remote_ones(services, tiny):
    remote = services.expert(tiny.gguf)
    _, address = services.serve(
        tiny.gguf, "--experts", f"local,{remote.address}", "--weight", 2, *NATIVE
    )

    with InferenceClient(address) as client:
        assert [node.experts_held for node in settled(client, 2).nodes] == [ALL // 3, 2 * ALL // 3]


@pytest.fixture(scope="module")
def three(tiny):
    with Services() as services:
        yield services.experts(tiny.gguf, *(["--name", name] for name in "abc"))


def test_a_successor_takes_over_its_namesakes_share_and_the_others_load_nothing(
    three, services, tiny, tmp_path, monkeypatch
):
    gate, listing, asked, ask_to_keep = tmp_path / "gate", tmp_path / "nodes", [], Node.ask_to_keep
    successor = services.expert(tiny.gguf, "--name", "a", wrapper=cold_until(gate))
    listing.write_text(" ".join(node.address for node in three))

    with connected(tiny.gguf, [f"@{listing}"]) as fleet:
        shares = {node.name: node.assigned for node in fleet.nodes}
        monkeypatch.setattr(
            Node, "ask_to_keep", lambda n, t: asked.append((n.name, t[0])) or ask_to_keep(n, t)
        )
        listing.write_text(" ".join(node.address for node in [successor, *three[1:]]))
        wait_until(lambda: fleet.nodes[-1].loading)
        assert fleet.nodes[0].link and not fleet.cold_experts()
        gate.touch()
        wait_until(lambda: len(fleet.nodes) == 3)

    assert all((tier == shares[name]).all() for name, tier in asked)


def test_a_late_report_does_not_bring_back_what_a_node_is_evicting(three, tiny):
    with connected(tiny.gguf, three[:2]) as fleet:
        nodes = [Node(node.address, fleet._settings) for node in fleet.nodes]
        for node, real in zip(nodes, fleet.nodes, strict=True):
            node.description = real.description

    fleet.split.arrange(nodes)
    nodes[0].resident = np.ones_like(nodes[0].resident)
    fleet.split.arrange(nodes)

    assert not nodes[0].residency.tiers[-1].any()


@pytest.mark.parametrize(("count", "tokens"), [(2, 1), (2, 400), (3, 400)])
def test_warm_replicas_share_each_step(count, tokens, three, tiny, sent, rng):
    with connected(tiny.gguf, three[:1]) as alone:
        work = Work(alone, rng, tokens, top_k=4)
    with connected(tiny.gguf, three[:count], replicas=2) as fleet:
        sent.clear()
        work.check(fleet)

    for layer in range(LAYERS):
        loads = [
            (np.frombuffer(r.expert_ids, np.int32) >= 0).sum() for r in sent if r.layer == layer
        ]
        assert len(loads) == count and sum(loads) == 4 * tokens
        if layer == 0 or tokens == 1 or count == 3:  # else their speeds count too
            assert max(loads) <= (1 if count == 2 else 1.25) * sum(loads) / count


def test_a_slower_replica_gets_fewer_tokens(three, tiny, monkeypatch, rng):
    def timed(address, reply):
        reply.compute_ns = len(reply.sums) * (2 if address == three[0].address else 1)

    spy = Spy(monkeypatch)
    spy.edit_reply, sent = timed, spy.requests
    with connected(tiny.gguf, three[:2], replicas=2) as fleet:
        work = Work(fleet, rng, 600)
        work.check()

    assert [len(request.hidden) / (96 * 4) for request in sent[-2:]] == pytest.approx(
        [400, 200], abs=5
    )


@pytest.mark.parametrize("count", [1, 3])
def test_a_large_prefill_is_cut_into_bounded_messages(count, three, tiny, sent, monkeypatch, rng):
    with connected(tiny.gguf, three[:1]) as alone:
        work = Work(alone, rng, 5000)  # more than one message may have
    monkeypatch.setattr(memory_budget, "PIECE_BYTES", 100_000)

    with connected(tiny.gguf, three[:count]) as fleet:
        sent.clear()
        work.check(fleet)

    assert 45_000 < max(len(request.hidden) for request in sent) <= 100_000


@pytest.mark.parametrize("count", [1, 3])
def test_the_compact_wire_is_close_and_smaller(count, three, tiny, sent, rng):
    with connected(tiny.gguf, three[:1]) as alone:
        work = Work(alone, rng)
        assert not alone.nodes[0].link.compact  # on this host

    with connected(tiny.gguf, three[:count], wire="compact") as fleet:
        sent.clear()
        assert 1e-3 < relative_error(work.run(fleet), work.expected) < 1.5e-2

    assert {(r.dtype, r.sum_dtype) for r in sent} == {(INT8_BLOCKS, BF16)}


def test_a_split_by_width_keeps_every_node_busy_and_needs_each(services, tiny, sent, rng):
    nodes = services.experts(tiny.gguf, ["--name", "b"], ["--name", "a"], ["--name", "c"])
    with connected(tiny.gguf, nodes[:1]) as alone:
        work = Work(alone, rng, 1)

    with connected(tiny.gguf, nodes, split="width") as fleet:
        sent.clear()
        sums = work.run(fleet)
        assert relative_error(sums, work.expected) < 1e-6
        assert sorted(r.strip for r in sent) == sorted([0, 1, 2] * LAYERS)
        assert sum(node.resident_bytes for node in fleet.nodes) == ALL * EXPERT_BYTES
        nodes[0].process.kill()
        with pytest.raises(Unavailable, match="the split by width needs the node 'b'"):
            work.run(fleet)
        services.expert(tiny.gguf, "--name", "b", listen=nodes[0].address)
        wait_until(lambda: not fleet.outage())
        np.testing.assert_array_equal(work.run(fleet), sums)


def test_a_split_by_width_takes_in_nodes_until_it_has_served(
    three, tiny, tmp_path, monkeypatch, caplog, rng
):
    monkeypatch.setattr("attention_service.fleet.fleet._MEMBERSHIP_S", 0.05)
    listing, (a, b, c) = tmp_path / "nodes", (node.address for node in three)
    listing.write_text(a)

    with connected(tiny.gguf, [f"@{listing}"], split="width") as fleet:
        listing.write_text(f"{a} {b}")
        wait_until(lambda: len(fleet.dispatcher.routes.strips) == 2, timeout_s=20)
        work = Work(fleet, rng)
        listing.write_text(f"{a} {b} {c}")
        wait_until(lambda: "'c' is spare" in caplog.text)
        work.check()
        listing.write_text(f"{b} {c}")
        assert "needs the node 'a': list a node with that --name" in wait_until(fleet.outage)


def test_an_emptied_list_is_named_as_the_cause(three, tiny):
    with connected(tiny.gguf, three[:1]) as fleet:
        leaver = Node(fleet.nodes[0].address, fleet._settings)
        leaver.link, leaver.listed, leaver.may_leave = fleet.nodes[0].link, False, True

        assert fleet.split.routes([leaver]).problem.endswith(
            "--experts names none, and none has joined"
        )


@pytest.mark.full
def test_serve_gives_each_socket_a_bound_node(services, tiny, tmp_path):
    if len(cpus := sorted(getattr(psutil.Process(), "cpu_affinity", list)())[:2]) < 2:
        pytest.skip("needs two CPUs, on Linux")
    for index, cpu in enumerate(cpus):
        files = {
            f"node/node{index}/cpulist": cpu,
            f"cpu/cpu{cpu}/topology/physical_package_id": index,
        }
        for name, text in (
            files | {f"node/node{index}/meminfo": "Node 0 MemTotal: 999000 kB"}
        ).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    serve, address = services.serve(
        tiny.gguf, "--device", "cpu", **{system.TOPOLOGY_VARIABLE: tmp_path}
    )

    nodes = [c for c in psutil.Process(serve.process.pid).children() if "expert" in c.cmdline()]
    assert sorted(node.cpu_affinity() for node in nodes) == [[cpu] for cpu in cpus]
    assert (
        "bind:0" in "".join(Path(f"/proc/{node.pid}/numa_maps").read_text() for node in nodes)
        or "cannot bind memory to NUMA node 0" in serve.log
    )
    with InferenceClient(address) as client:
        assert len(complete(client, PROMPT, max_tokens=5).ids) == 5
        assert client.status().split == "width" and "with --split width" in serve.log


def test_a_node_that_nobody_prepares_keeps_what_fits(services, tiny):
    node = services.expert(tiny.gguf, *memory_for(5))

    with ExpertClient(node.address) as client:
        client.exchange(0, np.ones((1, 96)), [[0]], [[1]])

    node.wait_for_log("holding 5 experts")


def test_memory_is_not_missing_while_a_node_with_room_takes_over(services, tiny, caplog):
    nodes = services.experts(tiny.gguf, [], [])
    with connected(tiny.gguf, nodes) as fleet:
        wait_until(lambda: all(node.is_settled for node in fleet.nodes))
        caplog.clear()

        nodes[0].process.kill()

        wait_until(lambda: fleet.nodes[1].resident.all())
    assert "degraded" not in caplog.text
