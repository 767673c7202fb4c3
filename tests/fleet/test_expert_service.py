import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given
from hypothesis import strategies as st

from expert_service.file_store import FileStore
from expert_service.store import Responder
from moesplit import ExpertClient, InvalidRequest, Security, _kernels
from moesplit.host.cpu import Cpu
from moesplit.net.address import Address
from moesplit.net.exchange_call import GrpcioCall, open_exchange
from moesplit.net.http2.calls import ThinCall
from moesplit.v1 import experts_pb2 as pb
from moesplit.v1.experts_pb2_grpc import ExpertsStub
from moesplit.weights.checkpoint import Checkpoint
from moesplit.wire import exchange
from tests.support.models.blocks import oracle_experts, relative_error
from tests.support.models.families import EXPERTS, HIDDEN


@pytest.fixture(scope="module")
def node(lasting_services, tiny):
    flags = ["--layers", "1-2", "--name", "left", "--threads", 3]
    service = lasting_services.expert(tiny.gguf, *flags, listen="127.0.0.1:0")
    with ExpertClient(service.address) as client:
        service.description = client.describe()
    service.thin = f"127.0.0.1{service.description.stream_address}"
    return service


def inputs(rng, tokens):
    ids = rng.integers(-1, EXPERTS, (tokens, 3), np.int32)
    return (
        rng.standard_normal((tokens, HIDDEN), np.float32),
        ids,
        rng.random((tokens, 3), np.float32),
    )


def expected_sums(tiny, x, ids, weights):
    experts = tiny.reference.model.layers[1].block_sparse_moe.experts
    gate, up = np.split(experts.gate_up_proj.detach().numpy(), 2, axis=1)
    return oracle_experts(x, ids, weights, (gate, up, experts.down_proj.detach().numpy()))


def request(x, ids, weights, /, **changes):
    tensors = {"hidden": x.tobytes(), "expert_ids": ids.tobytes(), "weights": weights.tobytes()}
    return pb.ExchangeRequest(**{"layer": 1, "top_k": ids.shape[1], **tensors} | changes)


def test_describe_gives_shapes_types_and_hashes(node, tiny):
    router = tiny.reference.model.layers[2].block_sparse_moe.router.weight.detach().numpy()
    description, last = node.description, node.description.layers[-1]

    assert (description.name, description.architecture, description.threads) == (
        "left",
        "granitemoe",
        3,
    )
    assert [layer.layer for layer in description.layers] == [1, 2]
    assert (last.expert_count, last.hidden_size, last.expert_width) == (EXPERTS, HIDDEN, 64)
    assert (last.activation, last.down.type) == (pb.ACTIVATION_SWIGLU, "F32")
    assert last.router_hash == hashlib.sha256(router.tobytes()).digest()
    assert len({last.gate.head_hash, last.up.head_hash, last.down.head_hash}) == 3


@pytest.mark.parametrize("port", ["address", "thin"])
def test_generated_stubs_work_on_both_listeners(port, node, tiny, rng):
    x, ids, weights = inputs(rng, 9)
    requests = [request(x, ids, weights), request(x, ids, weights, sum_dtype=pb.D_TYPE_F64)]

    with grpc.insecure_channel(getattr(node, port)) as channel:
        narrow, wide = ExpertsStub(channel).Exchange(iter(requests), timeout=30)

    sums = np.frombuffer(narrow.sums, np.float32).reshape(x.shape)
    assert relative_error(sums, expected_sums(tiny, x, ids, weights)) < 2e-6
    assert np.frombuffer(wide.sums, np.float64).astype(np.float32).tobytes() == narrow.sums
    assert narrow.compute_ns > 0


def test_each_client_gets_the_same_bits_from_each_listener(node, rng):
    x, ids, weights = inputs(rng, 4096)
    message = _kernels.encode_request(1, 3, ids.tobytes(), weights.tobytes(), x.tobytes())
    replies = set()

    for address in map(Address.parse, (node.address, node.thin)):
        with grpc.insecure_channel(str(address)) as channel:
            for call in (
                ThinCall(address, exchange.METHOD, 10, "", Security()),
                GrpcioCall(channel, address, Security()),
            ):
                call.send(message)
                replies.add(exchange.sums_of(call.receive(), x.nbytes))
                call.close()

    with ExpertClient(node.address) as client:
        assert replies == {client.exchange(1, x, ids, weights).tobytes()}


def test_several_connections_get_their_own_answers(node, tiny):
    def work(seed):
        arguments = inputs(np.random.default_rng(seed), seed + 1)
        with ExpertClient(node.address) as client:
            results = [client.exchange(1, *arguments) for _ in range(40)]
        return max(relative_error(result, expected_sums(tiny, *arguments)) for result in results)

    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(work, range(1, 7))) < 2e-6


@pytest.mark.parametrize("port", ["address", "thin"])
def test_a_bad_request_fails_alone(port, node, rng):
    x, ids, weights = inputs(rng, 2)
    changes = [
        ({"layer": 0}, "layer 0 is not loaded here (1-2 are)"),
        ({"layer": 2**32 - 1}, "is not loaded here"),
        ({"hidden": b""}, "1 to 4096 tokens, not 0"),
        ({"hidden": x.tobytes()[:-1]}, "not a whole number of tokens"),
        ({"hidden": bytes(4097 * HIDDEN * 4)}, "not 4097"),
        ({"top_k": 0}, "top_k must be from 1 to 32"),
        ({"top_k": 2**32 - 1}, "top_k must be from 1 to 32"),
        ({"top_k": 2}, "need 16 bytes each"),
        ({"weights": b"1234"}, "not 24 and 4"),
        ({"expert_ids": np.full_like(ids, EXPERTS).tobytes()}, "expert 8 does not exist (0-7 do)"),
        ({"expert_ids": np.full_like(ids, -2).tobytes()}, "expert -2 does not exist"),
        ({"dtype": pb.D_TYPE_F64}, "dtype 2 is not supported"),
        ({"strip": 2, "strips": 2}, "no strip 2 of 2"),
        ({"strips": 2**31}, "the most is 256"),
        ({"sum_dtype": 9}, "sum_dtype 9 is not supported"),
    ]
    good = request(x, ids, weights).SerializeToString()
    cases = [
        (request(x, ids, weights, **change).SerializeToString(), text) for change, text in changes
    ]
    cases += [
        (good[:-1], "ends inside a field"),
        (b"\xff" * 20, "too long"),
        (b"\x0f", "wire type 7"),
    ]

    with grpc.insecure_channel(getattr(node, port)) as channel:
        call = channel.stream_stream(exchange.METHOD, None, pb.ExchangeResponse.FromString)
        first, *failures, last = call(iter([good, *(bad for bad, _ in cases), good]), timeout=30)

    assert first.sums and last.sums == first.sums
    for response, (_, text) in zip(failures, cases, strict=True):
        assert text in response.error.message
    assert [response.error.kind for response in failures[1:3]] == [
        pb.ExchangeError.KIND_LAYER_NOT_HERE,
        pb.ExchangeError.KIND_INVALID_REQUEST,
    ]


def test_the_client_raises_the_nodes_error_and_goes_on(node, rng):
    with ExpertClient(node.address) as client:
        with pytest.raises(InvalidRequest, match="layer 0 is not loaded"):
            client.exchange(0, *inputs(rng, 1))
        assert client.exchange(1, *inputs(rng, 5)).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, np.ones((4, HIDDEN // 2)), [[0], [1]], [[1], [1]]), "shapes"),
        ((1, np.ones((2, HIDDEN)), np.zeros((2, 3)), np.ones((3, 2))), "shapes"),
        ((2**32 + 1, np.ones((1, HIDDEN)), [[0]], [[1]]), "no layer"),
        ((1, np.ones((1, HIDDEN)), [[2**32]], [[1]]), "32 bits"),
    ],
)
def test_the_client_refuses_what_bytes_could_not_tell_apart(arguments, message, node):
    with ExpertClient(node.address) as client, pytest.raises(InvalidRequest, match=message):
        client.exchange(*arguments)


@pytest.mark.parametrize("cause", ["No such file", "belongs to another node"])
def test_a_wrong_thin_listener_falls_back_with_a_warning(cause, node, caplog, rng):
    advertised = "unix:/nowhere/at/all" if cause == "No such file" else node.thin
    description = pb.DescribeResponse(stream_address=advertised, instance_id="someone else")

    with grpc.insecure_channel(node.address) as channel, caplog.at_level(logging.WARNING):
        call = open_exchange(channel, Address.parse(node.address), description, Security())
        call.send(request(*inputs(rng, 1)).SerializeToString())
        assert len(pb.ExchangeResponse.FromString(bytes(call.receive())).sums) == HIDDEN * 4
        call.close()

    assert cause in caplog.text and "--stream-listen" in caplog.text


def test_reflection_describes_both_services(node, server):
    for address, service, method in [
        (node.address, "moesplit.v1.Experts", "Exchange"),
        (server.grpc, "moesplit.v1.Inference", "GenerateMany"),
    ]:
        with grpc.insecure_channel(address) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            assert {service, "grpc.health.v1.Health"} < set(database.get_services())
            [described] = database.FindFileContainingSymbol(service).service
            assert method in [each.name for each in described.method]


fields = st.fixed_dictionaries(
    {"layer": st.integers(0, 2**32 - 1), "top_k": st.integers(0, 300)}
    | dict.fromkeys(["expert_ids", "weights", "hidden"], st.binary(max_size=200))
)


@pytest.fixture(scope="module")
def responder(tiny):
    store = FileStore(Checkpoint(tiny.gguf), Cpu.start(1), None)
    return Responder(store, lambda nbytes: None, lambda: None)


@given(fields)
def test_requests_are_encoded_as_protobuf_reads_them(values):
    ours = _kernels.encode_request(
        *(values[name] for name in ("layer", "top_k", "expert_ids", "weights", "hidden"))
    )

    expected = pb.ExchangeRequest(**values, dtype=pb.D_TYPE_F32, sum_dtype=pb.D_TYPE_F32, strips=1)
    assert pb.ExchangeRequest.FromString(ours) == expected


@given(st.randoms())
def test_a_requests_fields_may_come_in_any_order(responder, tiny, random):
    x, ids, weights = inputs(np.random.default_rng(0), 2)
    total = 0
    for strip in (0, 1):
        whole = request(x, ids, weights, sum_dtype=pb.D_TYPE_F64, strip=strip, strips=2)
        singles = [
            pb.ExchangeRequest(**{field.name: value}).SerializeToString()
            for field, value in whole.ListFields()
        ]
        singles += [b"\xa0\x06\x81\x01", b"\xaa\x06\x02hi", b"\x7d1234"]  # of a later release
        random.shuffle(singles)
        reply = pb.ExchangeResponse.FromString(responder.respond(b"".join(singles)))
        total += np.frombuffer(reply.sums, np.float64).reshape(x.shape)

    assert relative_error(total, expected_sums(tiny, x, ids, weights)) < 2e-6


@given(st.binary(max_size=30))
def test_any_bytes_get_an_error_that_protobuf_reads(responder, data):
    error = pb.ExchangeResponse.FromString(responder.respond(data)).error

    assert error.kind in (error.KIND_INVALID_REQUEST, error.KIND_LAYER_NOT_HERE) and error.message
    if error.kind == error.KIND_LAYER_NOT_HERE:
        with suppress(DecodeError):
            assert f"layer {pb.ExchangeRequest.FromString(data).layer} is" in error.message
