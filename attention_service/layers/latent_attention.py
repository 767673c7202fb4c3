"""Multi-head latent attention (MLA), whose cache holds one latent and one rotary key a token.

The key projection is folded into the queries, and the value projection follows the softmax. That
form is used for prompts too: switching to expanded keys would change the bits with the chunk size.
"""

from dataclasses import dataclass

from attention_service.layers.basic import Linear, project
from attention_service.layers.indexer import Indexer
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import UNGROUPED, Grouping, Heads, Norm, Ops, Tensor, Update, Weights
from moesplit.weights.checkpoint import Checkpoint

_LATENT_EPSILON = 1e-6  # as the models were trained, whatever their other norms use


@dataclass(frozen=True, slots=True)
class LatentSizes:
    latent: int
    plain: int  # the part of a head's key that is not rotated
    rotary: int
    value: int

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "LatentSizes":
        # Where the `_mla` keys are present, the plain ones describe the cache instead.
        key, value = (
            checkpoint.count(f"attention.{role}_length_mla")
            or checkpoint.size(f"attention.{role}_length")
            for role in ("key", "value")
        )
        rotary = checkpoint.count("rope.dimension_count")
        if rotary >= key:
            raise checkpoint.error(f"rotates {rotary} values of keys that have only {key}")
        return cls(checkpoint.size("attention.kv_lora_rank"), key - rotary, rotary, value)


def _head_matrices(
    loader: Loader, name: str, heads: int, sizes: LatentSizes
) -> tuple[Linear, Linear]:
    """[heads, latent, plain] for the queries, and [heads, value, latent] for the results."""
    load = loader.ops.load_matrix
    latent = sizes.latent
    plain = sizes.plain
    value = sizes.value
    if not loader.has(f"{name}_k_b.weight"):  # the oldest layout, which is the checkpoint's own
        period = plain + value
        both = loader.tensor(f"{name}_kv_b.weight", heads * period, latent)
        scale = loader.scale(f"{name}_kv_b")
        return (
            Linear(load(both.rows(0, plain, period).stacked(heads), transposed=True), None, scale),
            Linear(load(both.rows(plain, value, period).stacked(heads)), None, scale),
        )

    def stack(role: str, rows: int, columns: int) -> Linear:
        """ik_llama.cpp writes these flat, and keeps the tensor that they were made from."""
        tensor = loader.checkpoint.tensors.get(f"{name}_{role}.weight")
        shape = (heads * rows,) if tensor and len(tensor.shape) == 2 else (heads, rows)
        matrices = loader.tensor(f"{name}_{role}.weight", *shape, columns).stacked(heads)
        return Linear(load(matrices), None, loader.scale(f"{name}_{role}"))

    loader.skip([f"{name}_kv_b.{part}" for part in ("weight", "scale", "input_scale")])
    return stack("k_b", latent, plain), stack("v_b", value, latent)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    norm: Norm
    q_down: tuple[Linear, Norm] | None  # the smallest models project queries in one step
    q: list[Linear]  # the plain part, and any rotary one
    kv_down: list[Linear]  # the latent, and any rotary key
    latent_norm: Norm
    key_up: Linear
    value_up: Linear
    output: Linear
    cache: Weights
    sizes: LatentSizes
    scale: float
    indexer: Indexer | None
    grouping: Grouping = UNGROUPED
    gate: Linear | None = None  # on the heads' results

    @classmethod
    def load(
        cls,
        loader: Loader,
        layer: int,
        sizes: LatentSizes,
        scale: float,
        indexer: Indexer | None = None,
        sparse: bool = False,
        epsilon: float = _LATENT_EPSILON,
    ) -> "LatentAttention":
        """A sparse layer without an indexer takes the choice of the one before."""
        name = f"blk.{layer}.attn"
        hidden = loader.hidden
        heads = loader.checkpoint.size("attention.head_count", layer=layer)
        q_down = None
        q_name = f"{name}_q"
        q_columns = hidden
        if indexer or not loader.has(f"{q_name}.weight"):
            q_name = f"{name}_q_b"
            q_columns = loader.tensor(f"{name}_q_a.weight", None, hidden).shape[0]
            q_down = (
                loader.linear(f"{name}_q_a", q_columns, hidden),
                loader.norm(f"{name}_q_a_norm", q_columns, epsilon),
            )
        key_up, value_up = _head_matrices(loader, name, heads, sizes)
        rotary = [sizes.rotary] if sizes.rotary else []
        return cls(
            norm=loader.norm(f"{name}_norm", hidden),
            q_down=q_down,
            q=loader.linears(q_name, [sizes.plain, *rotary], q_columns, heads),
            kv_down=loader.linears(f"{name}_kv_a_mqa", [sizes.latent, *rotary], hidden),
            latent_norm=loader.norm(f"{name}_kv_a_norm", sizes.latent, epsilon),
            key_up=key_up,
            value_up=value_up,
            output=loader.linear(f"{name}_output", hidden, heads * sizes.value),
            cache=loader.ops.new_latent_cache(sizes.latent, sizes.rotary, sparse),
            sizes=sizes,
            scale=scale,
            indexer=indexer,
        )

    def __call__(self, ops: Ops, h: Tensor, context: StepContext) -> Update:
        queries, keys = self._project(ops, h, context)
        heads = ops.latent_attention(  # [tokens, heads * latent]
            self.key_up.by_heads(ops, queries[0]),
            self._rotary_part(queries, context),
            self._latent(keys[0]),
            self._rotary_part(keys, context),
            *(self.cache, self.scale, context.chosen, self.grouping),
        )
        heads = self.value_up.by_heads(
            ops, ops.select_outputs(heads) if context.outputs_only else heads
        )
        if self.gate:
            gate = self.gate(ops, ops.select_outputs(h) if context.outputs_only else h)
            heads = ops.activate("glu", gate, heads)
        return Update(self.output.branch(ops, heads))

    def store_keys(self, ops: Ops, h: Tensor, context: StepContext) -> None:
        keys = project(ops, h, *self.kv_down)
        rotary = self._rotary_part(keys, context)
        ops.store_keys(self.cache, self._latent(keys[0]), *([rotary] if rotary else []))
        if self.indexer:
            self.indexer.store_keys(ops, h, context)

    def _latent(self, x: Tensor) -> Heads:
        return Heads(x, self.sizes.latent, self.latent_norm.vector, self.latent_norm.epsilon)

    def _rotary_part(self, parts: list[Tensor], context: StepContext) -> Heads | None:
        """In a model without RoPE, it is like the other."""
        if not self.sizes.rotary:
            return None
        angles = context.angles[0] if context.angles else None
        return Heads(parts[1], self.sizes.rotary, angles=angles, adjacent=True)

    def _project(
        self, ops: Ops, h: Tensor, context: StepContext
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The parts of the queries, and of the key. An indexer chooses on the way."""
        count = len(self.q)
        if not self.q_down:
            parts = project(ops, h, *self.q, *self.kv_down)
            return parts[:count], parts[count:]
        down, norm = self.q_down
        if not self.indexer:
            q, *keys = project(ops, h, down, *self.kv_down)
            return project(ops, norm(ops, q), *self.q), keys
        q, *parts = project(ops, h, down, *self.kv_down, *self.indexer.inputs)
        *queries, index_q = project(ops, norm(ops, q), *self.q, self.indexer.queries)
        context.chosen = self.indexer(ops, index_q, parts[count:], context)
        return queries, parts[:count]
