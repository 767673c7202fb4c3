import numpy as np
import pytest

from attention_service.batch import Chunk, StepBatch
from tests.support.backends import BACKENDS, all_logits, make_runner
from tests.support.blocks import ISAS, token_errors
from tests.support.tiny import VOCABULARY

FAMILIES = ["granitemoe", "qwen3moe", "qwen3moe-window"]


def random_sequences(rng, *lengths):
    return [rng.integers(0, VOCABULARY, length).tolist() for length in lengths]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(name, family, tiny_model, fleet_for, rng):
    tiny = tiny_model(family)
    runner = make_runner(tiny.gguf, fleet_for(tiny.gguf), name)
    sequences = random_sequences(rng, 290, 70, 33)

    results = all_logits(runner, sequences, [50, 1, 1, 31, 1], rng)

    errors = np.concatenate(
        [token_errors(got, tiny.logits(ids)) for got, ids in zip(results, sequences, strict=True)]
    )
    if name == "torch":
        assert errors.max() < 1e-4
    else:  # the f16 cache is coarser, and now and then tips a close choice of expert
        assert np.median(errors) < 2e-3
        assert np.mean(errors > 2e-2) < 0.02


@pytest.mark.parametrize("kind", ["Q8_0", "BF16", "F16"])
def test_a_converted_type_stays_close_to_transformers(kind, tiny_model, fleet_for, rng):
    tiny = tiny_model(kind=kind)
    [ids] = random_sequences(rng, 100)

    [logits] = all_logits(make_runner(tiny.gguf, fleet_for(tiny.gguf), ISAS[0]), [ids], [100], rng)

    assert (
        np.median(token_errors(logits, tiny.logits(ids)))
        < {"Q8_0": 0.06, "BF16": 0.02, "F16": 0.004}[kind]
    )


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("family", "kind"), [("granitemoe", "Q8_0"), ("qwen3moe-window", "F32")])
def test_one_request_has_one_answer(isa, family, kind, tiny_model, fleet_for, rng):
    path = tiny_model(family, kind=kind).gguf
    sequences = random_sequences(rng, 300, 120, 45, 7)
    [alone] = all_logits(
        make_runner(path, fleet_for(path), isa, threads=1), sequences[:1], [256], rng
    )

    for threads, sizes in [(2, [1]), (5, [3, 64, 1, 17, 32])]:
        runner = make_runner(path, fleet_for(path), isa, threads=threads)
        np.testing.assert_array_equal(all_logits(runner, sequences, sizes, rng)[0], alone)


@pytest.mark.parametrize("name", [ISAS[0], "torch"])
def test_tokens_without_outputs_still_fill_the_cache(name, tiny, fleet_for, rng):
    runner = make_runner(tiny.gguf, fleet_for(tiny.gguf), name)
    [ids] = random_sequences(rng, 60)

    nothing = runner.step(StepBatch.pack([Chunk(ids[:40], 0, [3, 1], 0)]))
    last = runner.step(StepBatch.pack([Chunk(ids[40:], 40, [3, 1], 1)]))

    assert len(nothing) == 0
    assert token_errors(last, tiny.logits(ids)[-1:]).item() < 3e-3
