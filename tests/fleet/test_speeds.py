"""Shares that follow the nodes' speeds, and work that keeps to few replicas."""

import random

import pytest

from attention_service.fleet import speeds
from attention_service.fleet.speeds import Reading, Speeds
from moesplit.net import channels
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.v1 import experts_pb2 as pb
from moesplit.v1.experts_pb2_grpc import ExpertsStub
from tests.support.fleets import Work, connected
from tests.support.services import wait_until


def simulate(speeds_at, seconds):
    """The weights after each move. Each second, the slowest node computes for all of it."""
    judge = Speeds()
    readings = {node: Reading(1.0, 0, 0) for node in range(len(speeds_at(0)))}
    moves = []
    for second in range(seconds):
        rates = speeds_at(second)
        unit = 1e9 / max(r.weight / rate for r, rate in zip(readings.values(), rates, strict=True))
        readings = {
            node: Reading(
                r.weight, r.cost + unit * r.weight, r.compute_ns + unit * r.weight / rates[node] + 1
            )
            for node, r in readings.items()
        }
        if weights := judge.observe(readings):
            moves.append(list(weights.values()))
            readings = {
                n: Reading(weights.get(n, r.weight), r.cost, r.compute_ns)
                for n, r in readings.items()
            }
    return moves


def test_weights_follow_speeds_in_one_move():
    assert simulate(lambda _: [3, 1], 1000) == [[1.5, 0.5]]


def test_noise_and_one_bad_second_move_nothing():
    noise = random.Random(0)

    assert not simulate(lambda _: [noise.uniform(0.92, 1.08) for _ in range(4)], 1000)
    assert not simulate(lambda second: [1, 0.2 if second == 50 else 1], 100)


def test_nodes_that_take_turns_at_being_slow_come_to_rest():
    def swinging(second):
        return [1, 2] if second // 20 % 2 else [2, 1]

    assert len(simulate(swinging, 20_000)) == len(simulate(swinging, 1000)) <= 7


def weights_of(fleet):
    return [node.description and node.description.capacity.weight for node in fleet.nodes]


def test_services_agree_on_measured_weights_which_outlast_a_restart(
    tiny, services, rng, monkeypatch
):
    """The portable kernels are several times as slow."""
    monkeypatch.setattr(speeds, "_FIRST_WINDOW_NS", 20_000_000)
    fast, fixed = services.experts(tiny.gguf, [], ["--weight", 0.7])
    slow = services.expert(tiny.gguf, "--threads", 1, MOESPLIT_ISA="portable")
    nodes = [fast, slow, fixed]
    with connected(tiny.gguf, nodes) as busy, connected(tiny.gguf, nodes) as idle:
        work = Work(busy, rng, tokens=400)

        wait_until(lambda: work.run() is None or weights_of(busy)[1] < 0.9)

        wait_until(lambda: weights_of(idle) == weights_of(busy))
        weights = weights_of(busy)
        assert weights[0] + weights[1] == pytest.approx(2, abs=0.02)
        assert weights[2] == 0.7
        for fleet in busy, idle:
            wait_until(lambda f=fleet: f.nodes[0].assigned.sum() > f.nodes[1].assigned.sum())

        slow.process.kill()
        wait_until(lambda: not weights_of(idle)[1])
        services.expert(tiny.gguf, "--threads", 1, listen=slow.address)
        wait_until(lambda: all(node.link for node in idle.nodes))
        assert weights_of(idle) == weights


def test_a_weight_stays_while_some_client_could_not_follow_it(tiny, services):
    node = services.expert(tiny.gguf, "--threads", 1)
    with channels.channel(Address.parse(node.address), Security()) as channel:
        stub = ExpertsStub(channel)
        proposal = pb.PrepareRequest(client_id="new", follows_weight=True, weight=2)
        stub.Prepare(pb.PrepareRequest(client_id="old"))

        assert stub.Prepare(proposal).weight == 1
        stub.Prepare(pb.PrepareRequest(client_id="old", release=True))
        assert stub.Prepare(proposal).weight == 2
        assert stub.Describe(pb.DescribeRequest()).capacity.weight == 2


def test_gathered_work_reaches_one_replica_with_the_same_bits(tiny, services, rng):
    with connected(tiny.gguf, services.experts(tiny.gguf, [], []), replicas=2) as fleet:
        wait_until(lambda: all(node.resident.all() for node in fleet.nodes))
        fleet._reroute()
        work = Work(fleet, rng, tokens=1)
        spread = [node.timings.exchanges for node in fleet.nodes]

        fleet.dispatcher.set_gathers(True)
        work.check()

        assert min(spread) > 0
        assert [node.timings.exchanges for node in fleet.nodes] == [2 * spread[0], spread[1]]
