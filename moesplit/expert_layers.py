"""Finds a layer's experts in a checkpoint, and describes them so that services can compare."""

import hashlib
from dataclasses import dataclass

from moesplit.checkpoint import Checkpoint, Tensor
from moesplit.v1 import experts_pb2 as pb

_HASHED_BYTES = 4096


@dataclass(frozen=True, slots=True)
class ExpertLayer:
    index: int
    router: Tensor  # [experts, hidden]
    gate: Tensor  # [experts, width, hidden]
    up: Tensor  # [experts, width, hidden]
    down: Tensor  # [experts, hidden, width]

    @classmethod
    def find(cls, checkpoint: Checkpoint, index: int) -> "ExpertLayer":
        experts, hidden = checkpoint.size("expert_count"), checkpoint.size("embedding_length")
        gate = checkpoint.tensor(f"blk.{index}.ffn_gate_exps.weight", experts, None, hidden)
        return cls(
            index,
            checkpoint.tensor(f"blk.{index}.ffn_gate_inp.weight", experts, hidden),
            gate,
            checkpoint.tensor(f"blk.{index}.ffn_up_exps.weight", *gate.shape),
            checkpoint.tensor(f"blk.{index}.ffn_down_exps.weight", experts, hidden, gate.shape[1]),
        )

    def describe(self) -> pb.ExpertLayer:
        """Reads the router and a few KiB of the experts."""
        experts, width, hidden = self.gate.shape
        return pb.ExpertLayer(
            layer=self.index,
            expert_count=experts,
            hidden_size=hidden,
            expert_width=width,
            activation=pb.ACTIVATION_SWIGLU,
            router_hash=hashlib.sha256(self.router.floats().tobytes()).digest(),
            gate=_describe_tensor(self.gate),
            up=_describe_tensor(self.up),
            down=_describe_tensor(self.down),
        )


def _describe_tensor(tensor: Tensor) -> pb.ExpertTensor:
    head = tensor.data.reshape(-1)[:_HASHED_BYTES].tobytes()
    return pb.ExpertTensor(type=tensor.type, head_hash=hashlib.sha256(head).digest())
