"""Into how many rows and columns of tokens each family scales an image."""

import math
from dataclasses import dataclass

from moesplit.weights.projector import GEMMA, Projector

_GEMMA_TOKENS = 280
_QWEN_LEAST_TOKENS, _QWEN_MOST_TOKENS = 8, 4096


@dataclass(frozen=True, slots=True)
class Scaling:
    side: int  # of a token, in pixels
    least_tokens: int
    most_tokens: int
    always_fills: bool  # every image is scaled to the most

    @classmethod
    def of(cls, projector: Projector, most_tokens: int | None) -> "Scaling":
        side = projector.patch * projector.merge
        if projector.kind == GEMMA:
            return cls(side, 1, most_tokens or _GEMMA_TOKENS, always_fills=True)
        least, most = (
            projector.count(f"vision.image_{bound}_pixels") // side**2 for bound in ("min", "max")
        )
        most = most_tokens or min(most or _QWEN_MOST_TOKENS, _QWEN_MOST_TOKENS)
        return cls(side, min(least or _QWEN_LEAST_TOKENS, most), most, always_fills=False)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The order of the arithmetic is transformers', since it decides how sides are rounded."""
        side = self.side
        area = height * width
        rows, columns = round(height / side), round(width / side)
        if self.always_fills:
            growth = math.sqrt(self.most_tokens * side**2 / area)
            rows, columns = (math.floor(growth * each / side) for each in (height, width))
        elif rows * columns > self.most_tokens:
            excess = math.sqrt(area / (self.most_tokens * side**2))
            rows, columns = (max(1, math.floor(each / excess / side)) for each in (height, width))
        elif rows * columns < self.least_tokens:
            growth = math.sqrt(self.least_tokens * side**2 / area)
            rows, columns = (math.ceil(each * growth / side) for each in (height, width))
        if rows and columns:
            return min(rows, self.most_tokens), min(columns, self.most_tokens)
        length = min(max(height, width) // min(height, width), self.most_tokens)  # of a strip
        return (1, length) if columns else (length, 1)
