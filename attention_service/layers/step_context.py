"""What a step's layers hand on to each other, besides the hidden state."""

from dataclasses import dataclass

from attention_service.ops import Tensor


@dataclass(slots=True)
class StepContext:
    angles: list[Tensor]  # for each of the model's RoPEs
    chosen: Tensor | None = None  # the keys that the latest indexer chose
