"""Builds layers from a checkpoint's tensors, checking every shape."""

import numpy as np

from attention_service.models.embeddings import Embeddings
from attention_service.models.layers import Attention, Decoder, Moe, Norm
from attention_service.ops import Ops, RouterSpec, Weights
from moesplit._kernels import MAX_TOP_K
from moesplit.checkpoint import Checkpoint, Tensor
from moesplit.expert_layers import ExpertLayer


class Loader:
    def __init__(self, checkpoint: Checkpoint, ops: Ops) -> None:
        self.checkpoint, self._ops = checkpoint, ops
        self.layers = range(checkpoint.size("block_count"))
        self._hidden = checkpoint.size("embedding_length")
        self._heads = checkpoint.size("attention.head_count")
        self._kv_heads = checkpoint.size("attention.head_count_kv", self._heads)
        self.head_dim = checkpoint.size("attention.key_length", self._hidden // self._heads)
        self._epsilon = checkpoint.number("attention.layer_norm_rms_epsilon")
        self._unused = set(checkpoint.tensors)
        if self._heads % self._kv_heads or self.head_dim % 2:
            raise checkpoint.error(
                f"has {self._heads} heads of {self.head_dim} on {self._kv_heads} KV heads, "
                "which do not divide evenly"
            )

    def _tensor(self, name: str, *shape: int | None) -> Tensor:
        self._unused.discard(f"{name}.weight")
        return self.checkpoint.tensor(f"{name}.weight", *shape)

    def _matrix(self, name: str, rows: int, columns: int) -> Weights:
        return self._ops.load_matrix(self._tensor(name, rows, columns))

    def _norm(self, name: str, size: int, divisor: float = 1.0) -> Norm:
        vector = self._tensor(name, size).floats() / np.float32(divisor)
        return Norm(self._ops.load_vector(vector), self._epsilon)

    def attention(
        self,
        layer: int,
        *,
        adjacent_rope: bool,
        scale: float,
        head_norms: bool = False,
        window: int = 0,
    ) -> Attention:
        name, size = f"blk.{layer}.attn", self.head_dim
        q_width, kv_width = self._heads * size, self._kv_heads * size
        return Attention(
            norm=self._norm(f"{name}_norm", self._hidden),
            qkv=(
                self._matrix(f"{name}_q", q_width, self._hidden),
                self._matrix(f"{name}_k", kv_width, self._hidden),
                self._matrix(f"{name}_v", kv_width, self._hidden),
            ),
            qk_norms=(self._norm(f"{name}_q_norm", size), self._norm(f"{name}_k_norm", size))
            if head_norms
            else None,
            output=self._matrix(f"{name}_output", self._hidden, q_width),
            cache=self._ops.new_cache(self._kv_heads, size),
            adjacent_rope=adjacent_rope,
            scale=scale,
            window=window,
        )

    def moe(self, layer: int) -> Moe:
        found = ExpertLayer.find(self.checkpoint, layer)
        self._unused -= {found.router.name, found.gate.name, found.up.name, found.down.name}
        spec = RouterSpec(found.router.shape[0], self.checkpoint.size("expert_used_count"))
        if spec.top_k > (most := min(spec.experts, MAX_TOP_K)):
            raise self.checkpoint.error(f"uses {spec.top_k} experts a token; the most is {most}")
        return Moe(
            layer,
            self._norm(f"blk.{layer}.ffn_norm", self._hidden),
            self._ops.load_matrix(found.router),
            self._ops.load_router(spec),
        )

    def decoder(
        self,
        blocks: list[tuple[Attention, Moe]],
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_divisor: float = 1.0,
    ) -> Decoder:
        vocabulary = len(self.checkpoint.get_list("tokenizer.ggml.tokens", str))
        head = "output" if "output.weight" in self.checkpoint.tensors else "token_embd"
        return Decoder(
            embed=Embeddings(self._tensor("token_embd", vocabulary, self._hidden), embedding_scale),
            rope_frequencies=self._rope_frequencies(),
            blocks=blocks,
            # The head is linear, so dividing its input saves a pass over the logits.
            norm=self._norm("output_norm", self._hidden, logit_divisor),
            head=self._matrix(head, vocabulary, self._hidden),
            residual_scale=residual_scale,
        )

    def _rope_frequencies(self) -> Weights:
        checkpoint, size = self.checkpoint, self.head_dim
        if checkpoint.size("rope.dimension_count", size) != size:
            raise checkpoint.error("rotates only part of each head, which is not supported")
        scaling = checkpoint.get(f"{checkpoint.architecture}.rope.scaling.type", str, "linear")
        if scaling != "none" and checkpoint.number("rope.scaling.factor", 1.0) != 1:
            raise checkpoint.error(f"uses {scaling!r} RoPE scaling, which is not supported")
        base = checkpoint.number("rope.freq_base", 10000.0)
        return self._ops.load_vector((base ** (-np.arange(0, size, 2) / size)).astype(np.float32))

    def refuse_leftovers(self) -> None:
        """Ignoring a tensor, such as a bias, would give wrong answers without a sign."""
        if self._unused:
            raise self.checkpoint.error(
                f"has the tensor {min(self._unused)!r}, which moesplit does not know in a "
                f"{self.checkpoint.architecture} model"
            )
