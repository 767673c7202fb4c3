"""Steps, fills, evictions, cancellations and nodes' deaths, in any order that the events allow."""

import random
import re
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import combinations
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_service.backends import device_experts as package
from attention_service.backends.device_experts import policy
from attention_service.backends.device_experts.own_file import OwnFile
from attention_service.memory import expert_memory
from moesplit.weights.expert_layers import ExpertLayer
from tests.support.device_experts.late import LateDevice, LateOps
from tests.support.device_experts.parts import (
    ExactNodes,
    ManualFiller,
    SharingNode,
    attach,
    device_experts,
)
from tests.support.device_experts.steps import Steps
from tests.support.marks import long

WAITS = [
    "ExpertCache._fill wait",
    "ExpertCache._fill synchronize",
    "Streamer.fetch wait",
    "Streamer.multiply wait",
    "Copier._next_stage synchronize",
    "LocalNodes._arrives synchronize",
    "LocalNodes._unpin synchronize",
]
# Which of the streams for products, fills and prompts run early.
EARLY = [early for count in range(4) for early in combinations(range(3), count)]


@pytest.fixture(scope="module", autouse=True)
def cramped():
    """Many groups in a layer, and a cache that changes at almost every step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expert_memory, "_MOST_BUFFER_BYTES", 50_000)
        patch.setattr(policy, "_MARGIN", 0)
        patch.setattr(policy, "_HALF_LIVES", (1,))
        yield


class Cancelled(Exception):
    pass


class Scenario:
    def __init__(self, file, seed, early, removed_wait=None):
        self.seen = Counter()
        self._file = file
        self._random = random.Random(seed)
        self._cleanup = ExitStack()
        self.device = LateDevice(early, removed_wait, pins_keep_old_pages=seed % 2)
        self._nodes = ExactNodes(file)
        self._nodes.on_send = self._meanwhile
        self._filler = ManualFiller()
        self._experts = device_experts(
            file.checkpoint,
            self._nodes,
            share=0.3,
            streaming="auto" if seed % 3 == 0 else "always",
            ops=LateOps(self.device, self._check_slots),
            transfers=self.device,
            filler=self._filler,
        )
        self._steps = Steps(file, self._experts, self._nodes, self.device)
        checkpoint = file.checkpoint
        layers = [ExpertLayer.find(checkpoint, index) for index in range(4)]
        self._truth = {}
        for layer, stack in self._experts.cache.stacks.items():
            self._truth[layer] = torch.empty(8, stack.form.nbytes, dtype=torch.uint8)
            OwnFile(layers, checkpoint.files).read(layer, range(8), 1, self._truth[layer])

    def play(self, steps):
        with self._cleanup:
            self._restart_nodes()
            assert self._experts.status().pinned == 1
            self.device.on_synchronize = self._during_a_copy
            for _ in range(steps):
                self._step()
                self._meanwhile()
            self._steps.runner.close()
        assert self.device.pinned_bytes == 0
        self.seen["fills"] = self._experts.cache.fills

    def _step(self):
        passes = self._steps.passes
        with suppress(Cancelled):
            self._steps.run(
                self._random.choice([1, 1, 3, 40]), self._meanwhile, self._between_layers
            )
            self.seen["steps"] += 1
        self.seen["reruns"] += self._steps.passes - passes - 1

    def _check_slots(self, stack):
        """Of the cache. A buffer may hold a wrong expert, as long as its step runs again."""
        for layer, cached in self._experts.cache.stacks.items():
            for expert, slot in enumerate(stack.slots.tolist() if stack is cached else ()):
                is_right = slot < 0 or torch.equal(stack.memory[slot], self._truth[layer][expert])
                assert is_right, "a step reads a slot that is being written"

    def _between_layers(self):
        self._meanwhile()
        if self._random.random() < 0.12:
            self.seen["cancellations"] += 1
            raise Cancelled

    def _meanwhile(self):
        local = self._experts.sources.nodes
        chances = {
            self._filler.run: 0.5,
            self._steps.change_topic: 0.1,
            self._evict: 0.15,
            self._load: 0.1,
            local.pin: 0.3,
            self._kill_node: 0.02,
            self._restart_nodes: 0.02,
        }
        for action, chance in chances.items():
            if self._random.random() < chance:
                action()

    def _during_a_copy(self):
        if self._random.random() < 0.2:
            self._evict()
            self._load()

    def _some_layers(self):
        return [layer for node in self._nodes.sharing for layer in node.layers]

    def _evict(self):
        for layer in self._some_layers():
            layer.evict(self._random.randrange(8))

    def _load(self):
        for layer in self._some_layers():
            layer.load(self._random.sample(range(8), 8))

    def _kill_node(self):
        if self._nodes.sharing:
            self._nodes.sharing.pop().close()
            self._experts.sources.nodes.follow(self._nodes.descriptions())
            self.seen["deaths"] += 1

    def _restart_nodes(self):
        self._nodes.sharing.clear()
        for strip in self._random.choice([[(0, 1)], [(0, 2), (1, 2)]]):
            node = SharingNode(self._file, strip)
            self._cleanup.callback(node.close)
            attach(self._experts, self._nodes, node)


@pytest.mark.parametrize("examples", [6, long(400)])
def test_no_step_reads_a_slot_that_is_being_written_or_gives_a_wrong_sum(file, examples):
    seen = Counter()
    waits = set()

    @settings(max_examples=examples)
    @given(st.integers(0, 1 << 30), st.sampled_from(EARLY))
    def play(seed, early):
        scenario = Scenario(file, seed, early)
        scenario.play(30)
        seen.update(scenario.seen)
        waits.update(scenario.device.waits)

    play()

    assert {name for name in seen if seen[name]} == {
        *("steps", "fills", "cancellations", "deaths", "reruns")
    }
    assert waits == set(WAITS)


@pytest.mark.parametrize("wait", WAITS)
def test_without_any_one_wait_that_fails(file, wait):
    def play_many():
        for seed in range(64):
            Scenario(file, seed, EARLY[seed % len(EARLY)], removed_wait=wait).play(30)

    with pytest.raises((AssertionError, IndexError)):  # a table of slots may be wrong too
        play_many()


def test_those_are_all_the_waits():
    sources = Path(package.__file__).parent.glob("*.py")
    text = "".join(path.read_text() for path in sources if path.name != "streams.py")

    waits = re.findall(r"(?:stream(?:\(\))?\.wait\(|\.synchronize\()", text)

    assert len(waits) == len(WAITS)
