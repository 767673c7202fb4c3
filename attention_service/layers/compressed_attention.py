"""DeepSeek-V4's attention: over a short window, and over entries that each pool many tokens.

One vector is both key and value for all heads. So the rotation of its end is undone on the result.
"""

from dataclasses import dataclass, replace

import numpy as np

from attention_service.layers.attention import head_size
from attention_service.layers.basic import Linear, project
from attention_service.layers.indexer import IndexerSizes
from attention_service.layers.loader import Loader
from attention_service.layers.pooling import Pooler
from attention_service.layers.rope import Rope
from attention_service.layers.step_context import StepContext
from attention_service.ops import Norm, Ops, Past, Tensor, Update, Weights

_INDEXED_RATIO = 4  # its groups overlap, and an indexer chooses among them
_WIDEST_WINDOW = 4096


class Ropes:
    """Those that the layers ask for, each listed once."""

    def __init__(self, plain: Rope, compressed: Rope) -> None:
        self.used: list[Rope] = []
        self._kinds = {False: plain, True: compressed}
        self._indices: dict[tuple[bool, int, int, int], int] = {}

    def index(self, is_compressed: bool, size: int, lag: int = 0, sign: int = 1) -> int:
        """Of the one that turns the end of a head of this size. The first pairs stand still."""
        key = is_compressed, size, lag, sign
        if key not in self._indices:
            turning = self._kinds[is_compressed].frequencies
            self._indices[key] = len(self.used)
            self.used.append(Rope(np.pad(sign * turning, (size // 2 - len(turning), 0)), 1.0, lag))
        return self._indices[key]


@dataclass(frozen=True, slots=True)
class _Compressor:
    inputs: list[Linear]  # values and logits
    pooler: Pooler

    @classmethod
    def load(cls, loader: Loader, name: str, size: int, ratio: int, ropes: Ropes) -> "_Compressor":
        overlaps = ratio == _INDEXED_RATIO
        pooler = replace(
            Pooler.load(loader, size, ratio, f"{name}_ape.weight", overlaps),
            norm=loader.norm(f"{name}_norm", size),
            rope=ropes.index(True, size, lag=ratio - 1),
            adjacent_rope=True,
        )
        rows = size << overlaps
        return cls(
            [loader.linear(f"{name}_{role}", rows, loader.hidden) for role in ("kv", "gate")],
            pooler,
        )


@dataclass(frozen=True, slots=True)
class _Indexer:
    queries: Linear
    weights: Linear
    compressor: _Compressor
    sizes: IndexerSizes
    rope: int

    @classmethod
    def load(cls, loader: Loader, layer: int, rank: int, ropes: Ropes) -> "_Indexer":
        name = f"blk.{layer}.indexer"
        sizes = IndexerSizes.read(loader)
        return cls(
            loader.linear(f"{name}.attn_q_b", sizes.heads * sizes.size, rank),
            loader.linear(f"{name}.proj", sizes.heads, loader.hidden),
            _Compressor.load(loader, f"{name}_compressor", sizes.size, _INDEXED_RATIO, ropes),
            sizes,
            ropes.index(True, sizes.size),
        )

    def __call__(self, ops: Ops, h: Tensor, latent_q: Tensor, context: StepContext) -> Tensor:
        pooler = self.compressor.pooler
        weights, *members = project(ops, h, self.weights, *self.compressor.inputs)
        pooler(ops, context, *members)
        q = ops.rope(self.queries(ops, latent_q), context.angles[self.rope], self.sizes.size, True)
        return ops.choose_entries(q, weights, pooler.entries, self.sizes.top_k)


@dataclass(frozen=True, slots=True)
class CompressedAttention:
    norm: Norm
    inputs: list[Linear]  # the queries' latent, the key, and what any compressor takes
    latent_norm: Norm
    queries: Linear
    query_norm: Norm
    key_norm: Norm
    window: Weights  # a history
    pooler: Pooler | None
    indexer: _Indexer | None
    sinks: Weights
    group_outputs: Linear
    output: Linear
    size: int
    rope: int
    inverse_rope: int

    @classmethod
    def load(cls, loader: Loader, layer: int, ropes: Ropes) -> "CompressedAttention":
        checkpoint = loader.checkpoint
        name = f"blk.{layer}.attn"
        hidden = loader.hidden
        size = head_size(checkpoint)
        heads, rank, window, groups, group_rank = (
            checkpoint.size(f"attention.{key}")
            for key in (
                "head_count",
                "q_lora_rank",
                "sliding_window",
                "output_group_count",
                "output_lora_rank",
            )
        )
        if heads % groups or not 1 < window <= _WIDEST_WINDOW:
            raise checkpoint.error(
                f"cannot have {heads} heads in {groups} groups, with a window of {window}"
            )
        inputs = [
            loader.linear(f"{name}_q_a", rank, hidden),
            loader.linear(f"{name}_kv", size, hidden),
        ]
        ratio = checkpoint.count("attention.compress_ratios", layer=layer)
        pooler = None
        if ratio:
            compressor = _Compressor.load(loader, f"{name}_compressor", size, ratio, ropes)
            inputs += compressor.inputs
            pooler = compressor.pooler
        stack = loader.tensor(
            f"{name}_output_a.weight", groups * group_rank, heads // groups * size
        )
        return cls(
            norm=loader.norm(f"{name}_norm", hidden),
            inputs=inputs,
            latent_norm=loader.norm(f"{name}_q_a_norm", rank),
            queries=loader.linear(f"{name}_q_b", heads * size, rank),
            query_norm=loader.plain_norm(size),
            key_norm=loader.norm(f"{name}_kv_a_norm", size),
            window=loader.ops.new_history(window - 1, size),
            pooler=pooler,
            indexer=_Indexer.load(loader, layer, rank, ropes) if ratio == _INDEXED_RATIO else None,
            sinks=loader.ops.load_vector(loader.vector(f"{name}_sinks.weight", heads)),
            group_outputs=Linear(
                loader.ops.load_matrix(stack.stacked(groups)),
                None,
                loader.scale(f"{name}_output_a"),
            ),
            output=loader.linear(f"{name}_output_b", hidden, groups * group_rank),
            size=size,
            rope=ropes.index(ratio > 0, size),
            inverse_rope=ropes.index(ratio > 0, size, sign=-1),
        )

    def __call__(self, ops: Ops, h: Tensor, context: StepContext) -> Update:
        angles = context.angles[self.rope]
        latent_q, key, *members = project(ops, h, *self.inputs)
        latent_q = self.latent_norm(ops, latent_q)
        recent = self._remember(ops, key, angles)
        if self.pooler:
            self.pooler(ops, context, *members)
        chosen = self.indexer(ops, h, latent_q, context) if self.indexer else None
        entries = self.pooler.entries if self.pooler else None

        heads = ops.rope(self.query_norm(ops, self.queries(ops, latent_q)), angles, self.size, True)
        heads = ops.compressed_attention(
            heads, recent, entries, chosen, self.size**-0.5, self.sinks
        )
        heads = ops.rope(heads, context.angles[self.inverse_rope], self.size, True)
        if context.outputs_only:
            heads = ops.select_outputs(heads)
        return Update(self.output.branch(ops, self.group_outputs.by_heads(ops, heads)))

    def store_keys(self, ops: Ops, h: Tensor, context: StepContext) -> None:
        """For a layer that compresses nothing."""
        self._remember(ops, self.inputs[1](ops, h), context.angles[self.rope])

    def _remember(self, ops: Ops, key: Tensor, angles: Tensor) -> Past:
        recent = Past(ops.rope(self.key_norm(ops, key), angles, self.size, True), self.window)
        ops.remember(recent)
        return recent
