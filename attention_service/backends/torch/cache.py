"""The torch backend's KV cache. A slot is a token's place: its page times 32, plus its offset."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from attention_service.batch import Q8_BLOCK
from moesplit._kernels import PAGE_TOKENS

F16_MAX = 65504.0
_DTYPES = {"f32": "float32", "f16": "float16"}


def zeros(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    if device.type == "cpu":  # numpy's take no memory until they are written
        return torch.from_numpy(np.zeros(shape, dtype))
    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


@dataclass(frozen=True, slots=True)
class Slots:
    """One kind of vector, such as the keys. A last, extra page takes the plain ops' padding."""

    data: Tensor  # [slots, heads, size], where q8 rounds the size up to whole blocks
    scales: Tensor | None  # f16 [slots, heads, blocks]
    size: int
    ratio: int = 1  # tokens for each vector, which lies in the page of the last

    @classmethod
    def new(
        cls, pages: int, heads: int, size: int, kv_type: str, device: torch.device, ratio: int = 1
    ) -> "Slots":
        shape = (pages + 1) * max(1, PAGE_TOKENS // ratio), heads
        blocks = -(-size // Q8_BLOCK)
        if kv_type != "q8":
            return cls(zeros((*shape, size), _DTYPES[kv_type], device), None, size, ratio)
        codes = zeros((*shape, blocks * Q8_BLOCK), "int8", device)
        return cls(codes, zeros((*shape, blocks), "float16", device), size)

    @property
    def heads(self) -> int:
        return self.data.shape[1]

    @property
    def per_page(self) -> int:
        return max(1, PAGE_TOKENS // self.ratio)

    @property
    def count(self) -> int:
        return len(self.data) - self.per_page

    @property
    def page_count(self) -> int:
        return self.count // self.per_page

    def slots_of(self, token_slots: Tensor) -> Tensor:
        """Those of the groups that end with these tokens."""
        return token_slots // min(self.ratio, PAGE_TOKENS)

    def write(self, slots: Tensor, fresh: Tensor) -> None:
        """fresh: [tokens, heads * size]."""
        # A NaN would reach the page's next user through its weight of zero.
        fresh = fresh.unflatten(1, (self.heads, -1)).nan_to_num(0).clamp(-F16_MAX, F16_MAX)
        if self.scales is not None:
            blocks = functional.pad(fresh, (0, -self.size % Q8_BLOCK)).unflatten(2, (-1, Q8_BLOCK))
            scales = (blocks.abs().amax(3) / 127).clamp(2**-24, 515.5).half()
            self.scales.index_copy_(0, slots.long(), scales)
            fresh = (blocks / scales[..., None]).round().clamp(-127, 127).flatten(2)
        self.data.index_copy_(0, slots.long(), fresh.to(self.data.dtype))

    def read(self, slots: Tensor) -> Tensor:
        """f32 [heads, slots, size]."""
        values = self.data.index_select(0, slots).float()
        if self.scales is not None:
            scales = self.scales.index_select(0, slots)[..., None]
            values = (values.unflatten(2, (-1, Q8_BLOCK)) * scales).flatten(2)[:, :, : self.size]
        return values.transpose(0, 1)

    def pages(self) -> list[Tensor]:
        """Views with a row for each page."""
        held = [self.data] if self.scales is None else [self.data, self.scales]
        return [tensor.view(len(tensor) // self.per_page, -1) for tensor in held]
