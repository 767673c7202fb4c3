"""Multi-head latent attention (MLA), whose cache holds one latent and one rotary key a token.

The key projection is folded into the queries, and the value projection follows the softmax. That
form is used for prompts too: switching to expanded keys would change the bits with the chunk size.
"""

from dataclasses import dataclass

from attention_service.layers.basic import Linear, project
from attention_service.layers.indexer import Indexer
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import Heads, Norm, Ops, Tensor, Update, Weights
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
        rotary = checkpoint.size("rope.dimension_count")
        if rotary >= key:
            raise checkpoint.error(f"rotates {rotary} values of keys that have only {key}")
        return cls(checkpoint.size("attention.kv_lora_rank"), key - rotary, rotary, value)


def _head_matrices(
    loader: Loader, name: str, heads: int, sizes: LatentSizes
) -> tuple[Weights, Weights]:
    """[heads, latent, plain] for the queries, and [heads, value, latent] for the results."""
    load = loader.ops.load_matrix
    latent = sizes.latent
    plain = sizes.plain
    value = sizes.value
    if not loader.has(f"{name}_k_b.weight"):  # the oldest layout, which is the checkpoint's own
        period = plain + value
        both = loader.tensor(f"{name}_kv_b.weight", heads * period, latent)
        return (
            load(both.rows(0, plain, period).stacked(heads), transposed=True),
            load(both.rows(plain, value, period).stacked(heads)),
        )

    def stack(role: str, rows: int, columns: int) -> Weights:
        """ik_llama.cpp writes these flat, and keeps the tensor that they were made from."""
        tensor = loader.checkpoint.tensors.get(f"{name}_{role}.weight")
        shape = (heads * rows,) if tensor and len(tensor.shape) == 2 else (heads, rows)
        return load(loader.tensor(f"{name}_{role}.weight", *shape, columns).stacked(heads))

    loader.skip([f"{name}_kv_b.weight"])
    return stack("k_b", latent, plain), stack("v_b", value, latent)


@dataclass(frozen=True, slots=True)
class LatentAttention:
    norm: Norm
    q_down: tuple[Linear, Norm] | None  # the smallest models project queries in one step
    q: list[Linear]  # the plain and the rotary parts
    kv_down: list[Linear]  # the latent and the rotary key
    latent_norm: Norm
    key_up: Weights
    value_up: Weights
    output: Linear
    cache: Weights
    sizes: LatentSizes
    scale: float
    indexer: Indexer | None

    @classmethod
    def load(
        cls,
        loader: Loader,
        layer: int,
        sizes: LatentSizes,
        scale: float,
        indexer: Indexer | None = None,
        sparse: bool = False,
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
                loader.norm(f"{name}_q_a_norm", q_columns, _LATENT_EPSILON),
            )
        key_up, value_up = _head_matrices(loader, name, heads, sizes)
        return cls(
            norm=loader.norm(f"{name}_norm", hidden),
            q_down=q_down,
            q=loader.linears(q_name, [sizes.plain, sizes.rotary], q_columns, heads),
            kv_down=loader.linears(f"{name}_kv_a_mqa", [sizes.latent, sizes.rotary], hidden),
            latent_norm=loader.norm(f"{name}_kv_a_norm", sizes.latent, _LATENT_EPSILON),
            key_up=key_up,
            value_up=value_up,
            output=loader.linear(f"{name}_output", hidden, heads * sizes.value),
            cache=loader.ops.new_latent_cache(sizes.latent, sizes.rotary, sparse),
            sizes=sizes,
            scale=scale,
            indexer=indexer,
        )

    def __call__(self, ops: Ops, h: Tensor, context: StepContext, outputs_only: bool) -> Update:
        [angles] = context.angles
        q, rotary_q, latent, rotary_k = self._project(ops, h, context)
        heads = ops.latent_attention(  # [tokens, heads * latent]
            ops.project_heads(q, self.key_up),
            Heads(rotary_q, self.sizes.rotary, angles=angles, adjacent=True),
            Heads(latent, self.sizes.latent, self.latent_norm.vector, self.latent_norm.epsilon),
            Heads(rotary_k, self.sizes.rotary, angles=angles, adjacent=True),
            self.cache,
            self.scale,
            context.chosen,
        )
        heads = ops.select_outputs(heads) if outputs_only else heads
        return Update(self.output.branch(ops, ops.project_heads(heads, self.value_up)))

    def _project(self, ops: Ops, h: Tensor, context: StepContext) -> list[Tensor]:
        """The queries' two parts, the latent and the rotary key. An indexer chooses on the way."""
        if not self.q_down:
            return project(ops, h, *self.q, *self.kv_down)
        down, norm = self.q_down
        if not self.indexer:
            q, *keys = project(ops, h, down, *self.kv_down)
            return [*project(ops, norm(ops, q), *self.q), *keys]
        q, *keys, key, weights = project(ops, h, down, *self.kv_down, *self.indexer.key_and_weights)
        *queries, index_q = project(ops, norm(ops, q), *self.q, self.indexer.queries)
        context.chosen = self.indexer(ops, index_q, key, weights, context.angles[0])
        return [*queries, *keys]
