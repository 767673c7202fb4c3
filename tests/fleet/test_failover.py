"""Nodes that are killed, frozen, cut off or broken."""

import os
import random
import signal
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest

from attention_service.batch import Chunk, StepBatch
from attention_service.fleet import node as node_module
from attention_service.fleet.fleet import Fleet
from benchmarks.support.network import two_hosts
from moesplit import InferenceClient, Unavailable
from moesplit.net.address import Address
from moesplit.weights.checkpoint import Checkpoint
from tests.support.fleets import (
    NATIVE,
    PROMPT,
    Work,
    before_loads,
    connected,
    memory_for,
    settled,
    streaming,
)
from tests.support.generating import complete
from tests.support.models.backends import make_runner
from tests.support.models.blocks import ISAS
from tests.support.services import health, wait_until
from tests.support.spying import Spy


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(
    ("replicas", "flags"), [(2, []), (1, memory_for(8))], ids=["warm", "short"]
)
def test_a_lost_nodes_work_goes_to_the_others_within_the_exchange(
    fault, replicas, flags, services, tiny, rng
):
    nodes = services.experts(tiny.gguf, *[[*flags, "--metrics-listen", ":0"]] * 3)
    with connected(tiny.gguf, nodes, replicas=replicas) as fleet:
        work = Work(fleet, rng)
        nodes[0].freeze()  # so that it is lost with work in hand

        work.check(meanwhile=lambda: nodes[0].process.send_signal(fault))

        from_disk = sum(node.metrics()["moesplit_expert_file_reads_total"] for node in nodes[1:])
        assert (from_disk == 0) == (replicas == 2)
        wait_until(
            lambda: (
                fleet.nodes[0].description is None and fleet.cold_experts() == (8 if flags else 0)
            )
        )
        wait_until(lambda: bool(fleet.split.missing_bytes) == bool(flags))
        work.check()


def test_work_sent_again_after_the_shared_expert_gives_the_same_logits(services, tiny_model):
    """The shared expert runs between send and receive, and must not take the buffers sent."""
    # Buffers are reused by size, and with one expert a token the routing has that of its gate.
    path = tiny_model("qwen2moe", num_experts_per_tok=1).gguf
    # Only work that all goes to one node is sent again from the routing itself, not from a copy.
    nodes = services.experts(path, ["--weight", 1000], [])
    batch = StepBatch.pack([Chunk(PROMPT[:9], 0, [0], 9)])

    with connected(path, nodes) as fleet:
        victims = []

        def send(*request):
            pending = fleet.send(*request)
            while victims:
                victims.pop().kill()
            return pending

        runner = make_runner(path, SimpleNamespace(send=send), ISAS[0])
        expected = runner.step(batch).copy()
        victims.append(nodes[0].process)
        nodes[0].freeze()  # so that it is lost with work in hand
        os.waitpid(nodes[0].process.pid, os.WUNTRACED)

        np.testing.assert_array_equal(runner.step(batch), expected)


@pytest.mark.parametrize("kept", [0, 1], ids=["truncated", "overwritten"])
def test_a_node_whose_file_changes_is_not_believed(kept, services, tiny, tmp_path, rng):
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(tiny.gguf.read_bytes())
    flags = *memory_for(2), "--metrics-listen", ":0"
    nodes = [services.expert(path, *flags) for path in (copy, tiny.gguf)]

    with connected(tiny.gguf, nodes) as fleet:
        work = Work(fleet, rng)
        copy.write_bytes(bytes(kept * copy.stat().st_size))

        work.check()
        wait_until(lambda: not fleet.nodes[0].description, timeout_s=20)
        assert "copy.gguf has changed since the node opened it" in fleet.nodes[0].problem
        assert health(nodes[0].probes) == 503


def test_a_node_that_cannot_load_says_so_and_its_share_goes_to_others(services, tiny, tmp_path):
    gate = tmp_path / "gate"
    failing = before_loads(f"if not os.path.exists({str(gate)!r}): raise RuntimeError('bad disk')")
    broken = services.expert(tiny.gguf, "--metrics-listen", ":0", wrapper=failing)
    sources = [Address.parse(node.address) for node in (broken, services.expert(tiny.gguf))]

    with closing(Fleet(Checkpoint(tiny.gguf), sources)) as fleet:
        fleet.start()
        wait_until(lambda: not fleet.problem() and not fleet.cold_experts(), timeout_s=20)
        assert "cannot load experts: bad disk" in fleet.nodes[0].problem
        assert "bad disk" in httpx.get(f"{broken.probes}/health", trust_env=False).text

        gate.touch()
        wait_until(lambda: fleet.nodes[0].link and fleet.nodes[0].resident.any())


@pytest.mark.full
def test_with_no_node_left_requests_wait_then_fail_and_service_resumes(services, tiny):
    nodes = services.experts(tiny.gguf, ["--layers", "0-1"], ["--layers", "1-2"])
    attention = services.attention(tiny.gguf, nodes, *NATIVE, "--recovery-wait", 0.5)
    url, body = services.gateway(attention.address).address, {"prompt": "the", "stream": True}

    with InferenceClient(attention.address) as client:
        expected = complete(client, PROMPT, max_tokens=5).tokens
        running = client.generate(PROMPT, ignore_eos=True)
        next(running)
        nodes[1].process.kill()
        with pytest.raises(Unavailable, match=f"no expert node has layer 2: .*{nodes[1].address}"):
            list(running)
        began = time.monotonic()
        refused = httpx.post(f"{url}/v1/completions", json=body, trust_env=False)
        assert refused.status_code == 503 and time.monotonic() - began >= 0.5
        wait_until(lambda: health(url) == 503)
        assert "no expert node has layer 2" in httpx.get(f"{url}/health", trust_env=False).text

        services.expert(tiny.gguf, listen=nodes[1].address)

        wait_until(lambda: health(url) == 200)
        assert complete(client, PROMPT, max_tokens=5).tokens == expected


@pytest.mark.full
def test_a_long_exchange_is_not_taken_for_a_dead_node(services, tiny_model, monkeypatch, rng):
    monkeypatch.setattr(node_module, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(node_module, "IDLE_TIMEOUT_S", 0.5)
    monkeypatch.setattr(node_module, "ANSWER_TIMEOUT_S", 1.0)
    path = tiny_model(intermediate_size=8192, num_hidden_layers=1).gguf
    node = services.expert(path, "--threads", 1, *memory_for(1), MOESPLIT_ISA="portable")
    hidden = rng.standard_normal((4096, 96), np.float32)

    with connected(path, [node]) as fleet:
        top_k = 2
        while not fleet.nodes[0].timings.recent or fleet.nodes[0].timings.recent[-1][0] < 1.5e9:
            ids = rng.integers(0, 8, (4096, top_k := min(32, 2 * top_k)), np.int32)
            fleet.send(0, hidden, ids, np.ones(ids.shape, np.float32)).receive(
                np.empty_like(hidden)
            )

        assert fleet.nodes[0].losses == 0


def test_an_exchange_that_a_healthy_node_never_got_is_sent_again(
    services, tiny, monkeypatch, rng, caplog
):
    monkeypatch.setattr(node_module, "IDLE_TIMEOUT_S", 0.2)
    spy, nodes = Spy(monkeypatch), services.experts(tiny.gguf, [], [])
    with connected(tiny.gguf, nodes) as fleet:
        work = Work(fleet, rng)
        victims = [nodes[0].address]
        spy.swallows = lambda address: address in victims and victims.pop()

        work.check()

        wait_until(lambda: "left an exchange unanswered" in caplog.text)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("faults", [10, pytest.param(100, marks=pytest.mark.full)])
def test_random_faults_under_eight_streams_cost_no_request(
    faults, server, services, tiny, tmp_path
):
    chance, listing, frozen = random.Random(faults), tmp_path / "nodes", set()
    flags = [["--name", f"n{i}", *(memory_for(9) if i % 2 else [])] for i in range(5)]
    nodes = services.experts(tiny.gguf, *flags[:3])
    listing.write_text("\n".join(node.address for node in nodes))
    attention = services.attention(tiny.gguf, [f"@{listing}"], *NATIVE, "--replicas", 2)
    memory = []

    def alive():
        return [
            i for i, node in enumerate(nodes) if node.process.poll() is None and i not in frozen
        ]

    with InferenceClient(attention.address) as client, streaming(client, server.client, 8):
        while len(memory) < faults:
            action, index = (
                chance.choice(["kill", "freeze", "restart", "join"]),
                chance.randrange(len(nodes)),
            )
            if action == "join" and len(nodes) < len(flags):
                nodes += services.experts(tiny.gguf, flags[len(nodes)])
                listing.write_text("\n".join(node.address for node in nodes))
            elif action == "restart" and index in frozen:
                nodes[index].process.send_signal(signal.SIGCONT)
                frozen.remove(index)
            elif action == "restart" and index not in alive():
                nodes[index] = services.expert(
                    tiny.gguf, "--threads", 1, *flags[index], listen=nodes[index].address
                )
            elif (
                action == "kill" and set(alive()) - {index} and nodes[index].process.poll() is None
            ):
                nodes[index].process.kill()
                nodes[index].process.wait()
                frozen.discard(index)
            elif action == "freeze" and index in alive() and len(alive()) > 1:
                nodes[index].process.send_signal(signal.SIGSTOP)
                frozen.add(index)
            else:
                continue
            time.sleep(chance.choice([0, 0.1, 0.5, 2.6 if faults > 10 else 0]))
            process = psutil.Process(attention.process.pid)
            memory.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
        assert sum(node.losses for node in client.status().nodes) > faults // 10

    print("RSS, descriptors and threads:", memory[faults // 4], memory[-1])
    assert all(
        end - start < most
        for start, end, most in zip(memory[faults // 4], memory[-1], (8 << 20, 12, 12), strict=True)
    )


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        if pair is None:
            pytest.skip("needs root, and iproute2 for network namespaces")
        yield pair


@pytest.fixture
def across(hosts, services, tiny):
    """Starts a node on each host, and an attention service on the first."""

    def start(*flags):
        near = hosts[0]
        nodes = [
            services.expert(
                tiny.gguf, "--threads", 1, listen=f"{h.address}:5000", wrapper=h.wrapper
            )
            for h in hosts
        ]
        listed = "--experts", ",".join(node.address for node in nodes)
        command = "attention", tiny.gguf, "--listen", services.socket(), *listed, *NATIVE, *flags
        return InferenceClient(
            services.listening(services.start(*command, wrapper=near.wrapper)).address
        )

    return start


@pytest.mark.full
def test_a_partitioned_node_is_left_out_until_it_is_back(across, hosts, server):
    with across("--wire", "exact") as client:
        settled(client, 2)
        with streaming(client, server.client) as counts:
            hosts[1].partition()
            settled(client, 1)
            seen = sum(counts)
            wait_until(lambda: sum(counts) > seen + 2)
            hosts[1].partition(False)
            before = settled(client, 2).nodes[1].exchanges
            wait_until(lambda: client.status().nodes[1].exchanges > before)


@pytest.mark.full
def test_a_slow_path_is_compact_and_shows_in_the_hop_but_loses_nobody(across, hosts):
    try:
        # Every reply, those to heartbeats too, waits in line for tens of milliseconds.
        hosts[1].run(
            *[
                "tc",
                "qdisc",
                "add",
                "dev",
                "wire",
                "root",
                "tbf",
                "rate",
                "100kbit",
                "burst",
                "1600",
                "latency",
                "9s",
            ]
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs tc, and a kernel with tbf")

    with across() as client:
        settled(client, 2)
        assert len(complete(client, PROMPT, max_tokens=10).ids) == 10
        near, far = client.status().nodes

    assert (near.wire, far.wire, far.losses) == ("exact", "compact", 0)
    assert far.hop_us > 10_000


def test_pieces_that_wait_behind_a_lost_one_are_sent_again_too(services, tiny, monkeypatch, rng):
    monkeypatch.setattr("moesplit.host.memory_budget.PIECE_BYTES", 10_000)
    nodes = services.experts(tiny.gguf, [], [])
    with connected(tiny.gguf, nodes) as fleet:
        work = Work(fleet, rng, 100)
        nodes[0].freeze()  # so that it is lost with work in hand

        work.check(meanwhile=nodes[0].process.kill)
