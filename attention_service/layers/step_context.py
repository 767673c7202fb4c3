"""What a step's layers hand on to each other, besides the hidden state."""

from dataclasses import dataclass

from attention_service.layers.embeddings import HostInput
from attention_service.ops import Tensor


@dataclass(slots=True)
class StepContext:
    angles: list[Tensor]  # for each of the model's RoPEs
    inputs: dict[HostInput, Tensor]
    outputs_only: bool = False  # from here on, only the rows that need logits are wanted
    chosen: Tensor | None = None  # the keys that the latest indexer chose
