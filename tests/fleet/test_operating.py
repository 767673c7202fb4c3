"""What operators look at: plan, status, health and metrics, and Prepare."""

import json
import re
import time
from unittest.mock import Mock

import httpx
import numpy as np
import pytest

from attention_service.plan import command as plan
from expert_service import loader
from expert_service.file_store import FileStore
from moesplit import InferenceClient, InvalidRequest, MoesplitError
from moesplit.config.groups import FleetConfig
from moesplit.config.tools import PlanConfig
from moesplit.host import system
from moesplit.host.cpu import Cpu
from moesplit.net.address import Address
from moesplit.sizes import parse_size
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.wire.expert_sets import to_bitmap
from tests.support.fleets import EXPERT_BYTES, NATIVE, PROMPT, Work, connected, memory_for, settled
from tests.support.generating import complete
from tests.support.models.families import EXPERTS, LAYERS
from tests.support.services import Services, health, run, wait_until
from tests.support.spying import Spy


@pytest.fixture(scope="module")
def cluster(tiny):
    """Two nodes and one that is absent, after one request of 50 and 10 tokens."""
    probes = "--metrics-listen", ":0"
    with Services() as services:
        nodes = services.experts(
            tiny.gguf, ["--name", "big\x1b", *probes], ["--name", "small", *memory_for(6), *probes]
        )
        attention = services.attention(
            tiny.gguf, [*nodes, f"unix:{services.folder}/absent"], *NATIVE, *probes
        )
        with InferenceClient(attention.address) as client:
            settled(client, 2)
            complete(client, PROMPT, max_tokens=10)
        yield nodes, attention


def test_status_shows_each_node_as_text_and_as_json(cluster):
    address = cluster[1].address

    text, data = (
        run("status", "--attention", address).stdout,
        json.loads(run("status", "--json", MOESPLIT_ATTENTION=address).stdout),
    )

    assert re.search(
        r"big\\x1b .* serving +18 of 18 +1\.3 MiB of .*% +\d+ µs +[\d,]+ µs +exact", text
    )
    assert "Ready." in text and "absent is down" in text
    assert data["ready"] and [node["state"] for node in data["nodes"]] == [
        "serving",
        "serving",
        "down",
    ]
    small = data["nodes"][1]
    assert small["held_bytes"] == small["memory_bytes"] == 6 * EXPERT_BYTES
    assert small["compute_us"] > 0 < small["hop_us"]


def test_metrics_count_tokens_and_only_the_time_that_was_worked(cluster):
    nodes, attention = cluster
    # In the last layer, only the tokens that need logits reach the experts.
    routed = 3 * ((LAYERS - 1) * 59 + 10)

    first, ours = [node.metrics() for node in nodes], attention.metrics()
    time.sleep(0.1)  # the workers spin for a while

    assert sum(metrics["moesplit_expert_tokens_total"] for metrics in first) == routed
    assert (ours["moesplit_computed_tokens_total"], ours["moesplit_generated_tokens_total"]) == (
        59,
        10,
    )
    busy = sum(node.metrics()["moesplit_expert_busy_seconds_total"] for node in nodes)
    assert busy == pytest.approx(ours["moesplit_node_compute_seconds_total"]) and busy > 0
    assert ours["moesplit_node_up"] == 2 and health(attention.probes) == 200


@pytest.mark.full
def test_a_service_whose_nodes_hold_another_split_is_degraded(services, tiny):
    nodes = services.experts(tiny.gguf, [], [])
    with connected(tiny.gguf, nodes, split="width"):
        second = services.attention(tiny.gguf, nodes, *NATIVE)

        second.wait_for_log("degraded: .* another attention service's split")
        text = run("status", "--attention", second.address).stdout

        assert re.search(r"Degraded: the nodes lack 1\.7 MiB.*\n.*another attention service", text)
        assert "-0%" not in text
    with InferenceClient(second.address) as client:
        wait_until(lambda: not client.status().missing_bytes)


def test_the_gateway_counts_its_answers(server):
    httpx.post(f"{server.url}/v1/completions", json={}, trust_env=False)

    assert (
        'moesplit_http_generations_total{status="400"}'
        in httpx.get(f"{server.url}/metrics", trust_env=False).text
    )


def test_a_node_is_ready_before_it_is_warm_and_attention_says_why_it_is_not(services, tiny):
    node = services.expert(tiny.gguf, "--layers", "0-1", "--metrics-listen", ":0")
    assert health(node.probes) == 200 and node.metrics()["moesplit_expert_resident"] == 0

    attention = services.attention(
        tiny.gguf, [node, services.socket() + "x"], *NATIVE, "--metrics-listen", ":0", wait=False
    )

    wait_until(
        lambda: "has layer 2" in httpx.get(f"{attention.probes}/health", trust_env=False).text
    )
    assert health(attention.probes) == 503


@pytest.mark.full
def test_plan_foretells_what_running_nodes_hold(cluster, tiny):
    result = run("plan", tiny.gguf, "--experts", ",".join(node.address for node in cluster[0]))

    assert re.search(r"big\\x1b .* 18 +1\.3 MiB\n +small .* 6 +432\.0 KiB", result.stdout)
    assert re.search(
        r"big\\x1b +served, but 1\.3 MiB stays on disk\n +small +absorbed", result.stdout
    )


def test_plan_refuses_the_nodes_that_a_service_would(services, tiny, tiny_model, tmp_path):
    nodes = services.experts(tiny.gguf, ["--layers", "0-1"], [])
    headers = tmp_path / "headers.gguf"
    start = min(tensor.offset for tensor in Checkpoint(tiny.gguf).tensors.values())
    headers.write_bytes(tiny.gguf.read_bytes()[:start].ljust(tiny.gguf.stat().st_size, b"\0"))

    def ask(path, node):
        experts = (Address.parse(node.address),)
        plan.run(PlanConfig(model=str(path), experts=experts, device_memory=1 << 30))

    with pytest.raises(MoesplitError, match="no expert node has layer 2"):
        ask(tiny.gguf, nodes[0])
    with pytest.raises(MoesplitError, match="router hash differs"):
        ask(tiny_model(seed=1).gguf, nodes[1])
    ask(headers, nodes[1])


def planned(capsys, path, experts_of_each, device=1 << 30, replicas=1, split=None):
    nodes = [(2 * count * EXPERT_BYTES, 1.0) for count in experts_of_each]
    fleet = FleetConfig(replicas=replicas, split=split)
    plan.run(PlanConfig(model=str(path), nodes=nodes, device_memory=device, fleet=fleet))
    return capsys.readouterr().out


def test_plan_gives_the_context_and_the_losses_that_fit(tiny, capsys):
    token_bytes = LAYERS * 2 * 2 * 16 * 2  # keys and values of two heads, in f16
    weights = sum(  # in f32, and a matrix in whole panels of 32 rows
        4 * p.numel() if p.ndim == 1 else 4 * -(-len(p) // 32) * 32 * p.shape[1]
        for name, p in tiny.reference.named_parameters()
        if "experts" not in name
    )
    device = (weights + 300 * token_bytes) * 3 // 2  # a third is kept for working memory

    assert re.search(
        r"context +288 tokens of the model's 1,024", planned(capsys, tiny.gguf, [24], device)
    )
    assert "no other node has layer 0" in planned(capsys, tiny.gguf, [24])
    assert planned(capsys, tiny.gguf, [16] * 3, replicas=2).count("already warm") == 3
    assert "lack 288.0 KiB, so 17%" in planned(capsys, tiny.gguf, [10, 10])
    assert "even without the 2 largest" in planned(capsys, tiny.gguf, [12] * 4)
    assert "requests fail until it returns" in planned(capsys, tiny.gguf, [12, 12], split="width")


def test_plan_leaves_room_for_experts_that_share_the_host(tiny, capsys, monkeypatch):
    monkeypatch.setattr(system, "memory_limit", lambda: 1 << 20)

    def attention_bytes(nodes):
        plan.run(PlanConfig(model=str(tiny.gguf), nodes=nodes))
        number, unit = re.search(r"this host with (\S+) (\w)", capsys.readouterr().out).groups()
        return parse_size(number + unit)

    assert attention_bytes([(1 << 30, 1.0)]) == pytest.approx(0.9 * 2**20, rel=0.01)
    assert attention_bytes(None) < 0.8 * 2**20


def test_plan_comes_close_to_the_bytes_that_are_really_sent(
    cluster, tiny, capsys, monkeypatch, rng
):
    sent = Spy(monkeypatch).requests
    with connected(tiny.gguf, cluster[0]) as fleet:
        Work(fleet, rng, 1000)

    figure = re.search(r"exact +(.*) out", planned(capsys, tiny.gguf, [99, 6]))[1]

    actual = sum(len(r.hidden) + len(r.expert_ids) + len(r.weights) for r in sent) / 1000
    assert parse_size(figure) == pytest.approx(actual, rel=0.07)


class Kept:
    def __init__(self, path, experts):
        store = FileStore(Checkpoint(path), Cpu.start(1), None)
        self.loader = loader.ExpertLoader(store, experts * EXPERT_BYTES)

    def prepare(self, client, *tiers, **options):
        """Tiers are lists of experts in layer 0. Returns those that end up in memory."""
        sets = np.zeros((len(tiers), LAYERS, EXPERTS), bool)
        for tier, experts in zip(sets, tiers, strict=True):
            tier[0, experts] = True
        wish = pb.PrepareRequest.Wish(tiers=map(to_bitmap, sets)) if tiers else None
        self.loader.prepare(pb.PrepareRequest(client_id=client, wish=wish, **options))
        wait_until(lambda: (self.loader.resident == self.loader._wanted).all())
        return np.flatnonzero(self.loader.resident).tolist()


def test_a_node_keeps_its_clients_first_wishes_before_their_second(tiny, monkeypatch):
    node = Kept(tiny.gguf, 4)

    assert node.prepare("a", [6, 7], [0, 1, 2]) == [0, 1, 6, 7]
    assert node.prepare("b", [3]) == [0, 3, 6, 7]
    assert node.prepare("a", release=True) == [3]
    assert node.prepare("b", release=True) == [3]  # for whoever comes next
    assert node.prepare("c", [5]) == [5]
    monkeypatch.setattr(loader, "LEASE_S", 0)
    assert node.prepare("d", [4]) == [4]


def test_a_node_that_runs_out_of_memory_stops_loading_and_serves_on(tiny, monkeypatch):
    monkeypatch.setattr(loader.ExpertLoader, "_advance", Mock(side_effect=MemoryError))
    node = Kept(tiny.gguf, 4)

    assert node.prepare("a", [6, 7]) == []
    assert not node.loader.loading and not node.loader.problem


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (pb.PrepareRequest(), "client_id"),
        (pb.PrepareRequest(client_id="a", wish={"tiers": [b"x"]}), "has 3 bytes, not 1"),
        (pb.PrepareRequest(client_id="a", wish={"strip": 1}), "strips"),
    ],
)
def test_a_bad_wish_is_refused(request_, message, tiny):
    with pytest.raises(InvalidRequest, match=message):
        Kept(tiny.gguf, 4).loader.prepare(request_)
