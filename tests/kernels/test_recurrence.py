"""The Gated DeltaNet op, on every backend."""

from itertools import pairwise

import numpy as np
import pytest

from attention_service.batch import Chunk, Limits, StepBatch
from tests.support.models.backends import BACKENDS, TRITON, make_backend, run_columns
from tests.support.models.blocks import ISAS, relative_error
from tests.support.models.oracles import oracle_delta, random_delta


class Recurrent:
    def __init__(self, name, shape, threads=2):
        self.spec, self.widths = random_delta(np.random.default_rng(5), *shape)
        self.backend = make_backend(name, Limits(8, 256, states=8), sum(self.widths), threads)
        self.layer = self.backend.ops.new_recurrence(self.spec)

    def random(self, rng, length):
        return rng.standard_normal((length, sum(self.widths)), np.float32)

    def step(self, *parts):
        """Each part is rows, the range of them to feed, a state to read, and states by position."""
        chunks = [
            Chunk([0] * (b - a), a, range(8), 0, state, {at - a - 1: s for at, s in saves.items()})
            for _, a, b, state, saves in parts
        ]
        batch, x = StepBatch.pack(chunks), np.concatenate([rows[a:b] for rows, a, b, *_ in parts])

        def body(*inputs):
            return self.backend.ops.gated_delta(*inputs, self.layer)

        out = run_columns(self.backend, batch, x, self.widths, body)
        return np.split(out, batch.seq_starts[1:-1])

    def plain(self, rows):
        return oracle_delta(self.spec, *np.split(rows, np.cumsum(self.widths)[:-1], axis=1))


@pytest.mark.parametrize("name", [*BACKENDS, TRITON])
@pytest.mark.parametrize("shape", [(2, 4, 32, 32, True), (2, 4, 96, 64, False, 3)])
def test_sequences_go_on_from_any_state_that_was_kept(name, shape, rng):
    layer = Recurrent(name, shape)
    first, fresh = layer.random(rng, 19), layer.random(rng, 3)
    fork = np.concatenate([first[:2], layer.random(rng, 2)])

    [start] = layer.step((first, 0, 15, 0, {2: 5, 15: 3}))
    one, forked, new = layer.step(
        (first, 15, 16, 3, {16: 0}), (fork, 2, 4, 5, {4: 1}), (fresh, 0, 3, 3, {3: 2})
    )
    [rest] = layer.step((first, 16, 19, 0, {19: 3}))

    assert relative_error(np.concatenate([start, one, rest]), layer.plain(first)) < 3e-6
    assert relative_error(forked, layer.plain(fork)[2:]) < 3e-6
    assert relative_error(new, layer.plain(fresh)) < 3e-6


@pytest.mark.parametrize("isa", ISAS)
def test_the_bits_depend_on_neither_chunks_nor_saves_nor_threads(isa, rng):
    whole, cut = (Recurrent(isa, (2, 6, 128, 128, True), threads) for threads in (1, 5))
    rows = whole.random(rng, 100)
    [expected] = whole.step((rows, 0, 100, 0, {100: 0}))

    parts = [
        cut.step((rows, a, b, turn % 2, {(a + b + 1) // 2: 7, b: 1 - turn % 2}))[0]
        for turn, (a, b) in enumerate(pairwise([0, 1, 2, 4, 50, 51, 99, 100]))
    ]

    np.testing.assert_array_equal(np.concatenate(parts), expected)
    assert relative_error(expected, whole.plain(rows)) < 3e-6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's numpy
@pytest.mark.parametrize("name", [ISAS[0], "torch", TRITON])
def test_a_nan_reaches_neither_a_neighbour_nor_the_next_user_of_its_state(name, rng):
    layer = Recurrent(name, (1, 2, 32, 32, True))
    faulty, sound = np.full_like(layer.random(rng, 3), np.nan), layer.random(rng, 2)

    _, beside = layer.step((faulty, 0, 3, 0, {1: 0, 3: 1}), (sound, 0, 2, 0, {2: 2}))
    [later] = layer.step((sound, 0, 2, 0, {2: 1}))

    assert relative_error(beside, layer.plain(sound)) < 3e-6
    np.testing.assert_array_equal(later, beside)


@pytest.mark.parametrize(
    ("state", "saves", "message"),
    [
        (9, {3: 0}, "state 9 does not exist"),
        (0, {3: 9}, "state 9 does not exist"),
        (0, {3: 0}, "in use"),
        (0, {2: 1, 3: 1}, "in use"),
        (0, {2: 1}, "last state must be kept"),
    ],
)
def test_native_code_refuses_states_that_are_missing_or_would_clash(state, saves, message, rng):
    layer = Recurrent(ISAS[0], (1, 2, 32, 32, True))

    with pytest.raises(ValueError, match=message):
        layer.step((layer.random(rng, 3), 1, 3, state, saves))
