"""Stands in for a backend while a model loads, and only adds up what it would hold."""

from dataclasses import dataclass

from attention_service.ops import RouterSpec
from moesplit.arrays import Floats
from moesplit.tensors import Tensor


@dataclass(slots=True)
class Survey:
    weight_bytes: int = 0  # as they are in the file
    cache_values: int = 0  # for each token

    def load_matrix(self, tensor: Tensor, transposed: bool = False) -> None:
        self.weight_bytes += tensor.data.size

    def load_vector(self, values: Floats) -> None:
        self.weight_bytes += values.nbytes

    def load_router(self, spec: RouterSpec) -> None:
        """Its matrix is counted with the others."""

    def new_cache(self, kv_heads: int, head_dim: int) -> None:
        self.cache_values += 2 * kv_heads * head_dim

    def new_latent_cache(self, latent_dim: int, rotary_dim: int) -> None:
        self.cache_values += latent_dim + rotary_dim
