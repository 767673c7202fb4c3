"""An mmproj-*.gguf: the weights and sizes of a model's encoder for images."""

import math
from pathlib import Path
from typing import ClassVar

from moesplit.errors import MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.companions import find_companion

QWEN, GEMMA = "qwen3vl_merger", "gemma4v"
KINDS = {"qwen35moe": QWEN, "qwen3vlmoe": QWEN, "qwen4exp": QWEN, "gemma4": GEMMA}
# The tokens before an image, for each of its own, and after it.
MARKERS = {
    QWEN: ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    GEMMA: ("<|image>", "<|image|>", "<image|>"),
}
OFF = "off"
_MOST_BLOCKS = 256


class Projector(Checkpoint):
    ignored_parts: ClassVar = ("a.", "mm.a.")  # for sound

    def __init__(self, path: Path, model: Checkpoint) -> None:
        super().__init__(path)
        usual = self.get("clip.projector_type", str, "")
        self.kind = self.get("clip.vision.projector_type", str, usual)
        if self.architecture != "clip":
            raise self.error("is not an encoder for images; name the model's mmproj-*.gguf")
        self.hidden = self.size("vision.projection_dim")
        if (self.kind, self.hidden) != (KINDS[model.architecture], model.size("embedding_length")):
            raise self.error(f"belongs to another model than {model.path.name}")
        tokens = model.get_list("tokenizer.ggml.tokens", str)
        if missing := set(MARKERS[self.kind]).difference(tokens):
            raise model.error(f"lacks the token {min(missing)}, which images need")
        self.marker_ids = list(map(tokens.index, MARKERS[self.kind]))
        self.width = self.size("vision.embedding_length")
        self.heads = self.size("vision.attention.head_count")
        self.patch = self.size("vision.patch_size")
        self.blocks = range(min(self.size("vision.block_count"), _MOST_BLOCKS))
        self.epsilon = self.number("vision.attention.layer_norm_epsilon", 1e-6)
        # The patches along each side of a token.
        self.merge = self.size("vision.projector.scale_factor", 3) if self.kind == GEMMA else 2
        # The blocks whose results also enter the model, after its first layers.
        self.deepstack = [n for n in self.blocks if f"v.deepstack.{n}.fc1.weight" in self.tensors]
        if self.deepstack and model.architecture != "qwen3vlmoe":
            raise self.error(f"is Qwen3-VL's, and belongs to another model than {model.path.name}")
        self.tensor("v.patch_embd.weight", self.width, 3, self.patch, self.patch)
        self.tensor(f"v.blk.{self.blocks[-1]}.ffn_down.weight", self.width, None)

    @property
    def values(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())


def open_projector(model: Checkpoint, named: str | None) -> Projector:
    """`named` is as --mmproj. Raises MoesplitError, which says why there is none."""
    if model.architecture not in KINDS:
        raise MoesplitError(f"moesplit has no encoder of images for {model.architecture} models")
    if named == OFF:
        raise MoesplitError("the server was started with --mmproj off")
    path = Path(named).expanduser() if named else find_companion(model.path, "mmproj")
    if path is None:
        raise MoesplitError(
            "its encoder for images is missing; put its mmproj-*.gguf beside the model, "
            "or name that with --mmproj"
        )
    return Projector(path, model)
