"""Nodes without the model's file, and nodes that join by themselves."""

import random
from contextlib import closing

import grpc
import pytest

from attention_service.fleet.fleet import Fleet
from expert_service.fetched_store import claim_cache
from moesplit import InferenceClient
from moesplit.net import channels
from moesplit.net.address import Address
from moesplit.net.security import Security
from moesplit.v1 import source_pb2 as pb
from moesplit.v1.source_pb2_grpc import SourceStub
from moesplit.weights.checkpoint import Checkpoint
from tests.support.fleets import EXPERT_BYTES, NATIVE, PROMPT, Work, connected, settled
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.models.families import EXPERTS, LAYERS
from tests.support.relay import Relay
from tests.support.services import run, wait_until


def start_node(services, source, folder, *flags, listen=None):
    listen = listen or services.socket()
    node = services.start(
        "expert",
        "--from",
        source,
        "--listen",
        listen,
        "--cache-dir",
        folder,
        "--threads",
        1,
        *flags,
    )
    node.address = listen
    return node


def stored(folder):
    return [path for path in folder.rglob("*.entry") if path.stat().st_size > EXPERT_BYTES]


def test_four_nodes_join_by_themselves_and_each_stores_its_share(tiny, server, services, tmp_path):
    source = services.socket()
    attention = services.start(
        "attention", tiny.gguf, "--listen", source, "--accept-nodes", *NATIVE
    )
    folders = [tmp_path / name for name in "abcd"]
    nodes = [start_node(services, source, folder) for folder in folders[:3]]
    expected = complete(server.client, PROMPT, max_tokens=20).tokens
    with InferenceClient(services.listening(attention).address) as client:
        settled(client, 3)
        assert complete(client, PROMPT, max_tokens=20).tokens == expected

        start_node(services, nodes[0].address, folders[3])  # which passes its call on

        settled(client, 4)
        wait_until(lambda: [len(stored(f)) for f in folders] == [LAYERS * EXPERTS // 4] * 4)
        assert complete(client, PROMPT, max_tokens=20, cache_salt="new").tokens == expected


@pytest.mark.full
@pytest.mark.parametrize("family", ["gpt-oss-whole-bounds", long("gemma4"), long("deepseek-v3")])
def test_a_node_restarts_from_its_cache_while_the_source_is_down(
    family, tiny_model, services, tmp_path, rng
):
    path = tiny_model(family).gguf
    source = services.expert(path, "--threads", 1)
    node = start_node(services, source.address, tmp_path)
    layer = 2  # which is not dense in any of them
    with connected(path, [source]) as reference, connected(path, [node]) as fleet:
        work = Work(reference, rng, layers=[layer])
        work.check(fleet)
    for service in source, node:
        service.process.kill()
        service.process.wait()

    again = start_node(services, source.address, tmp_path, listen=node.address)

    with connected(path, [again]) as fleet:
        work.check(fleet)
    assert "starting from the cache" in again.log


def test_damage_on_the_way_and_on_disk_and_a_killed_source_change_no_bit(
    tiny, services, tmp_path, rng
):
    source = services.expert(tiny.gguf, "--threads", 1)
    with connected(tiny.gguf, [source]) as reference:
        work = Work(reference, rng)
    chance = random.Random(0)
    large_reads = []

    def alter(data):
        if len(data) < 4096:
            return data
        large_reads.append(None)
        if len(large_reads) == 30:
            source.process.kill()
        if chance.random() < 0.05:
            raise ConnectionResetError
        at = chance.randrange(10 * len(data))
        return data[:at] + bytes(~byte & 255 for byte in data[at : at + 1]) + data[at + 1 :]

    with closing(Relay(source.address)) as relay:
        relay.alter = alter
        node = start_node(services, source.address, tmp_path, "--metrics-listen", ":0")
        with closing(Fleet(Checkpoint(tiny.gguf), [Address.parse(node.address)])) as fleet:
            fleet.start()
            source.process.wait()
            assert len(stored(tmp_path)) < LAYERS * EXPERTS
            services.expert(tiny.gguf, "--threads", 1, listen=f"{source.address}-behind")
            wait_until(lambda: not fleet.problem())
            work.check(fleet)
        assert node.metrics()["moesplit_expert_fetch_retries_total"] > 2
        assert (
            node.metrics()["moesplit_expert_fetched_bytes_total"] == LAYERS * EXPERTS * EXPERT_BYTES
        )

        relay.alter = lambda data: data
        node.process.kill()
        node.process.wait()
        first, second, third = stored(tmp_path)[:3]
        first.write_bytes(second.read_bytes())
        third.write_bytes(third.read_bytes()[:-4] + b"oops")
        node = start_node(
            services, source.address, tmp_path, "--metrics-listen", ":0", listen=node.address
        )
        with connected(tiny.gguf, [node]) as fleet:
            work.check(fleet)
        assert node.metrics()["moesplit_expert_fetched_bytes_total"] == 2 * EXPERT_BYTES


@pytest.mark.full
def test_a_cache_that_is_too_small_stays_within_its_size(tiny, services, tmp_path, rng):
    source = services.expert(tiny.gguf, "--threads", 1)
    node = start_node(services, source.address, tmp_path, "--cache-size", 5 * EXPERT_BYTES)

    with connected(tiny.gguf, [source]) as reference, connected(tiny.gguf, [node]) as fleet:
        Work(reference, rng).check(fleet)

    assert 0 < len(stored(tmp_path)) < 5
    assert list(tmp_path.rglob("manifest.entry"))


def test_only_the_models_experts_can_be_read_and_only_with_the_token(tiny, services):
    node = services.expert(tiny.gguf, "--threads", 1, "--token", "secret")
    metadata = Security(token="secret").metadata
    with channels.channel(Address.parse(node.address), Security()) as channel:
        stub = SourceStub(channel)
        layer = stub.GetManifest(pb.GetManifestRequest(), metadata=metadata).layers[0]
        other = type(layer)()
        other.CopyFrom(layer)
        other.expert_width += 1

        def code_of(metadata=metadata, **changes):
            request = pb.ReadWeightsRequest(**{"layer": layer, "expert": 0, "length": 8} | changes)
            return stub.ReadWeights.future(request, metadata=metadata).code()

        assert code_of(offset=EXPERT_BYTES - 8) == grpc.StatusCode.OK
        assert code_of(metadata=()) == grpc.StatusCode.UNAUTHENTICATED
        for change in (
            {"offset": EXPERT_BYTES - 7},
            {"offset": 2**63},
            {"expert": EXPERTS},
            {"expert": None},
            {"length": 0},
            {"layer": other},
            {"hops": 9},
        ):
            assert code_of(**change) == grpc.StatusCode.INVALID_ARGUMENT, change


def test_nobody_joins_without_the_flag(server):
    with channels.channel(Address.parse(server.grpc), Security()) as channel:
        call = SourceStub(channel).Join.future(pb.JoinRequest(address="127.0.0.1:1"))

        assert "lacks --accept-nodes" in call.details()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("attention m --listen 0.0.0.0:1 --accept-nodes", "needs --token or --tls-client-ca"),
        ("attention m --listen :1", "--experts ADDR,… is required"),
        ("attention m --listen :1 --accept-nodes --cache-size 1G", "needs --cache-dir"),
        ("expert m --from :2 --listen :1", "either MODEL, or --from"),
        ("expert --listen :1", "either MODEL, or --from"),
    ],
)
def test_flags_that_do_not_fit_are_refused(arguments, message):
    assert message in run(*arguments.split()).stderr


@pytest.mark.full
def test_a_node_follows_its_source_to_another_quantisation(tiny, tiny_model, services, tmp_path):
    source = services.expert(tiny.gguf, "--threads", 1)
    node = start_node(services, source.address, tmp_path)
    with connected(tiny.gguf, [node]) as fleet:
        source.process.kill()
        source.process.wait()

        services.expert(tiny_model(kind="Q8_0").gguf, "--threads", 1, listen=source.address)

        wait_until(lambda: [each.layers[0].up.type for each in fleet.descriptions()] == ["Q8_0"])


def test_a_new_node_takes_only_an_idle_folder_of_its_own_source(tmp_path):
    def folder_of(name, source):
        disk, lock = claim_cache(tmp_path, name, Address.parse(source), None)
        lock.release()
        return disk.folder.name

    claims = ("a", ":1"), ("b", ":2"), ("c", ":1"), ("b", ":3")

    assert [folder_of(*claim) for claim in claims] == ["0", "1", "0", "1"]
