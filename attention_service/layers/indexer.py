"""The indexers of sparse attention: a few cheap heads that choose which keys the others read.

Each takes the results of its own maps, which share their inputs and their jobs with attention's.
The models' constant factors on the scores are left out, since they change no order.
"""

from dataclasses import dataclass, replace

from attention_service.layers.basic import Linear, project
from attention_service.layers.loader import Loader
from attention_service.layers.pooling import Pooler
from attention_service.layers.step_context import StepContext
from attention_service.ops import Grouping, Heads, Norm, Ops, Tensor, Weights

_EPSILON = 1e-6
_MOST_KEYS = 1 << 16


@dataclass(frozen=True, slots=True)
class IndexerSizes:
    heads: int
    size: int
    top_k: int

    @classmethod
    def read(cls, loader: Loader, group: int = 1) -> "IndexerSizes":
        """The file counts what it chooses in groups of so many."""
        checkpoint = loader.checkpoint
        heads, size, top_k = (
            checkpoint.size(f"attention.indexer.{key}")
            for key in ("head_count", "key_length", "top_k")
        )
        if not group <= top_k <= _MOST_KEYS:
            raise checkpoint.error(
                f"has its indexer choose {top_k} keys; moesplit takes {group} to {_MOST_KEYS}"
            )
        return cls(heads, size, top_k // group)


@dataclass(frozen=True, slots=True)
class Indexer:
    """For latent attention. It ranks single rotated keys, or pooled ones without rotation."""

    queries: Linear
    inputs: list[Linear]  # the heads' weights, the key, and any logits to pool it by
    key_norm: Norm
    key_bias: Weights
    cache: Weights | None
    pooler: Pooler | None
    sizes: IndexerSizes
    adjacent_rope: bool

    @classmethod
    def load(
        cls, loader: Loader, layer: int, adjacent_rope: bool = False, pooled: int = 0
    ) -> "Indexer":
        hidden = loader.hidden
        name = f"blk.{layer}.indexer"
        sizes = IndexerSizes.read(loader, pooled or 1)
        size = sizes.size
        rank = loader.tensor(f"blk.{layer}.attn_q_a.weight", None, hidden).shape[0]
        inputs = [
            loader.linear(f"{name}.proj", sizes.heads, hidden),
            loader.linear(f"{name}.attn_k", size, hidden),
        ]
        pooler = None
        if pooled:
            inputs.append(loader.linear(f"{name}_compressor_gate", size, hidden))
            pooler = Pooler.load(loader, size, pooled, f"{name}_compressor_ape.weight")
        return cls(
            loader.linear(f"{name}.attn_q_b", sizes.heads * size, rank),
            inputs,
            loader.norm(f"{name}.k_norm", size, _EPSILON),
            loader.ops.load_vector(loader.tensor(f"{name}.k_norm.bias", size).floats()),
            None if pooled else loader.ops.new_key_cache(size),
            pooler,
            sizes,
            adjacent_rope,
        )

    def __call__(self, ops: Ops, q: Tensor, parts: list[Tensor], context: StepContext) -> Tensor:
        weights, key, *logits = parts
        keys = self._keys(key, context)
        if self.pooler:
            self.pooler(ops, context, keys.finished(ops), *logits)
            return ops.choose_entries(q, weights, self.pooler.entries, self.sizes.top_k)
        queries = Heads(q, keys.size, angles=keys.angles, adjacent=keys.adjacent)
        return ops.choose_keys(queries, keys, weights, self.cache, self.sizes.top_k)

    def store_keys(self, ops: Ops, h: Tensor, context: StepContext) -> None:
        key, *logits = project(ops, h, *self.inputs[1:])
        keys = self._keys(key, context)
        if self.pooler:
            self.pooler(ops, context, keys.finished(ops), *logits)
        else:
            ops.store_keys(self.cache, keys)

    def _keys(self, key: Tensor, context: StepContext) -> Heads:
        norm = self.key_norm
        keys = Heads(key, self.sizes.size, norm.vector, norm.epsilon, norm_bias=self.key_bias)
        if self.pooler:
            return keys
        return replace(keys, angles=context.angles[0], adjacent=self.adjacent_rope)


@dataclass(frozen=True, slots=True)
class GroupIndexer:
    """For grouped attention. It ranks groups by their mean key, or else by their best one."""

    inputs: list[Linear]  # the queries and the key
    query_norm: Norm
    key_norm: Norm
    cache: Weights | None
    pooler: Pooler | None
    sizes: IndexerSizes
    grouping: Grouping

    @classmethod
    def by_means(cls, loader: Loader, layer: int, ratio: int, lagging_rope: int) -> "GroupIndexer":
        self = cls._load(loader, layer, IndexerSizes.read(loader, ratio), Grouping(ratio))
        pooler = Pooler.load(loader, self.sizes.size, ratio)
        return replace(self, pooler=replace(pooler, norm=self.key_norm, rope=lagging_rope))

    @classmethod
    def by_best_keys(cls, loader: Loader, layer: int) -> "GroupIndexer":
        """Each KV head chooses for itself. A token's own block counts as one of its choices."""
        checkpoint = loader.checkpoint
        sizes = IndexerSizes.read(loader)
        block = checkpoint.size("attention.indexer.block_size")
        if checkpoint.count("attention.indexer.local_blocks") != 1 or min(sizes.top_k, block) < 2:
            raise checkpoint.error(
                "needs its indexer to keep one local block, and to choose others"
            )
        if sizes.heads != checkpoint.size("attention.head_count_kv", layer=layer):
            raise checkpoint.error("needs one head in its indexer for each KV head")
        grouping = Grouping(block, keeps_own=True, choosers=sizes.heads)
        self = cls._load(loader, layer, replace(sizes, top_k=sizes.top_k - 1), grouping)
        return replace(self, cache=loader.ops.new_key_cache(sizes.size))

    @classmethod
    def _load(
        cls, loader: Loader, layer: int, sizes: IndexerSizes, grouping: Grouping
    ) -> "GroupIndexer":
        name = f"blk.{layer}.indexer"
        inputs = [
            loader.linear(f"{name}.q_proj", sizes.heads * sizes.size, loader.hidden),
            loader.linear(f"{name}.k_proj", sizes.size, loader.hidden),
        ]
        query_norm, key_norm = (loader.norm(f"{name}.{role}_norm", sizes.size) for role in "qk")
        return cls(inputs, query_norm, key_norm, None, None, sizes, grouping)

    def __call__(self, ops: Ops, q: Tensor, key: Tensor, context: StepContext) -> Tensor:
        queries, keys = (
            Heads(x, self.sizes.size, norm.vector, norm.epsilon, context.angles[0])
            for x, norm in ((q, self.query_norm), (key, self.key_norm))
        )
        top_k = self.sizes.top_k
        if not self.pooler:
            return ops.choose_blocks(queries, keys, self.cache, top_k, self.grouping.size)
        self.pooler(ops, context, key)
        return ops.choose_entries(queries.finished(ops), None, self.pooler.entries, top_k)
