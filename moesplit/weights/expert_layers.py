"""Finds a layer's experts in a checkpoint, and describes them so that services can compare."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from moesplit._kernels import panel_bytes
from moesplit.arrays import Floats
from moesplit.v1 import experts_pb2 as pb
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.gating import Gating
from moesplit.weights.tensors import Tensor

_HASHED_BYTES = 4096


@dataclass(frozen=True, slots=True)
class ExpertLayer:
    index: int
    router: Tensor  # [experts, hidden]
    gate: Tensor  # like up, but with no rows if the activation has no gate
    up: Tensor  # [experts, width, hidden]
    down: Tensor  # [experts, hidden, width]
    biases: tuple[Tensor, ...]  # none, or one for each of the three: [experts, rows]
    scales: tuple[Tensor | None, ...]  # factors on the products of each of the three
    gating: Gating
    weight_scales: Tensor | None  # Gemma's factor on each one's output, which the router applies
    predicts: bool  # it is the prediction block's

    @classmethod
    def find(cls, checkpoint: Checkpoint, index: int) -> "ExpertLayer":
        experts = checkpoint.size("expert_count")
        hidden = checkpoint.expert_hidden
        prefix = f"blk.{index}.ffn_"
        family = checkpoint.architecture

        def tensor(name: str, *shape: int | None) -> Tensor:
            checkpoint.seek(index, prefix + name)
            return checkpoint.tensor(prefix + name, experts, *shape)

        down = tensor("down_exps.weight", hidden, None)
        width = down.shape[2]
        fused = "gate_up_exps.weight"
        gating = Gating.read(checkpoint, index, is_routed=True)
        checkpoint.seek(index, f"{prefix}up_exps.weight", prefix + fused)
        if not gating.has_gate:
            up = tensor("up_exps.weight", width, hidden)
            gate = replace(up, shape=(experts, 0, hidden), data=up.data[:0])
        elif prefix + fused in checkpoint.tensors:
            both = tensor(fused, 2 * width, hidden)
            gate, up = (both.rows(row, width, 2 * width).stacked(experts) for row in (0, width))
        else:
            gate, up = (tensor(f"{role}_exps.weight", width, hidden) for role in ("gate", "up"))
        biases: tuple[Tensor, ...] = ()
        if family == "gpt-oss" or f"{prefix}down_exps.bias" in checkpoint.tensors:
            rows = {"gate": width, "up": width, "down": hidden}
            biases = tuple(tensor(f"{role}_exps.bias", rows[role]) for role in rows)
        router = tensor("gate_inp.weight", checkpoint.size("embedding_length"))
        weight_scales = tensor("down_exps.scale") if family == "gemma4" else None
        stems = [matrix.name.removesuffix(".weight") for matrix in (gate, up, down)]
        scales = [checkpoint.scale_of(stem, experts) for stem in stems]
        if weight_scales:
            scales[2] = None
        self = cls(
            index,
            router,
            gate,
            up,
            down,
            biases,
            tuple(scales),
            gating,
            weight_scales,
            index == checkpoint.prediction_layer,
        )
        for name in checkpoint.tensors:
            is_unknown = name.startswith(prefix) and "_exps." in name and name not in self.names
            if is_unknown and not name.endswith(".input_scale"):
                raise checkpoint.unknown_tensor(name)
        return self

    def scale_values(self) -> list[Floats]:
        """None, or [experts] for each of the three."""
        ones = np.ones(self.up.shape[0], np.float32)
        values = [ones * scale.floats().ravel() if scale else ones for scale in self.scales]
        return values if any(self.scales) else []

    @property
    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down

    @property
    def expert_bytes(self) -> int:
        """The memory that one takes on a node, repacked into panels of 32 rows."""
        return sum(-(-t.shape[1] // 32) * panel_bytes(t.type, t.shape[2]) for t in self.matrices)

    @property
    def names(self) -> set[str]:
        vectors = *self.biases, *self.scales, self.weight_scales
        return {tensor.name for tensor in (self.router, *self.matrices, *vectors) if tensor}

    def outline(self) -> pb.ExpertLayer:
        """What every quantisation of the model has in common. Reads only the router."""
        experts, width, hidden = self.up.shape
        return pb.ExpertLayer(
            layer=self.index,
            expert_count=experts,
            hidden_size=hidden,
            expert_width=width,
            activation=pb.Activation.Value(f"ACTIVATION_{self.gating.activation.name}"),
            gate_limit=self.gating.limits[0],
            up_limit=self.gating.limits[1],
            biased=bool(self.biases),
            predicts=self.predicts,
            router_hash=hashlib.sha256(self.router.floats().tobytes()).digest(),
        )

    def describe(self) -> pb.ExpertLayer:
        """Also reads a few KiB of the experts."""
        layer = self.outline()
        layer.scaled = any(self.scales)
        for entry, tensor in (layer.gate, self.gate), (layer.up, self.up), (layer.down, self.down):
            entry.type = tensor.type
            entry.head_hash = hashlib.sha256(tensor.data.flat[:_HASHED_BYTES].tobytes()).digest()
        return layer
