"""The ops in plain torch, in f32 on any device. They are the readable reference."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from attention_service.ops import RouterSpec, Routing
from moesplit import tensors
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

    def load_matrix(self, tensor: tensors.Tensor, transposed: bool = False) -> Tensor:
        matrix = self.load_vector(tensor.floats())
        tensor.release()
        return matrix.mT if transposed else matrix

    def load_vector(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def load_router(self, spec: RouterSpec) -> tuple[RouterSpec, Tensor | None]:
        return spec, None if spec.bias is None else self.load_vector(spec.bias)

    def new_cache(self, kv_heads: int, head_dim: int) -> Tensor:
        return torch.zeros(2, kv_heads, self.spare_slot + 1, head_dim, device=self._device)

    def new_latent_cache(self, latent_dim: int, rotary_dim: int) -> Tensor:
        return torch.zeros(1, 1, self.spare_slot + 1, latent_dim + rotary_dim, device=self._device)

    def rms_norm(self, x: Tensor, vector: Tensor, epsilon: float) -> Tensor:
        runs: Tensor = x.unflatten(1, (-1, len(vector)))
        return (runs * torch.rsqrt(runs.square().mean(2, keepdim=True) + epsilon) * vector).flatten(
            1
        )

    def project(self, x: Tensor, *matrices: Tensor) -> list[Tensor]:
        return [functional.linear(x, matrix) for matrix in matrices]

    def project_heads(self, x: Tensor, stack: Tensor) -> Tensor:
        return torch.einsum("thc,hrc->thr", x.unflatten(1, (len(stack), -1)), stack).flatten(1)

    def add_bias(self, x: Tensor, vector: Tensor) -> Tensor:
        return x + vector

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return x * logits.sigmoid()

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.step.output_rows)

    def rope_angles(self, frequencies: Tensor, magnitude: float) -> Tensor:
        angles = self.step.positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, adjacent: bool) -> Tensor:
        cos, sin = angles[:, None].chunk(2, dim=2)  # [tokens, 1, pairs]
        pairs, heads = cos.shape[2], x.unflatten(1, (-1, head_dim))
        shape, dim = ((pairs, 2), 3) if adjacent else ((2, pairs), 2)
        a, b = heads[:, :, : 2 * pairs].unflatten(2, shape).unbind(dim)  # [tokens, heads, pairs]
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(2)
        return torch.cat([turned, heads[:, :, 2 * pairs :]], dim=2).flatten(1)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        self._store(cache, torch.stack([k, v]))
        heads = q.unflatten(1, (-1, cache.shape[3]))
        return self._attend(heads, cache[0], cache[1], scale, window, sinks).flatten(1)

    def latent_attention(
        self,
        q: Tensor,
        rotary_q: Tensor,
        latent: Tensor,
        rotary_k: Tensor,
        cache: Tensor,
        scale: float,
    ) -> Tensor:
        self._store(cache, torch.cat([latent, rotary_k], dim=1)[None])
        size = latent.shape[1]
        parts = [q.unflatten(1, (-1, size)), rotary_q.unflatten(1, (-1, rotary_k.shape[1]))]
        attended = self._attend(torch.cat(parts, dim=2), cache[0], cache[0], scale, 0, None)
        return attended[:, :, :size].flatten(1)

    def _store(self, cache: Tensor, fresh: Tensor) -> None:
        """cache: [kinds, kv_heads, slots, head_dim]. fresh: [kinds, tokens, width]."""
        fresh = fresh.unflatten(2, (cache.shape[1], -1)).transpose(1, 2)
        # A NaN would reach other sequences through its weight of zero.
        cache.index_copy_(2, self.step.slots, fresh.nan_to_num(0, 0, 0))

    def _visible(self, window: int) -> Tensor:
        """[tokens, slots]."""
        step = self.step
        starts = step.page_starts.index_select(0, step.sequences)[:, :, None]  # [tokens, pages, 1]
        offsets = torch.arange(PAGE_TOKENS, device=self._device)
        ages = step.positions[:, None, None] - (starts + offsets)
        visible = (starts >= 0) & (ages >= 0)
        return (visible & (ages < window) if window else visible).flatten(1)

    def _attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        """Scores every token against the pages where they lie, and masks those not its own.

        q and the result: [tokens, heads, head_dim]. keys, values: [kv_heads, slots, head_dim].
        """
        visible = self._visible(window)
        tokens, slots = visible.shape
        keys, values = keys[None, :, :slots], values[None, :, :slots]
        queries = q.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
        group = queries.shape[1]  # heads that share keys become more rows of queries
        mask = visible.repeat(group, 1)
        if sinks is not None:  # one more slot of zeros, whose logit comes from the mask
            keys, values = (functional.pad(x, (0, 0, 0, 1)) for x in (keys, values))
            logits = sinks.view(-1, group, 1, 1).expand(-1, -1, tokens, 1).flatten(1, 2)
            mask = torch.cat([mask.float().log().expand(len(logits), -1, -1), logits], dim=2)
        attended = functional.scaled_dot_product_attention(
            queries.flatten(1, 2)[None], keys, values, mask, scale=scale
        )
        return torch.unflatten(attended[0], 1, (group, -1)).permute(2, 0, 1, 3).flatten(1, 2)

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
