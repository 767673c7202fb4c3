"""Runs steps of a model that is only experts, and holds every layer's sums to the file's."""

import numpy as np
import torch

from attention_service.batch import Chunk, StepBatch
from attention_service.ops import Routing
from attention_service.runner.graph_runner import GraphRunner
from tests.support.device_experts.late import LateBackend, LateDevice, LateOps
from tests.support.device_experts.parts import (
    ExactNodes,
    ManualFiller,
    device_experts,
    random_routing,
)
from tests.support.models.blocks import token_errors


class Steps:
    prediction = None

    def __init__(self, file, experts, nodes, device):
        self._file = file
        self._rng = np.random.default_rng(0)
        self._layers, self._experts = experts.cache.table.shape
        self._shape = file.checkpoint.size("embedding_length"), self._experts, experts.top_k
        self.passes = 0
        self.change_topic()
        self.runner = GraphRunner(self, LateBackend(device), nodes, experts)
        experts.start()

    def change_topic(self, strength=2):
        self.popularity = strength * self._rng.standard_normal((self._layers, self._experts))

    def run(self, tokens, on_start=lambda: None, between_layers=lambda: None):
        """Returns each layer's ids."""
        self._inputs = [
            random_routing(self._rng, tokens, *self._shape, popularity)
            for popularity in self.popularity
        ]
        batch = StepBatch.pack([Chunk([0] * tokens, 0, [0], 1)])
        self.runner.step(batch, on_start, between_layers)
        for layer, sums in enumerate(self._sums):
            errors = token_errors(sums.numpy(), self._file.sums(layer, *self._inputs[layer]))
            assert errors.max() < 1e-4, f"layer {layer} is wrong"
        return [ids for _, ids, _ in self._inputs]

    def embed(self, token_ids):
        return None

    def __call__(self, ops, experts, embedded):
        self.passes += 1
        self._sums = []
        for layer, arrays in enumerate(self._inputs):
            hidden, ids, weights = map(torch.from_numpy, arrays)
            experts.send(layer, hidden, Routing(ids, weights), False)
            self._sums.append(experts.receive())
        return self._sums[-1]


class Served:
    def __init__(self, file, share, streaming="never"):
        device = LateDevice()
        self.nodes = ExactNodes(file)
        self.filler = ManualFiller()
        parts = {"ops": LateOps(device, lambda _: None), "transfers": device, "filler": self.filler}
        self.experts = device_experts(file.checkpoint, self.nodes, share, streaming, **parts)
        self.steps = Steps(file, self.experts, self.nodes, device)
        self.table = self.experts.cache.table

    def decode(self, tokens):
        for _ in range(tokens):
            self.steps.run(1)
            self.filler.run()
