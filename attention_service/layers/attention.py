"""Attention whose heads share keys and values in groups."""

from dataclasses import dataclass
from typing import Literal

from attention_service.layers.basic import Linear, Norm, project
from attention_service.layers.loader import Loader
from attention_service.ops import Heads, Ops, Tensor, Weights
from moesplit.checkpoint import Checkpoint


def head_size(checkpoint: Checkpoint) -> int:
    heads = checkpoint.size("attention.head_count", layer=0)
    size = checkpoint.size("attention.key_length", checkpoint.size("embedding_length") // heads)
    if checkpoint.size("attention.value_length", size) != size:
        raise checkpoint.error("has keys and values of different sizes, which is not supported")
    return size


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm
    qkv: list[Linear]
    qk_norms: list[Norm]
    output: Linear
    cache: Weights
    sinks: Weights | None
    head_dim: int
    adjacent_rope: bool
    scale: float
    window: int

    @classmethod
    def load(
        cls,
        loader: Loader,
        layer: int,
        *,
        adjacent_rope: bool = False,
        qk_norm: Literal["head", "whole"] | None = None,
        scale: float | None = None,
        window: int = 0,
        sinks: bool = False,
    ) -> "Attention":
        checkpoint, hidden, name = loader.checkpoint, loader.hidden, f"blk.{layer}.attn"
        size, heads = head_size(checkpoint), checkpoint.size("attention.head_count", layer=layer)
        kv_heads = checkpoint.size("attention.head_count_kv", heads, layer)
        if heads % kv_heads:
            raise checkpoint.error(f"has {heads} heads, which {kv_heads} KV heads do not divide")
        widths = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
        return cls(
            norm=loader.norm(f"{name}_norm", hidden),
            qkv=loader.linears(f"{name}_qkv", list(widths.values()), hidden)
            if loader.has(f"{name}_qkv.weight")
            else [loader.linear(f"{name}_{role}", widths[role], hidden) for role in widths],
            qk_norms=[
                loader.norm(f"{name}_{role}_norm", size if qk_norm == "head" else widths[role])
                for role in ("qk" if qk_norm else "")
            ],
            output=loader.linear(f"{name}_output", hidden, widths["q"]),
            cache=loader.ops.new_cache(kv_heads, size),
            sinks=loader.ops.load_vector(loader.tensor(f"{name}_sinks.weight", heads).floats())
            if sinks
            else None,
            head_dim=size,
            adjacent_rope=adjacent_rope,
            scale=scale or size**-0.5,
            window=min(window, 2**31 - 1),
        )

    def __call__(self, ops: Ops, x: Tensor, angles: Tensor, outputs_only: bool) -> Tensor:
        q, k, v = project(ops, self.norm(ops, x), *self.qkv)
        norms = [(norm.vector, norm.epsilon) for norm in self.qk_norms] or [(None, 0.0)] * 2
        q, k = (
            Heads(y, self.head_dim, *norm, angles, self.adjacent_rope)
            for y, norm in zip((q, k), norms, strict=True)
        )
        heads = ops.attention(
            q, k, Heads(v, self.head_dim), self.cache, self.scale, self.window, self.sinks
        )
        return self.output(ops, ops.select_outputs(heads) if outputs_only else heads)
