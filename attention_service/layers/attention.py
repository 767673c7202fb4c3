"""Attention whose heads share keys and values in groups."""

from dataclasses import dataclass
from typing import Literal

from attention_service.layers.basic import Linear, branches
from attention_service.layers.indexer import GroupIndexer
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import UNGROUPED, Branch, Heads, Norm, Ops, Tensor, Update, Weights
from moesplit.weights.checkpoint import Checkpoint


def head_size(checkpoint: Checkpoint, suffix: str = "") -> int:
    size = checkpoint.count(f"attention.key_length{suffix}")
    if not size:
        heads = checkpoint.size("attention.head_count", layer=0)
        size = checkpoint.size(
            f"attention.key_length{suffix}", checkpoint.size("embedding_length") // heads
        )
    if checkpoint.size(f"attention.value_length{suffix}", size) != size:
        raise checkpoint.error("has keys and values of different sizes, which is not supported")
    return size


def _inputs(
    loader: Loader, name: str, q_sizes: list[int], heads: int, kv_rows: int, roles: str
) -> list[Linear]:
    """The parts of the queries, and then those of the keys and values that `roles` names."""
    hidden = loader.hidden
    fused = f"{name}_qkv"
    if loader.has(f"{fused}.weight"):
        return [
            *loader.linears(fused, q_sizes, hidden, heads, (0, 2 * kv_rows)),
            *loader.linears(fused, [kv_rows] * 2, hidden, 1, (heads * sum(q_sizes), 0)),
        ]
    return [
        *loader.linears(f"{name}_q", q_sizes, hidden, heads),
        *(loader.linear(f"{name}_{role}", kv_rows, hidden) for role in roles),
    ]


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm | None
    inputs: list[Linear]  # queries, their gates if any, keys, and values unless they are the keys
    is_gated: bool
    query_norm: Norm | None
    key_norm: Norm | None
    output: Linear
    cache: Weights
    sinks: Weights | None
    head_dim: int
    adjacent_rope: bool
    scale: float
    window: int
    rope: int | None = 0  # which of the model's
    value_norm: Norm | None = None
    output_norm: Norm | None = None
    indexer: GroupIndexer | None = None

    @classmethod
    def load(
        cls,
        loader: Loader,
        layer: int,
        *,
        size: int | None = None,
        adjacent_rope: bool = False,
        qk_norm: Literal["head", "whole"] | None = None,
        scale: float | None = None,
        window: int = 0,
        sinks: bool = False,
        gated: bool = False,
        keys_as_values: bool = False,
        has_norm: bool = True,
        indexer: GroupIndexer | None = None,
    ) -> "Attention":
        checkpoint = loader.checkpoint
        hidden = loader.hidden
        name = f"blk.{layer}.attn"
        size = size or head_size(checkpoint)
        heads = checkpoint.size("attention.head_count", layer=layer)
        kv_heads = checkpoint.size("attention.head_count_kv", heads, layer)
        if heads % kv_heads:
            raise checkpoint.error(f"has {heads} heads, which {kv_heads} KV heads do not divide")
        query_norm, key_norm = (
            loader.norm(f"{name}_{role}_norm", size if qk_norm == "head" else count * size)
            if qk_norm
            else None
            for role, count in (("q", heads), ("k", kv_heads))
        )
        window = min(window, 2**31 - 1)
        roles = "k" if keys_as_values else "kv"
        return cls(
            norm=loader.norm(f"{name}_norm", hidden) if has_norm else None,
            inputs=_inputs(loader, name, [size] * (1 + gated), heads, kv_heads * size, roles),
            is_gated=gated,
            query_norm=query_norm,
            key_norm=key_norm,
            output=loader.linear(f"{name}_output", hidden, heads * size),
            cache=loader.ops.new_cache(kv_heads, size, window, sparse=bool(indexer)),
            sinks=loader.ops.load_vector(loader.tensor(f"{name}_sinks.weight", heads).floats())
            if sinks
            else None,
            head_dim=size,
            adjacent_rope=adjacent_rope,
            scale=scale or size**-0.5,
            window=window,
            indexer=indexer,
        )

    def __call__(self, ops: Ops, h: Tensor, context: StepContext) -> Update:
        parts = branches(ops, h, *self.inputs, *(self.indexer.inputs if self.indexer else ()))
        chosen = None
        if self.indexer:
            *parts, q, key = parts
            chosen = self.indexer(ops, q.finished(ops), key.finished(ops), context)
        angles = None if self.rope is None else context.angles[self.rope]
        heads = ops.attention(
            self._heads(parts[0], self.query_norm, angles),
            self._heads(parts[1 + self.is_gated], self.key_norm, angles),
            self._heads(parts[-1], self.value_norm, None),
            *(self.cache, self.scale, self.window, self.sinks),
            parts[1].finished(ops) if self.is_gated else None,
            chosen,
            self.indexer.grouping if self.indexer else UNGROUPED,
        )
        if context.outputs_only:
            heads = ops.select_outputs(heads)
        return Update(self.output.branch(ops, heads), norm=self.output_norm)

    def store_keys(self, ops: Ops, h: Tensor, context: StepContext) -> None:
        k, v = branches(ops, h, *self.inputs[-2:])
        angles = None if self.rope is None else context.angles[self.rope]
        keys = self._heads(k, self.key_norm, angles)
        ops.store_keys(self.cache, keys, self._heads(v, self.value_norm, None))
        if self.indexer and self.indexer.pooler:
            self.indexer.pooler(ops, context, self.indexer.inputs[1](ops, h))

    def _heads(self, x: Branch, norm: Norm | None, angles: Tensor | None) -> Heads:
        vector, epsilon = (norm.vector, norm.epsilon) if norm else (None, 0.0)
        return Heads(x.values, self.head_dim, vector, epsilon, angles, self.adjacent_rope, x.bias)
