"""Whole models, from transformers through `convert`, against transformers and llama.cpp."""

from contextlib import closing

import numpy as np
import pytest

from attention_service.batch import Chunk, StepBatch
from attention_service.fleet.fleet import Fleet
from moesplit.net.address import Address
from moesplit.weights.architectures import ARCHITECTURES
from moesplit.weights.checkpoint import Checkpoint
from tests.support.marks import long, mostly_long
from tests.support.models.backends import (
    Choices,
    LocalExperts,
    all_logits,
    file_logits,
    make_runner,
)
from tests.support.models.blocks import ISAS, logprob_errors, token_errors
from tests.support.models.families import (
    IN_NEWER_LLAMA,
    INDEXED,
    LLAMA_CPP_DIFFERS,
    NEWEST,
    ONE_OF_EACH,
    VARIANTS,
    VOCABULARY,
    WITH_INDEXER,
)


def random_sequences(rng, *lengths):
    return [rng.integers(0, VOCABULARY, length).tolist() for length in lengths]


def test_every_architecture_has_a_variant(tiny_model, kimi_k3):
    paths = [*(tiny_model(variant).gguf for variant in VARIANTS), kimi_k3]

    assert {Checkpoint(path).architecture for path in paths} == set(ARCHITECTURES)


@pytest.mark.parametrize("variant", mostly_long(VARIANTS, *ONE_OF_EACH))
def test_logprobs_match_transformers_on_every_backend(variant, tiny_model, services, rng):
    tiny = tiny_model(variant)
    node = Address.parse(services.expert(tiny.gguf, "--threads", 1).address)
    sequences = random_sequences(rng, 290, 70, 33)
    expected = np.concatenate([tiny.logits(ids) for ids in sequences])

    def largest_error(name, choices):
        runner = make_runner(tiny.gguf, choices, name, threads=1)
        logits = all_logits(runner, sequences, [50, 1, 1, 30, *[1] * 7], rng)
        return logprob_errors(np.concatenate(logits), expected).max()

    with closing(Fleet(Checkpoint(tiny.gguf), [node])) as fleet:
        fleet.connect()
        assert largest_error("torch", exact := Choices(fleet)) < 5e-4
        for isa in ISAS * (variant not in WITH_INDEXER):  # for those, see test_sparse_attention.py
            assert largest_error(isa, native := Choices(fleet, exact)) < 3e-2, isa
            assert np.mean(native.tipped) < 0.01


@pytest.mark.parametrize("variant", [long(v) if v in IN_NEWER_LLAMA else v for v in VARIANTS])
def test_llama_cpp_reads_the_same_model_from_the_file(variant, tiny_model, request, rng):
    tiny = tiny_model(variant)
    llama = request.getfixturevalue("newer_llama" if variant in IN_NEWER_LLAMA else "llama")
    [ids] = random_sequences(rng, 290)

    theirs = llama.logits(tiny.gguf, ids, 250)

    errors = np.maximum(
        logprob_errors(theirs, tiny.logits(ids)),
        logprob_errors(theirs, file_logits(tiny.gguf, ids, "torch")),
    )
    if variant in LLAMA_CPP_DIFFERS:  # if this fails, the docs can drop the difference
        assert np.mean(errors > 0.02) > 0.2, LLAMA_CPP_DIFFERS[variant]
    elif variant == "minimax-m3":  # it is sparse only with flash attention, which rounds to f16
        assert np.quantile(errors, 0.95) < 2e-2
    else:
        assert errors.max() < 2e-3


@pytest.mark.full
def test_kimi_k3_agrees_with_llama_cpp(kimi_k3, newer_llama, rng):
    [ids] = random_sequences(rng, 290)

    theirs = newer_llama.logits(kimi_k3, ids, 250)

    assert logprob_errors(file_logits(kimi_k3, ids, "torch"), theirs).max() < 2e-3


@pytest.mark.parametrize("isa", ISAS)
def test_kimi_k3_is_the_same_on_every_backend_and_in_any_chunks(isa, kimi_k3, rng):
    [ids] = random_sequences(rng, 100)

    native = file_logits(kimi_k3, ids, isa)

    assert np.median(logprob_errors(native, file_logits(kimi_k3, ids, "torch"))) < 5e-3
    runner = make_runner(kimi_k3, LocalExperts(kimi_k3), isa)
    np.testing.assert_array_equal(all_logits(runner, [ids], [7, 33], rng)[0], native)


def test_a_llama_cpp_without_an_indexer_agrees_until_keys_are_left_out(tiny_model, llama, rng):
    tiny, [ids] = tiny_model("glm-5"), random_sequences(rng, 100)

    errors = logprob_errors(llama.logits(tiny.gguf, ids, 90), file_logits(tiny.gguf, ids, "torch"))

    assert errors[:INDEXED].max() < 2e-3 < errors[INDEXED:].mean()


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "BF16", "F16"])
@pytest.mark.parametrize("variant", ["granitemoe", "deepseek-v3", "gpt-oss-whole-bounds"])
def test_a_converted_type_is_as_close_to_transformers_here_as_in_llama_cpp(
    variant, kind, tiny_model, llama, rng
):
    tiny = tiny_model(variant, kind=kind)
    [ids] = random_sequences(rng, 100)

    # llama.cpp only decodes here, since with BLAS it would not round a prompt's activations.
    ours, theirs = (
        np.median(token_errors(logits, tiny.logits(ids)))
        for logits in (file_logits(tiny.gguf, ids), llama.logits(tiny.gguf, ids, 1))
    )

    assert theirs < {"Q4_0": 0.8, "Q8_0": 0.08, "BF16": 0.03, "F16": 0.004}[kind]
    assert ours < 1.3 * theirs + 1.5e-3  # our cache is f16, and theirs here f32


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("granitemoe", "Q8_0"),
        ("qwen3moe-window", "F32"),
        ("deepseek-v3", "Q8_0"),
        ("gpt-oss", "Q8_0"),
        ("qwen35moe", "Q8_0"),
        ("gemma4", "Q8_0"),
        ("glm-5.2", "Q8_0"),
        *((family, "Q8_0") for family in NEWEST),
    ],
)
def test_one_request_has_one_answer(isa, family, kind, tiny_model, rng):
    path = tiny_model(family, kind=kind).gguf
    sequences = random_sequences(rng, 300, 120, 45, 7)
    experts = LocalExperts(path)
    [alone] = all_logits(make_runner(path, experts, isa, threads=1), sequences[:1], [256], rng)

    for threads, sizes in [(2, [1]), (5, [3, 64, 1, 17, 32])]:
        runner = make_runner(path, experts, isa, threads=threads)
        np.testing.assert_array_equal(all_logits(runner, sequences, sizes, rng)[0], alone)


@pytest.mark.parametrize("name", [ISAS[0], "torch"])
def test_tokens_without_outputs_still_fill_the_cache(name, tiny, fleet_for, rng):
    runner = make_runner(tiny.gguf, fleet_for(tiny.gguf), name)
    [ids] = random_sequences(rng, 60)

    nothing = runner.step(StepBatch.pack([Chunk(ids[:40], 0, [3, 1], 0)]))
    last = runner.step(StepBatch.pack([Chunk(ids[40:], 40, [3, 1], 1)]))

    assert len(nothing) == 0
    assert token_errors(last, tiny.logits(ids)[-1:]).item() < 3e-3
