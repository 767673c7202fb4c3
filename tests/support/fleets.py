"""Helpers for tests of several nodes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

from attention_service.fleet.fleet import Fleet
from moesplit.config.groups import FleetConfig
from moesplit.net.address import Address
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from tests.support.generating import complete
from tests.support.models.families import EXPERTS, HIDDEN, LAYERS
from tests.support.services import patched, wait_until

PROMPT = list(range(10, 60))
NATIVE = ("--device", "cpu", "--threads", 1)
EXPERT_BYTES = 3 * 64 * HIDDEN * 4  # of the tiny Granite


def memory_for(experts):
    """A budget this small is halved."""
    return ["--memory", 2 * experts * EXPERT_BYTES]


def before_loads(statement):
    """A wrapper for a node's command, which runs this before each batch of loads or evictions."""
    return patched(
        "import os, time",
        "from expert_service import loader",
        "advance, loader._RETRY_S = loader.ExpertLoader._advance, 0.05",
        "def hindered(self):",
        f"    {statement}",
        "    return advance(self)",
        "loader.ExpertLoader._advance = hindered",
    )


def cold_until(gate):
    return before_loads(f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)")


@contextmanager
def connected(path, nodes, security=None, **config):
    texts = [getattr(node, "address", node) for node in nodes]
    sources = [text if text.startswith("@") else Address.parse(text) for text in texts]
    with closing(Fleet(Checkpoint(path), sources, FleetConfig(**config), security)) as fleet:
        fleet.connect()
        yield fleet


def settled(client, count):
    """The status, once so many nodes serve with just their shares."""

    def check():
        status = client.status()
        serving = [node for node in status.nodes if node.state == pb.NodeStatus.STATE_SERVING]
        done = all(node.experts_held == node.experts_assigned for node in serving)
        return done and len(serving) == count and not status.problem and status

    return wait_until(check)


class Work:
    """An exchange for each layer, and what a fleet first answered."""

    def __init__(self, fleet, rng, tokens=20, top_k=3, layers=range(LAYERS)):
        self._fleet = fleet
        self._layers = layers
        ids = rng.random((tokens, EXPERTS)).argsort(axis=1)[:, :top_k].astype(np.int32)
        self._inputs = (
            rng.standard_normal((tokens, HIDDEN), np.float32),
            ids,
            rng.random(ids.shape, np.float32),
        )
        self.expected = self.run()

    def run(self, fleet=None, meanwhile=lambda: None):
        fleet, sums = (
            fleet or self._fleet,
            np.full((LAYERS, *self._inputs[0].shape), np.nan, np.float32),
        )
        for layer in self._layers:
            pending = fleet.send(layer, *self._inputs)
            meanwhile()
            pending.receive(sums[layer])
        return sums

    def check(self, fleet=None, **options):
        np.testing.assert_array_equal(self.run(fleet, **options), self.expected)


@contextmanager
def streaming(client, reference, streams=2):
    """Keeps requests running through the block. None may fail, or differ from the reference's."""
    prompts = [PROMPT[index:] for index in range(streams)]
    expected = [complete(reference, prompt, max_tokens=40).tokens for prompt in prompts]
    done, counts = threading.Event(), [0] * streams

    def stream(index):
        while not (done.is_set() and counts[index] > 1):
            assert complete(client, prompts[index], max_tokens=40).tokens == expected[index]
            counts[index] += 1

    with ThreadPoolExecutor(streams) as pool:
        futures = [pool.submit(stream, index) for index in range(streams)]
        try:
            wait_until(lambda: all(counts) or any(future.done() for future in futures))
            yield counts
        finally:
            done.set()
            for future in futures:
                future.result()
