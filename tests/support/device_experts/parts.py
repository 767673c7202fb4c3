"""A file with nothing but experts, and what serves it, all in the test's own process."""

import itertools
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch

from attention_service.backends.device_experts.experts import TorchDeviceExperts
from attention_service.backends.device_experts.streams import transfers_for
from attention_service.backends.torch.experts import PlainExpertOps
from attention_service.memory.expert_memory import ExpertMemory, ExpertSizes
from benchmarks.models.random_models import plain_vocabulary, write_header
from expert_service import sharing
from expert_service.file_store import FileStore
from moesplit.host.cpu import Cpu
from moesplit.net.address import Address
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.fingerprints import remember_contents
from tests.support.models.blocks import random_weights

ROLES = ("gate", "up", "down")
CPU = torch.device("cpu")


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


_ACTIVATIONS = {
    "qwen3moe": lambda g, u: g * _sigmoid(g) * u,
    "gemma4": lambda g, u: _gelu(g) * u,
    "gpt-oss": lambda g, u: g.clip(max=7) * _sigmoid(1.702 * g.clip(max=7)) * (u.clip(-7, 7) + 1),
}


@dataclass(frozen=True)
class ExpertFile:
    path: Path
    family: str
    values: dict  # by a tensor's name, as `gguf` reads them

    @property
    def checkpoint(self):
        return Checkpoint(self.path)

    def sums(self, layer, hidden, ids, weights):
        """In f64. A negative id adds nothing."""

        def product(role, expert, x):
            name = f"blk.{layer}.ffn_{role}_exps"
            bias = self.values.get(f"{name}.bias")
            y = x @ self.values[f"{name}.weight"][expert].T
            return y if bias is None else y + bias[expert]

        sums = np.zeros(hidden.shape)
        for expert in np.unique(ids[ids >= 0]):
            rows, choices = np.nonzero(ids == expert)
            x = hidden[rows].astype(np.float64)
            middle = _ACTIVATIONS[self.family](product("gate", expert, x), product("up", expert, x))
            np.add.at(sums, rows, weights[rows, choices, None] * product("down", expert, middle))
        return sums


def write_experts(path, types, hidden=32, width=64, experts=8, top_k=2, family="qwen3moe", seed=0):
    """`types` has those of gate, up and down for each layer."""
    plan = {}
    for layer, kinds in enumerate(types):
        prefix = f"blk.{layer}.ffn_"
        plan[f"{prefix}gate_inp.weight"] = "F32", (experts, hidden)
        shapes = (width, hidden), (width, hidden), (hidden, width)
        for role, kind, shape in zip(ROLES, kinds, shapes, strict=True):
            plan[f"{prefix}{role}_exps.weight"] = kind, (experts, *shape)
            if family == "gpt-oss":
                plan[f"{prefix}{role}_exps.bias"] = "F32", (experts, shape[0])
        if family == "gemma4":
            plan[f"{prefix}down_exps.scale"] = "F32", (experts,)
    keys = {
        "block_count": len(types),
        "embedding_length": hidden,
        "expert_count": experts,
        "expert_used_count": top_k,
    }
    writer = write_header(path, family, keys, plan, plain_vocabulary(260, "qwen2"))
    rng = np.random.default_rng(seed)
    values = {}
    for name, (kind, shape) in plan.items():
        spread = 5 if name.endswith("bias") else 2 * shape[-1] ** -0.5  # biases reach the clamps
        data, values[name] = random_weights(rng, kind, *shape, spread=spread)
        writer.write_tensor_data(data)
    writer.close()
    return ExpertFile(path, family, values)


def random_routing(rng, tokens, hidden, experts, top_k, popularity=0):
    """Hidden states, ids and weights."""
    scores = popularity + rng.gumbel(size=(tokens, experts))
    ids = np.argsort(-scores)[:, :top_k].astype(np.int32)
    states = rng.standard_normal((tokens, hidden), np.float32)
    return states, ids, rng.uniform(0.2, 1, ids.shape).astype(np.float32)


class ExactNodes:
    """Stands for the fleet, with the file's values and no rounding."""

    def __init__(self, file):
        self._file = file
        self.sharing = []  # of SharingNode
        self.sent = []  # each exchange's layer and ids
        self.on_send = lambda: None

    def send(self, layer, hidden, ids, weights):
        self.sent.append((layer, ids.copy()))
        self._sums = self._file.sums(layer, hidden, ids, weights)
        self.on_send()
        return self

    def receive(self, sums):
        sums[:] = self._sums

    def descriptions(self):
        return [node.description for node in self.sharing]

    def spent_ns(self):
        return 0, 0


class SharingNode:
    """A node's store and its offer. The test does its loader's work."""

    _instances = itertools.count()

    def __init__(self, file, strip=(0, 1)):
        self.store = FileStore(file.checkpoint, Cpu.start(1), None)
        self.layers = self.store.caches
        self._cleanup = ExitStack()
        self._errands = SimpleQueue()
        path = sharing.socket_path(Address(), None)
        offer = self._cleanup.enter_context(sharing.offering(path, self.layers, self._errands.put))
        self.description = pb.DescribeResponse(
            name="here",
            layers=self.store.descriptions,
            instance_id=str(next(self._instances)),
            sharing=offer,
        )
        self.load_all(strip)

    def load_all(self, strip=(0, 1)):
        for layer in self.layers:
            layer.reset(*strip)
            layer.load(range(self.store.expert_count))

    def share(self):
        """Once it has been asked to."""
        self._errands.get(timeout=10)()

    def close(self):
        self._cleanup.close()


class ManualFiller(Executor):
    """Runs a fill only when told to."""

    def __init__(self):
        self.jobs = []

    def submit(self, function, *arguments):
        self.jobs.append((Future(), function, arguments))
        return self.jobs[-1][0]

    def run(self):
        while self.jobs:
            future, function, arguments = self.jobs.pop(0)
            future.set_result(function(*arguments))


def device_experts(checkpoint, nodes, share, streaming="never", **parts):
    """With room for that share of the experts."""
    remember_contents(checkpoint, checkpoint.tensors)
    sizes = ExpertSizes.of(checkpoint)
    memory = ExpertMemory.within(sizes, int(share * sizes.total_bytes), streaming)
    usual = {"ops": PlainExpertOps(), "transfers": transfers_for(CPU), "filler": ManualFiller()}
    return TorchDeviceExperts(checkpoint, memory, nodes=nodes, threads=1, **usual | parts)


def attach(experts, nodes, node, pins=True):
    local = experts.sources.nodes
    nodes.sharing.append(node)
    local.follow(nodes.descriptions())
    node.share()
    for _ in range(2 * pins):  # it waits to see a layer unchanged
        local.pin()
