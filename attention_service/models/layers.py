"""The layers that model families are built from."""

from dataclasses import dataclass

from attention_service.models.embeddings import Embeddings
from attention_service.ops import Experts, Ops, Tensor, Weights


@dataclass(frozen=True, slots=True)
class Norm:
    vector: Weights
    epsilon: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.vector, self.epsilon)


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm
    qkv: tuple[Weights, Weights, Weights]
    qk_norms: tuple[Norm, Norm] | None
    output: Weights
    cache: Weights
    adjacent_rope: bool
    scale: float
    window: int

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor, outputs_only: bool) -> Tensor:
        q, k, v = ops.project(self.norm(ops, x), *self.qkv)
        if self.qk_norms:
            q, k = self.qk_norms[0](ops, q), self.qk_norms[1](ops, k)
        q, k = ops.rope(q, angles, self.adjacent_rope), ops.rope(k, angles, self.adjacent_rope)
        heads = ops.attention(q, k, v, self.cache, self.scale, self.window)
        return ops.project(ops.select_outputs(heads) if outputs_only else heads, self.output)[0]


@dataclass(frozen=True, slots=True)
class Moe:
    layer: int
    norm: Norm
    scores: Weights
    router: Weights

    def __call__(self, ops: Ops, experts: Experts, x: Tensor, outputs_only: bool) -> Tensor:
        h = self.norm(ops, x)
        routing = ops.route(ops.project(h, self.scores)[0], self.router)
        experts.send(self.layer, h, routing, outputs_only)
        return experts.receive()


@dataclass(frozen=True, slots=True)
class Decoder:
    embed: Embeddings
    rope_frequencies: Weights
    blocks: list[tuple[Attention, Moe]]
    norm: Norm
    head: Weights
    residual_scale: float

    def __call__(self, ops: Ops, experts: Experts, x: Tensor) -> Tensor:
        """x: [tokens, hidden]. Returns [outputs, vocabulary]."""
        angles = ops.rope_angles(self.rope_frequencies)
        for attention, moe in self.blocks:
            # Once the last layer has stored its keys, only tokens that need logits matter.
            last = moe is self.blocks[-1][1]
            attended = attention(ops, x, angles, last)
            x = ops.add(ops.select_outputs(x) if last else x, attended, self.residual_scale)
            x = ops.add(x, moe(ops, experts, x, last), self.residual_scale)
        return ops.project(self.norm(ops, x), self.head)[0]
