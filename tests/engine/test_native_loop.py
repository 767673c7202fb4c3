"""A step as one native call: where Python runs, and what can still get a word in."""

import math
import os
import signal
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attention_service.batch import Chunk, StepBatch
from attention_service.fleet.node_checks import check_capacity
from moesplit import MoesplitError, Overloaded, _kernels
from moesplit.net.address import Address
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.experts_pb2 import Capacity, DescribeResponse
from tests.support.engines import local_engine
from tests.support.fleets import PROMPT, connected
from tests.support.models.backends import LocalExperts, make_runner
from tests.support.models.blocks import ISAS
from tests.support.models.families import EXPERTS, HIDDEN, LAYERS
from tests.support.services import wait_until
from tests.support.spying import Spy

BATCH = StepBatch.pack([Chunk([5], 0, [0], 1), Chunk([9], 0, [1], 1)])

# Writes a byte for each Python call on the threads that serve Exchange.
PROFILED_NODE = """
import os, sys
from moesplit.cli.main import main
from moesplit.net.http2 import calls
serve, log = calls.serve_connection, os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def profiled(*arguments):
    sys.setprofile(lambda *_: os.write(log, b"."))
    serve(*arguments)
calls.serve_connection, sys.argv = profiled, sys.argv[4:]
sys.exit(main())
"""


@pytest.fixture(scope="module")
def calls_log(tmp_path_factory):
    return tmp_path_factory.mktemp("profile") / "calls"


@pytest.fixture(scope="module")
def nodes(lasting_services, tiny, calls_log):
    wrapper = [sys.executable, "-c", PROFILED_NODE, str(calls_log)]
    return [
        lasting_services.expert(tiny.gguf, wrapper=wrapper),
        lasting_services.expert(tiny.gguf, wrapper=wrapper, listen="127.0.0.1:0"),
    ]


def python_calls_in_layers(runner):
    """Those from the start of a step's layers to its end."""
    names = []
    try:
        runner.step(
            BATCH,
            lambda: sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_qualname)),
        )
    finally:
        sys.setprofile(None)
    return {name for name in names if "python_calls_in_layers" not in name} - {"GraphRunner.step"}


@pytest.mark.parametrize(
    ("count", "spread"),
    [(1, {}), (2, {}), (2, {"replicas": 2}), (2, {"wire": "compact"}), (2, {"split": "width"})],
    ids=str,
)
def test_steady_decode_runs_no_python_at_either_end(count, spread, nodes, calls_log, tiny):
    with connected(tiny.gguf, nodes[:count], **spread) as fleet:
        runner = make_runner(tiny.gguf, fleet, ISAS[0])

        def is_steady():
            """Tables and buffers are made on first use, and again when the routes change."""
            node_calls, exchanges = calls_log.stat().st_size, fleet.dispatcher.exchanges
            own_calls = [python_calls_in_layers(runner) for _ in range(20)]
            assert fleet.dispatcher.exchanges == exchanges + 20 * LAYERS
            return not any(own_calls) and calls_log.stat().st_size == node_calls > 0

        wait_until(is_steady, timeout_s=20)
        assert all(node.timings.exchanges for node in fleet.nodes)


def test_the_profile_sees_an_exchanger_that_is_written_in_python(tiny):
    runner = make_runner(tiny.gguf, LocalExperts(tiny.gguf), ISAS[0])

    assert python_calls_in_layers(runner) == {
        "LocalExperts.send",
        "LocalExperts.send.<locals>.<lambda>",
    }


def test_an_interrupt_reaches_python_after_the_layer_and_may_drop_the_step(nodes, tiny):
    def drop():
        raise LookupError

    with connected(tiny.gguf, nodes[:1]) as fleet:
        runner = make_runner(tiny.gguf, fleet, ISAS[0])
        expected = runner.step(BATCH, between_layers=drop).copy()

        with pytest.raises(LookupError):
            runner.step(BATCH, runner.interrupt, drop)

        assert fleet.dispatcher.exchanges == LAYERS + 1
        np.testing.assert_array_equal(runner.step(BATCH, between_layers=drop), expected)


def random_layer(rng, layer, tokens):
    ids = rng.integers(0, EXPERTS, (tokens, 3), np.int32)
    hidden = rng.standard_normal((tokens, HIDDEN), np.float32)
    return layer, hidden, ids, rng.random(ids.shape, np.float32)


def received(pending, work):
    pending.receive(sums := np.empty_like(work[1]))
    return sums


@pytest.mark.parametrize("tokens", [1, 3000])
def test_exchanges_in_flight_can_be_received_in_any_order_or_dropped(tokens, nodes, tiny, rng):
    works, local = [random_layer(rng, layer, tokens) for layer in range(3)], LocalExperts(tiny.gguf)
    with connected(tiny.gguf, nodes) as fleet:
        first, dropped, last = (fleet.send(*work) for work in works)
        del dropped

        for pending, work in (last, works[2]), (first, works[0]):
            np.testing.assert_array_equal(
                received(pending, work), received(local.send(*work), work)
            )
        assert [(node.losses, node.link.waited_s) for node in fleet.nodes] == [(0, 0)] * 2
        with pytest.raises(ValueError, match="received already"):
            received(first, works[0])


def test_a_dropped_exchange_is_not_waited_for(nodes, tiny, rng):
    """Or its nodes would be blamed for an answer that nobody reads."""
    with connected(tiny.gguf, nodes) as fleet:
        pending = fleet.send(*random_layer(rng, 0, 9))
        assert all(node.link.waited_s > 0 for node in fleet.nodes)

        del pending

        assert [node.link.waited_s for node in fleet.nodes] == [0, 0]


def test_two_exchanges_in_flight_both_survive_a_lost_node(services, tiny, rng):
    works, local = [random_layer(rng, layer, 9) for layer in range(2)], LocalExperts(tiny.gguf)
    nodes = services.experts(tiny.gguf, [], [])
    with connected(tiny.gguf, nodes) as fleet:
        nodes[0].process.send_signal(signal.SIGSTOP)
        os.waitpid(nodes[0].process.pid, os.WUNTRACED)
        in_flight = [fleet.send(*work) for work in works]
        nodes[0].process.kill()

        for pending, work in zip(in_flight, works, strict=True):
            np.testing.assert_array_equal(
                received(pending, work), received(local.send(*work), work)
            )


def test_a_signal_is_handled_while_a_step_waits_for_a_node(services, tiny):
    node, main_thread = services.expert(tiny.gguf), threading.get_ident()
    with connected(tiny.gguf, [node]) as fleet:
        runner = make_runner(tiny.gguf, fleet, ISAS[0])
        expected = runner.step(BATCH).copy()
        node.process.send_signal(signal.SIGSTOP)
        os.waitpid(node.process.pid, os.WUNTRACED)
        before = signal.signal(signal.SIGUSR1, lambda *_: node.process.send_signal(signal.SIGCONT))
        threading.Timer(0.2, signal.pthread_kill, [main_thread, signal.SIGUSR1]).start()
        try:
            np.testing.assert_array_equal(runner.step(BATCH), expected)
        finally:
            signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_a_step_without_memory_fails_its_largest_request_and_the_others_go_on(error, tiny):
    local = LocalExperts(tiny.gguf)

    def send(layer, hidden, *routing):
        if layer == 1 and len(hidden) >= len(PROMPT):
            raise error
        return local.send(layer, hidden, *routing)

    def request(ids):
        prompt = [pb.Piece(ids=pb.TokenIds(ids=ids))]
        return pb.GenerateRequest(prompt=prompt, max_tokens=30, ignore_eos=True)

    def last_outcome(generation):
        while not (results := generation.outbox.get())[-1].is_last:
            pass
        return results[-1].outcome

    with local_engine(tiny.gguf, SimpleNamespace(send=send)) as (_, submit):
        small, large = submit(request([3, 4])), submit(request(PROMPT))

        assert isinstance(failure := last_outcome(large), Overloaded)
        assert "ran out of memory" in str(failure)
        assert last_outcome(small).usage.completion_tokens == 30


@pytest.mark.parametrize("weight", [math.inf, math.nan, -1.0])
def test_a_node_with_an_impossible_weight_is_refused(weight):
    description = DescribeResponse(capacity=Capacity(weight=weight))

    with pytest.raises(MoesplitError, match=f"gives its --weight as {weight}"):
        check_capacity(Address.parse(":1"), description)


def test_absurd_weights_and_times_cost_no_token(nodes, tiny, rng, monkeypatch):
    def lie(address, reply):
        reply.compute_ns = 2**63 - 1

    Spy(monkeypatch).edit_reply = lie
    table = _kernels.Table
    monkeypatch.setattr(_kernels, "Table", lambda links, _, rest: table(links, [1e308] * 2, rest))
    work = random_layer(rng, 0, 5000)
    expected = [
        received(LocalExperts(tiny.gguf).send(*half), half)
        for half in ((0, *(x[part] for x in work[1:])) for part in (slice(2500), slice(2500, None)))
    ]
    with connected(tiny.gguf, nodes, replicas=2) as fleet:
        for _ in range(3):
            np.testing.assert_array_equal(received(fleet.send(*work), work), np.vstack(expected))
