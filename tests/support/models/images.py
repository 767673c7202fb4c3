"""Pictures for tests, and what transformers makes of a prompt that has some."""

import io

import numpy as np
import torch
import transformers
from PIL import Image

from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.projector import KINDS, MARKERS

SEEING = ["qwen35moe", "qwen3vlmoe", "qwen4exp", "gemma4"]
IMAGE_TOKENS = 70  # at most


def picture(width, height, seed=0):
    """Smooth, but different everywhere."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pieces_of(parts):
    """A part is a list of ids, or a picture."""
    return [
        pb.Piece(ids=pb.TokenIds(ids=part))
        if isinstance(part, list)
        else pb.Piece(image=saved(part))
        for part in parts
    ]


def _processed(variant, images):
    """With each one's count of tokens."""
    if variant == "gemma4":
        processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=IMAGE_TOKENS)
        inputs = dict(processor(images, return_tensors="pt"))
        return inputs, list(map(int, inputs.pop("num_soft_tokens_per_image")))
    processor = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 8 * 32**2, "longest_edge": IMAGE_TOKENS * 32**2},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    inputs = dict(processor(images, return_tensors="pt"))
    return inputs, (inputs["image_grid_thw"].prod(1) // 4).tolist()


def reference(tiny, variant, parts):
    """The prompt's ids, and the logits after each."""
    inputs, counts = _processed(variant, [part for part in parts if not isinstance(part, list)])
    opening, placeholder, closing = tiny.tokenizer.convert_tokens_to_ids(MARKERS[KINDS[variant]])
    ids = []
    for part in parts:
        ids += (
            part if isinstance(part, list) else [opening, *[placeholder] * counts.pop(0), closing]
        )
    tokens = torch.tensor([ids])
    with torch.no_grad():
        result = tiny.reference(tokens, mm_token_type_ids=(tokens == placeholder).int(), **inputs)
    return ids, result.logits[0].numpy()
