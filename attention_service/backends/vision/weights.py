"""An encoder's tensors on its device, and the ops that both families use."""

import torch
from torch import Tensor
from torch.nn import functional

from moesplit.weights.projector import Projector


class Weights:
    """Matrices are bf16 on a GPU. All else stays f32, the residual stream too."""

    def __init__(self, file: Projector, device: torch.device) -> None:
        self.file = file
        self.device = device
        self._dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        # Before Ampere, attention in bf16 would hold a score for every pair of patches.
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        self._attention_dtype = torch.float32 if is_old else self._dtype
        self._tensors = {}
        for name, tensor in file.tensors.items():
            is_matrix = len(tensor.shape) == 2 and "position" not in name
            dtype = self._dtype if is_matrix else torch.float32
            self._tensors[name] = torch.from_numpy(tensor.floats()).to(dtype).to(device)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise self.file.error(f"lacks the tensor {name}")
        return self._tensors[name]

    def linear(self, name: str, x: Tensor) -> Tensor:
        x = self._clamped(f"{name}.input", x)
        y = functional.linear(x.to(self._dtype), self[f"{name}.weight"]).float()
        if f"{name}.bias" in self:
            y += self[f"{name}.bias"]
        return self._clamped(f"{name}.output", y)

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        vectors = self[f"{name}.weight"], self[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[-1:], *vectors, self.file.epsilon)

    def rms_norm(self, name: str | None, x: Tensor) -> Tensor:
        weight = self[f"{name}.weight"] if name else None
        return functional.rms_norm(x, x.shape[-1:], weight, self.file.epsilon)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """Each patch sees all. They are [patches, heads, size]."""
        q, k, v = (each.to(self._attention_dtype).transpose(0, 1)[None] for each in (q, k, v))
        is_grouped = q.shape != k.shape
        heads = functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=is_grouped)
        return heads[0].transpose(0, 1).flatten(1).float()

    def angles(self, places: Tensor, head_size: int, base: float) -> Tensor:
        """[patches, 2, a quarter of a head], for two coordinates."""
        pairs = head_size // 4
        frequencies = 1 / base ** (torch.arange(pairs, device=self.device) / pairs)
        return torch.mul(places[:, :, None], frequencies)

    def _clamped(self, name: str, x: Tensor) -> Tensor:
        return x.clamp(self[f"{name}_min"], self[f"{name}_max"]) if f"{name}_min" in self else x


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    """The two halves of its last dimension are the pairs."""
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def patches_of(pixels: Tensor, side: int, merge: int) -> tuple[Tensor, Tensor]:
    """Their values by channel, and their rows and columns. Those of one token follow each other."""
    rows, columns = (length // (side * merge) for length in pixels.shape[:2])
    cells = pixels.view(rows, merge, side, columns, merge, side, 3)
    row, column = (torch.arange(count * merge, device=pixels.device) for count in (rows, columns))
    places = torch.cartesian_prod(row, column).view(rows, merge, columns, merge, 2)
    values = cells.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * side * side)
    return values, places.transpose(1, 2).reshape(-1, 2)
