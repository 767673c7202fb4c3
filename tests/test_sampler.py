import numpy as np
import pytest
import torch
import transformers

from attention_service.sampler import Sampler, Sampling, logprobs
from moesplit import InvalidRequest, MoesplitError


def reference_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = torch.from_numpy(logits)[None] / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(1)[0].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.1},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(options, rng):
    logits = rng.standard_normal(1300, np.float32) * 3
    expected, draws = reference_probabilities(logits, **options), 8000
    sampler = Sampler(Sampling(**options, seed=1))

    counts = np.bincount([sampler.sample(logits) for _ in range(draws)], minlength=len(logits))

    assert not counts[expected == 0].any()
    assert (np.abs(counts - draws * expected) <= 4.5 * np.sqrt(draws * expected) + 2).all()


@pytest.mark.parametrize(
    "options",
    [{"temperature": t} for t in (0, 1e-45, 1e-6)]
    + [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}],
)
def test_the_narrowest_settings_give_the_likeliest_token(options, rng):
    logits = rng.standard_normal(1300, np.float32)
    sampler = Sampler(Sampling(**options))

    assert {sampler.sample(logits) for _ in range(20)} == {logits.argmax()}


def test_a_seed_repeats_and_no_seed_does_not():
    def draws(seed):
        sampler = Sampler(Sampling(seed=seed))
        return [sampler.sample(np.zeros(1000, np.float32)) for _ in range(10)]

    assert draws(0) == draws(0) != draws(1)
    assert draws(None) != draws(None)


def test_logprobs_match_log_softmax(rng):
    logits = rng.standard_normal(1300, np.float32) * 5
    expected = torch.from_numpy(logits).log_softmax(0)

    chosen, candidates = logprobs(logits, 17, 4)

    assert chosen == pytest.approx(expected[17].item(), abs=1e-5)
    assert [token for token, _ in candidates] == expected.topk(4).indices.tolist()
    assert [value for _, value in candidates] == pytest.approx(
        expected.topk(4).values.tolist(), abs=1e-5
    )


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
@pytest.mark.parametrize("value", [-0.1, np.nan, np.inf])
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(InvalidRequest, match=name):
        Sampling(**{name: value})


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(MoesplitError, match="not a number"):
        Sampler(Sampling(temperature=0)).sample(np.array([1, np.nan, 2], np.float32))
