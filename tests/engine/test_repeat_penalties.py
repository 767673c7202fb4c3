"""The penalties' window and DRY, against their definitions."""

import random

import numpy as np
import pytest

from attention_service.sampling.dry import Dry
from attention_service.sampling.sampler import Sampler
from attention_service.sampling.settings import Sampling
from moesplit._kernels import Logits
from tests.support.models.blocks import ISAS


def dry_by_definition(sampling, tokens, breaker):
    last_n = sampling.dry_penalty_last_n
    seen = tokens if last_n < 0 else tokens[len(tokens) - min(last_n, len(tokens)) :]
    penalties = {}
    for end in range(1, len(seen)):
        length = 0
        while length < end and seen[end - 1 - length] == seen[-1 - length] != breaker:
            length += 1
        if length >= sampling.dry_allowed_length and seen[end] != breaker:
            size = sampling.dry_multiplier * sampling.dry_base ** (
                length - sampling.dry_allowed_length
            )
            penalties[seen[end]] = max(size, penalties.get(seen[end], 0))
    return penalties


@pytest.mark.parametrize(("last_n", "allowed"), [(-1, 2), (9, 1), (40, 3), (0, 2)])
def test_dry_follows_its_definition(last_n, allowed):
    chance = random.Random(0)
    tokens = chance.choices([0, 1, 2, 3], [10, 10, 3, 1], k=400)
    sampling = Sampling(dry_multiplier=0.8, dry_penalty_last_n=last_n, dry_allowed_length=allowed)
    dry = Dry(sampling, tokens[:300], [b"a", b"b", b"c", b"x:"].__getitem__)

    for count in range(300, 400):
        assert dry.penalties() == pytest.approx(dry_by_definition(sampling, tokens[:count], 3))
        dry.add(tokens[count])


def test_a_breaker_may_span_tokens_and_a_long_repeat_stays_finite():
    sampling = Sampling(dry_multiplier=1, dry_sequence_breakers=("ab",))
    spelling = [b"a", b"b", b"c"].__getitem__

    assert Dry(sampling, [0, 1, 2, 0, 1], spelling).penalties() == {}
    assert Dry(sampling, [1, 0, 2, 2, 1, 0], spelling).penalties() == {2: 1}
    assert Dry(Sampling(dry_multiplier=1, dry_base=100), [2] * 999, spelling).penalties() == {
        2: 1e20
    }


@pytest.mark.parametrize("last_n", [-1, 0, 1, 5])
def test_penalties_look_only_at_the_last_tokens(last_n, rng):
    sampling = Sampling(0, repetition_penalty=1.7, frequency_penalty=0.3, penalty_last_n=last_n)
    tokens = rng.integers(8, size=9).tolist()
    sampler = Sampler(sampling, list(tokens))

    for generated in range(60):
        row = rng.standard_normal(8, np.float32)
        seen = tokens if last_n < 0 else tokens[len(tokens) - last_n :]
        expected = row.copy()
        for token in set(seen):
            expected[token] *= 1 / 1.7 if row[token] > 0 else 1.7
        np.subtract.at(expected, seen[max(0, len(seen) - generated) :], 0.3)
        tokens.append(sampler.sample(Logits(ISAS[0]), row))
        assert tokens[-1] == expected.argmax()
