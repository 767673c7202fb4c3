"""The indexer of sparse attention: a few cheap heads that choose which keys MLA reads."""

from dataclasses import dataclass

from attention_service.layers.basic import Linear
from attention_service.layers.loader import Loader
from attention_service.ops import Heads, Norm, Ops, Tensor, Weights

_EPSILON = 1e-6
_MOST_KEYS = 1 << 16


@dataclass(frozen=True, slots=True)
class Indexer:
    queries: Linear
    key_and_weights: list[Linear]
    key_norm: Norm
    key_bias: Weights
    cache: Weights
    size: int
    top_k: int
    adjacent_rope: bool

    @classmethod
    def load(cls, loader: Loader, layer: int, adjacent_rope: bool) -> "Indexer":
        checkpoint = loader.checkpoint
        hidden = loader.hidden
        name = f"blk.{layer}.indexer"
        heads, size, top_k = (
            checkpoint.size(f"attention.indexer.{key}")
            for key in ("head_count", "key_length", "top_k")
        )
        if top_k > _MOST_KEYS:
            raise checkpoint.error(f"has its indexer choose {top_k} keys; the most is {_MOST_KEYS}")
        rank = loader.tensor(f"blk.{layer}.attn_q_a.weight", None, hidden).shape[0]
        return cls(
            loader.linear(f"{name}.attn_q_b", heads * size, rank),
            [
                loader.linear(f"{name}.attn_k", size, hidden),
                loader.linear(f"{name}.proj", heads, hidden),
            ],
            loader.norm(f"{name}.k_norm", size, _EPSILON),
            loader.ops.load_vector(loader.tensor(f"{name}.k_norm.bias", size).floats()),
            loader.ops.new_key_cache(size),
            size,
            top_k,
            adjacent_rope,
        )

    def __call__(self, ops: Ops, q: Tensor, key: Tensor, weights: Tensor, angles: Tensor) -> Tensor:
        """Takes the results of its maps, which share their inputs and their jobs with MLA's.

        The model's constant factors on the scores are left out, since they change no order.
        """
        norm = self.key_norm
        adjacent = self.adjacent_rope
        return ops.choose_keys(
            Heads(q, self.size, angles=angles, adjacent=adjacent),
            Heads(key, self.size, norm.vector, norm.epsilon, angles, adjacent, None, self.key_bias),
            *(weights, self.cache, self.top_k),
        )
