"""The ops in plain torch, in f32 on any device. They are the readable reference."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.ops import RouterSpec, Routing
from moesplit import checkpoint
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats


@dataclass(frozen=True, slots=True)
class StepTensors:
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], where in the cache each token's key and value go
    sequences: Tensor  # [tokens], rows of page_starts
    page_starts: Tensor  # [seqs, pages], each page's first position in each sequence, or -1
    output_rows: Tensor


class TorchOps:
    step: StepTensors  # the backend points this at the current step

    def __init__(self, device: torch.device, pages: int) -> None:
        self._device = device
        self.spare_slot = pages * PAGE_TOKENS  # padding writes here, and nothing reads it

    def load_matrix(self, tensor: checkpoint.Tensor) -> Tensor:
        matrix = self.load_vector(tensor.floats())
        tensor.release()
        return matrix

    def load_vector(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def load_router(self, spec: RouterSpec) -> tuple[RouterSpec, Tensor | None]:
        return spec, None if spec.bias is None else self.load_vector(spec.bias)

    def new_cache(self, kv_heads: int, head_dim: int) -> Tensor:
        return torch.zeros(2, kv_heads, self.spare_slot + 1, head_dim, device=self._device)

    def rms_norm(self, x: Tensor, vector: Tensor, epsilon: float) -> Tensor:
        runs: Tensor = x.unflatten(1, (-1, len(vector)))
        return (runs * torch.rsqrt(runs.square().mean(2, keepdim=True) + epsilon) * vector).flatten(
            1
        )

    def project(self, x: Tensor, *matrices: Tensor) -> list[Tensor]:
        return [functional.linear(x, matrix) for matrix in matrices]

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.step.output_rows)

    def rope_angles(self, frequencies: Tensor) -> Tensor:
        angles = self.step.positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def rope(self, x: Tensor, angles: Tensor, adjacent: bool) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=2)  # [tokens, 1, pairs]
        pairs = cos.shape[2]
        shape, dim = ((-1, pairs, 2), 3) if adjacent else ((-1, 2, pairs), 2)
        a, b = x.unflatten(1, shape).unbind(dim)  # [tokens, heads, pairs]
        return torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(1)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, scale: float, window: int
    ) -> Tensor:
        """Scores every token against the pages where they lie, and masks those not its own."""
        step, (_, kv_heads, _, head_dim) = self.step, cache.shape
        fresh = torch.stack([k, v]).unflatten(2, (kv_heads, head_dim)).transpose(1, 2)
        # A NaN would reach other sequences through its weight of zero.
        cache.index_copy_(2, step.slots, fresh.nan_to_num(0, 0, 0))

        starts = step.page_starts.index_select(0, step.sequences)[:, :, None]  # [tokens, pages, 1]
        offsets = torch.arange(PAGE_TOKENS, device=self._device)
        ages = step.positions[:, None, None] - (starts + offsets)
        visible = (starts >= 0) & (ages >= 0)
        if window:
            visible &= ages < window
        visible = visible.flatten(1)  # [tokens, slots]

        keys, values = cache[:, None, :, : visible.shape[1]]  # [1, kv_heads, slots, head_dim]
        queries = q.unflatten(1, (kv_heads, -1, head_dim)).permute(1, 2, 0, 3)
        group = queries.shape[1]  # heads that share keys become more rows of queries
        attended = functional.scaled_dot_product_attention(
            queries.flatten(1, 2)[None], keys, values, visible.repeat(group, 1), scale=scale
        )
        return torch.unflatten(attended[0], 1, (group, -1)).permute(2, 0, 1, 3).flatten(1)

    def route(self, logits: Tensor, router: tuple[RouterSpec, Tensor | None]) -> Routing:
        spec, bias = router
        scores = logits.sigmoid() if spec.sigmoid else logits.softmax(1)
        choices = scores if bias is None else scores + bias
        if spec.groups_used < spec.groups:
            members = choices.unflatten(1, (spec.groups, -1))
            counted = 1 if bias is None else min(2, members.shape[2])
            ranks = members.topk(counted).values.sum(2)
            losers = torch.ones_like(ranks, dtype=torch.bool)
            losers.scatter_(1, ranks.topk(spec.groups_used).indices, False)
            choices = members.masked_fill(losers[:, :, None], -torch.inf).flatten(1)
        ids = choices.topk(spec.top_k).indices
        weights = scores.gather(1, ids)
        if spec.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return Routing(ids.int(), weights * spec.scale)
