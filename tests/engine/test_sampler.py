from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from attention_service.sampling.sampler import Sampler, score
from attention_service.sampling.settings import Sampling
from moesplit import InvalidRequest, MoesplitError
from moesplit._kernels import Logits
from moesplit.config.groups import SamplingConfig
from moesplit.v1 import inference_pb2 as pb
from moesplit.weights.metadata import Metadata
from tests.support.models.blocks import ISAS
from tests.support.models.sampling import reference_draw, reference_probabilities

WORK = Logits(ISAS[0])
TRUNCATIONS = [
    {},
    {"temperature": 0.6},
    {"top_k": 7},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.1},
    {"temperature": 4, "top_k": 1000, "top_p": 0.9},
]


@pytest.mark.parametrize("options", TRUNCATIONS)
def test_draws_follow_the_distribution_that_transformers_gives(options, rng):
    logits = rng.standard_normal(1300, np.float32) * 3
    expected, draws = reference_probabilities(logits, **options), 8000
    sampler = Sampler(Sampling(**options, seed=1))

    counts = np.bincount([sampler.sample(WORK, logits) for _ in range(draws)], minlength=1300)

    assert not counts[expected == 0].any()
    assert (np.abs(counts - draws * expected) <= 4.5 * np.sqrt(draws * expected) + 2).all()


@pytest.mark.parametrize("isa", {ISAS[0]: None, "portable": None})
@pytest.mark.parametrize("options", TRUNCATIONS[2:])
def test_each_fraction_of_a_large_vocabulary_gives_the_token_that_lies_there(isa, options, rng):
    logits, work = rng.standard_normal(150_001, np.float32) * 3, Logits(isa)
    s, agreed = Sampling(**options), 0

    for uniforms in rng.random((12, 2)):
        work.load(logits)
        token = work.draw(s.temperature, s.top_k, s.top_p, s.min_p, *uniforms)
        agreed += token == reference_draw(logits, *uniforms, **options)

    assert agreed >= 10  # sums in f32 can move a draw to a neighbour among the least likely


@pytest.mark.parametrize(("options", "kept"), [({"top_k": 300}, 300), ({"top_p": 0.1}, 100)])
def test_of_equal_logits_the_lower_ids_are_kept(options, kept):
    sampler, flat = Sampler(Sampling(**options, seed=0)), np.zeros(999, np.float32)

    assert {sampler.sample(WORK, flat) for _ in range(5000)} == set(range(kept))


@pytest.mark.parametrize(
    "options",
    [{"temperature": t} for t in (0, 1e-45, 1e-19, 1e-6)]
    + [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}]
    + [{"temperature": 1e30, "top_k": 1}, {"temperature": 1e-6, "top_p": 1e-6}],
)
def test_the_narrowest_settings_give_the_likeliest_token(options, rng):
    logits = rng.standard_normal(1300, np.float32)
    sampler = Sampler(Sampling(**options))

    assert {sampler.sample(WORK, logits) for _ in range(20)} == {logits.argmax()}


@pytest.mark.parametrize(
    "options",
    [
        {"presence_penalty": 0.7},
        {"frequency_penalty": 0.3},
        {"repetition_penalty": 1.4},
        {"logit_bias": {3: 2.5, 4: -100}, "frequency_penalty": 1, "presence_penalty": -0.5},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.2, "logit_bias": {1: 1}},
    ],
)
def test_penalties_follow_openais_formula_and_transformers(options, rng):
    sampling, prompt, answer = Sampling(temperature=0, **options), [0, 1, 1, 2, 9], []
    sampler, rows = Sampler(sampling, prompt), rng.standard_normal((200, 12), np.float32) - 1
    repetition = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)

    for row in rows:
        scores = repetition(torch.tensor([prompt + answer]), torch.tensor(row)[None])[0].numpy()
        counts = np.bincount(np.array(answer, int), minlength=12)
        scores -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
        scores += [sampling.logit_bias.get(token, 0) for token in range(12)]
        answer.append(sampler.sample(WORK, row))
        assert answer[-1] == scores.argmax()
    assert answer != rows.argmax(1).tolist()


@pytest.mark.parametrize("isa", ISAS)
def test_only_allowed_tokens_are_drawn_even_if_fewer_than_top_k(isa, rng):
    logits, allowed = rng.standard_normal(333, np.float32), np.isin(range(333), [0, 31, 40, 332])
    sampler, bits = Sampler(Sampling(top_k=50)), np.packbits(allowed, bitorder="little").tobytes()

    assert {sampler.sample(Logits(isa), logits, bits) for _ in range(400)} == {0, 31, 40, 332}


def test_a_seed_repeats_and_no_seed_or_another_choice_does_not():
    def draws(seed, choice=0):
        sampler = Sampler(Sampling(seed=seed), choice=choice)
        return [sampler.sample(WORK, np.zeros(1000, np.float32)) for _ in range(10)]

    assert draws(0) == draws(0) != draws(1) != draws(0, choice=1) != draws(0)
    assert draws(None) != draws(None)


@pytest.mark.parametrize("size", [3, 1300, 150_000])
def test_logprobs_match_log_softmax(size, rng):
    logits = rng.standard_normal(size, np.float32) * 5
    expected = torch.from_numpy(logits).double().log_softmax(0)

    scored = score(WORK, logits, 2, 4)

    best = expected.topk(min(4, size))
    assert scored.logprob == pytest.approx(expected[2].item(), abs=2e-5)
    assert [token for token, _ in scored.candidates] == best.indices.tolist()
    assert [value for _, value in scored.candidates] == pytest.approx(best.values, abs=2e-5)


@pytest.mark.parametrize(
    "name", ["temperature", "top_p", "min_p", "presence_penalty", "repetition_penalty"]
)
@pytest.mark.parametrize("value", [-2.1, np.nan, np.inf])
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(InvalidRequest, match=name):
        Sampling(**{name: value})


def test_a_request_wins_over_flags_and_flags_over_the_file(caplog):
    keys = {"temp": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 7.0, "penalty_repeat": 1.1}
    file = Metadata(Path("m.gguf"), {f"general.sampling.{k}": v for k, v in keys.items()})

    defaults = Sampling.defaults(file, SamplingConfig(top_k=0, top_p=0.5))
    chosen = defaults.overridden_by(pb.Sampling(top_p=1))

    assert chosen == Sampling(temperature=0.6, top_k=0, top_p=1, repetition_penalty=1.1)
    assert defaults.top_p == 0.5
    assert "ignoring general.sampling.min_p" in caplog.text


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(fault):
    with pytest.raises(MoesplitError, match="not a number"):
        Sampler(Sampling(temperature=0)).sample(WORK, np.array([1, fault, 2], np.float32))
