"""Prompts with images against transformers, and the encoders against llama.cpp."""

from itertools import pairwise

import numpy as np
import pytest

from attention_service.backends.vision.encoder import Encoder
from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.engine.generation import Generation, GenerationSettings
from attention_service.engine.outbox import Outbox
from attention_service.images.vision import Vision
from attention_service.models.opening import open_model
from attention_service.sampling.settings import Sampling
from attention_service.scheduling.sequence_images import chunk_end
from attention_service.text.tokenizer import Tokenizer
from moesplit.v1 import inference_pb2 as pb
from tests.support.marks import long
from tests.support.models.backends import LocalExperts, make_runner
from tests.support.models.blocks import ISAS, logprob_errors, token_errors
from tests.support.models.images import IMAGE_TOKENS, SEEING, picture, pieces_of, reference

# One is scaled down, one up, and one is a strip. Each lies across the edge of a chunk.
PARTS = [[5, 6, 7], picture(517, 301), [8, 9], picture(37, 61, 1), picture(900, 7, 2), [10, 11, 12]]


def logits_of(path, parts, backend, chunk_tokens):
    model = open_model(path)
    vision = Vision(model.projector, IMAGE_TOKENS, "cpu", 1)
    tokenizer = Tokenizer(model.checkpoint)
    settings = GenerationSettings(
        tokenizer, 999, Sampling(), None, 0, vision=vision, step_tokens=256
    )
    generation = Generation(pb.GenerateRequest(prompt=pieces_of(parts)), settings, Outbox())
    generation.prepare()
    ids, images = generation.prompt, generation.images
    for image in images:
        image.encoding = image.encode()
    runner = make_runner(path, LocalExperts(path), backend, Limits(12, step_tokens=256))
    edges = [0]
    while edges[-1] < len(ids):
        edges.append(chunk_end(images, edges[-1], min(edges[-1] + chunk_tokens, len(ids)), 999))
    rows = []
    for turn, (start, end) in enumerate(pairwise(edges)):
        states = turn % 2, {end - start - 1: 1 - turn % 2}
        chunk = Chunk(
            ids[start:end], start, range(12), end - start, *states, (), ids[:start], images
        )
        rows += list(runner.step(StepBatch.pack([chunk])).copy())
    return ids, np.array(rows)


@pytest.mark.parametrize("variant", SEEING)
def test_a_prompt_with_images_agrees_with_transformers(variant, tiny_model):
    tiny = tiny_model(variant, sees=True)
    expected_ids, expected = reference(tiny, variant, PARTS)

    ids, exact = logits_of(tiny.gguf, PARTS, "torch", 25)
    _, native = logits_of(tiny.gguf, PARTS, ISAS[0], 25)

    assert ids == expected_ids
    assert logprob_errors(exact, expected).max() < 2e-3
    assert np.quantile(logprob_errors(native, expected), 0.8) < 2e-2
    np.testing.assert_array_equal(logits_of(tiny.gguf, PARTS, ISAS[0], 150)[1], native)


@pytest.mark.kernels
@pytest.mark.parametrize("variant", [long("gemma4"), long("qwen3vlmoe")])
def test_the_gpus_kernels_take_images(variant, tiny_model):
    tiny, parts = tiny_model(variant, sees=True), [[5], picture(100, 70), [6]]

    _, actual = logits_of(tiny.gguf, parts, "triton", 99)

    assert np.quantile(token_errors(actual, reference(tiny, variant, parts)[1]), 0.9) < 0.02


@pytest.mark.full
@pytest.mark.parametrize("variant", SEEING)
def test_llama_cpp_reads_the_same_encoder_from_the_file(variant, tiny_model, newer_llama):
    """At a size that neither scales. Its GELUs are approximate."""
    path, image = tiny_model(variant, sees=True).gguf, picture(480, 384)

    ours = Encoder(open_model(path).projector, "cpu", 1)(np.array(image))

    errors = token_errors(ours, newer_llama.embeddings(path, image, ours.shape[1]))
    assert errors.max() < 5e-3
