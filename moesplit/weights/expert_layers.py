"""Finds a layer's experts in a checkpoint, and describes them so that services can compare."""

import hashlib
from dataclasses import dataclass

from moesplit._kernels import Activation, panel_bytes
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.tensors import Tensor

_HASHED_BYTES = 4096
_ACTIVATIONS = {"gpt-oss": Activation.CLAMPED_SWIGLU, "gemma4": Activation.GEGLU}


@dataclass(frozen=True, slots=True)
class ExpertLayer:
    index: int
    router: Tensor  # [experts, hidden]
    gate: Tensor  # [experts, width, hidden]
    up: Tensor  # [experts, width, hidden]
    down: Tensor  # [experts, hidden, width]
    biases: tuple[Tensor, ...]  # none, or one for each of the three: [experts, rows]
    activation: Activation
    scales: Tensor | None  # Gemma's factor on each one's output, which the router applies

    @classmethod
    def find(cls, checkpoint: Checkpoint, index: int) -> "ExpertLayer":
        experts = checkpoint.size("expert_count")
        hidden = checkpoint.size("embedding_length")
        prefix = f"blk.{index}.ffn_"
        family = checkpoint.architecture

        def tensor(name: str, *shape: int | None) -> Tensor:
            checkpoint.seek(index, prefix + name)
            return checkpoint.tensor(prefix + name, experts, *shape)

        down = tensor("down_exps.weight", hidden, None)
        width = down.shape[2]
        fused = "gate_up_exps.weight"
        checkpoint.seek(index, f"{prefix}gate_exps.weight", prefix + fused)
        if prefix + fused in checkpoint.tensors:
            both = tensor(fused, 2 * width, hidden)
            gate, up = (both.rows(row, width, 2 * width).stacked(experts) for row in (0, width))
        else:
            gate, up = (tensor(f"{role}_exps.weight", width, hidden) for role in ("gate", "up"))
        biases: tuple[Tensor, ...] = ()
        if family == "gpt-oss" or f"{prefix}down_exps.bias" in checkpoint.tensors:
            rows = {"gate": width, "up": width, "down": hidden}
            biases = tuple(tensor(f"{role}_exps.bias", rows[role]) for role in rows)
        router = tensor("gate_inp.weight", hidden)
        activation = _ACTIVATIONS.get(family, Activation.SWIGLU)
        scales = tensor("down_exps.scale") if family == "gemma4" else None
        self = cls(index, router, gate, up, down, biases, activation, scales)
        for name in checkpoint.tensors:
            if name.startswith(prefix) and "_exps." in name and name not in self.names:
                raise checkpoint.unknown_tensor(name)
        return self

    @property
    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down

    @property
    def expert_bytes(self) -> int:
        """The memory that one takes on a node, repacked into panels of 32 rows."""
        return sum(-(-t.shape[1] // 32) * panel_bytes(t.type, t.shape[2]) for t in self.matrices)

    @property
    def names(self) -> set[str]:
        return {t.name for t in (self.router, *self.matrices, *self.biases, self.scales) if t}

    def outline(self) -> pb.ExpertLayer:
        """What every quantisation of the model has in common. Reads only the router."""
        experts, width, hidden = self.gate.shape
        return pb.ExpertLayer(
            layer=self.index,
            expert_count=experts,
            hidden_size=hidden,
            expert_width=width,
            activation=pb.Activation.Value(f"ACTIVATION_{self.activation.name}"),
            biased=bool(self.biases),
            router_hash=hashlib.sha256(self.router.floats().tobytes()).digest(),
        )

    def describe(self) -> pb.ExpertLayer:
        """Also reads a few KiB of the experts."""
        layer = self.outline()
        for entry, tensor in (layer.gate, self.gate), (layer.up, self.up), (layer.down, self.down):
            entry.type = tensor.type
            entry.head_hash = hashlib.sha256(tensor.data.flat[:_HASHED_BYTES].tobytes()).digest()
        return layer
