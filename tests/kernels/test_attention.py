from functools import partial
from itertools import pairwise

import gguf
import numpy as np
import psutil
import pytest

from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.ops import Heads
from moesplit import _kernels
from tests.support.models.backends import BACKENDS, PAGE, make_backend, run_columns
from tests.support.models.blocks import ISAS, relative_error

SCALE, Q8_0 = 0.3, gguf.GGMLQuantizationType.Q8_0


class Paged:
    """Attention whose queries, keys and values are the columns of one input."""

    def __init__(
        self, name, heads, kv_heads, head_dim, window, threads=2, sinks=None, kv_type="f16"
    ):
        self.shape, self.window = (heads, kv_heads, head_dim), window
        self.sinks = sinks
        self.widths = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
        self.backend = make_backend(
            name, Limits(64, 800, 8, kv_type=kv_type), sum(self.widths), threads
        )
        self.cache = self.backend.ops.new_cache(kv_heads, head_dim)

    def random(self, rng, length):
        """Exact in f16, so that a cache of that type loses nothing."""
        return rng.standard_normal((length, sum(self.widths))).astype(np.float16).astype(np.float32)

    def step(self, *parts):
        """Each part is a sequence's rows, the range of them to feed, and its pages."""
        batch = StepBatch.pack([Chunk([0] * (b - a), a, pages, 0) for _, a, b, pages in parts])
        x = np.concatenate([rows[a:b] for rows, a, b, _ in parts])
        return np.split(self.run(batch, x), batch.seq_starts[1:-1])

    def run(self, batch, x):
        ops = self.backend.ops
        return run_columns(self.backend, batch, x, self.widths, lambda *xs: self.attend(ops, xs))

    def attend(self, ops, inputs):
        sinks = None if self.sinks is None else ops.load_vector(self.sinks)
        return ops.attention(
            *(Heads(x, self.shape[2]) for x in inputs), self.cache, SCALE, self.window, sinks
        )

    def heads_of(self, rows):
        """Queries, keys and values, each [tokens, heads, size]."""
        heads, kv_heads, head_dim = self.shape
        q, k, v = (part.reshape(len(rows), -1, head_dim) for part in self.columns(rows))
        return q, k.repeat(heads // kv_heads, axis=1), v.repeat(heads // kv_heads, axis=1)

    def columns(self, rows):
        return np.split(rows, np.cumsum(self.widths)[:-1], axis=1)

    def plain(self, rows):
        q, k, v = self.heads_of(rows.astype(np.float64))
        ages = np.subtract.outer(np.arange(len(rows)), np.arange(len(rows)))
        visible = (ages >= 0) & (ages < (self.window or len(rows)))
        scores = np.where(visible, q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * SCALE, -np.inf)
        weights = np.exp(scores)
        sinks = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        out = weights / (weights.sum(2, keepdims=True) + sinks) @ v.swapaxes(0, 1)
        return out.swapaxes(0, 1).reshape(len(rows), -1)


class Latent(Paged):
    def __init__(self, name, heads, latent_dim, rotary_dim, threads=2, kv_type="f16"):
        self.heads, self.window, self.sinks = heads, 0, None
        self.widths = [heads * latent_dim, heads * rotary_dim, latent_dim, rotary_dim]
        self.backend = make_backend(
            name, Limits(64, 800, 8, kv_type=kv_type), sum(self.widths), threads
        )
        self.cache = self.backend.ops.new_latent_cache(latent_dim, rotary_dim)

    def attend(self, ops, inputs):
        sizes = self.widths[3], *self.widths[2:]
        return ops.latent_attention(inputs[0], *map(Heads, inputs[1:], sizes), self.cache, SCALE)

    def heads_of(self, rows):
        q, rotary_q, latent, rotary_k = self.columns(rows)
        q = np.concatenate([x.reshape(len(rows), self.heads, -1) for x in (q, rotary_q)], axis=2)
        return q, np.hstack([latent, rotary_k])[:, None], latent[:, None]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("shape", [(4, 2, 64), (7, 1, 40), (2, 2, 128)])
@pytest.mark.parametrize("window", [0, 1, 50, 300])
def test_prefill_and_decode_in_one_step_match_plain_attention(name, shape, window, rng):
    check_against_plain(Paged(name, *shape, window), rng)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("window", [0, 50])
def test_a_sink_takes_its_share_of_every_softmax(name, window, rng):
    sinks = np.float32([-30, 0, 1, 2, 4, 9])

    check_against_plain(Paged(name, 6, 2, 64, window, sinks=sinks), rng)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("shape", [(5, 40, 6), (20, 64, 16), (2, 512, 64)])
def test_latent_attention_matches_plain_attention(name, shape, rng):
    check_against_plain(Latent(name, *shape), rng, 6e-6)  # its sums are longer


@pytest.mark.parametrize("name", BACKENDS)
def test_a_q8_cache_is_close_to_plain_attention(name, rng):
    # Rounding to 255 levels of a block's largest value is an error of about 0.5%.
    check_against_plain(Paged(name, 6, 2, 40, 300, kv_type="q8"), rng, 0.02)
    check_against_plain(Latent(name, 5, 72, 6, kv_type="q8"), rng, 0.02)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_q8_cache_rounds_as_q8_0_does_and_stays_finite(name, rng):
    paged = Paged(name, 1, 1, 64, 1, kv_type="q8")  # a token that sees only itself
    rows = paged.random(rng, 20)
    rows[19, 128:] = [np.nan, np.inf, -1e9, 0] * 16

    [actual] = paged.step((rows, 0, 20, [0]))

    expected = gguf.dequantize(gguf.quantize(rows[:19, 128:], Q8_0), Q8_0)
    assert np.isclose(actual[:19], expected, rtol=1e-3).mean() > 0.97  # its scale is rounded first
    np.testing.assert_allclose(actual[19], [0, 65504, -65504, 0] * 16, rtol=1e-3)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_a_copied_page_continues_as_its_original_does(name, kv_type, rng):
    paged = Paged(name, 4, 2, 40, 0, kv_type=kv_type)
    rows = paged.random(rng, 30)
    paged.step((rows, 0, 20, [3]))

    paged.backend.memory().pages.copy(3, 9)

    np.testing.assert_array_equal(*paged.step((rows, 20, 30, [3]), (rows, 20, 30, [9])))


def check_against_plain(paged, rng, tolerance=2e-6):
    long, short, fresh = (paged.random(rng, length) for length in (600, 70, 33))
    order = rng.permutation(64).tolist()
    pages = order[:19], order[19:22], order[22:24]

    first = paged.step((long, 0, 599, pages[0]), (short, 0, 31, pages[1]))
    second = paged.step(
        (short, 31, 70, pages[1]), (long, 599, 600, pages[0]), (fresh, 0, 33, pages[2])
    )

    for parts, rows in [
        ((first[0], second[1]), long),
        ((first[1], second[0]), short),
        (second[2:], fresh),
    ]:
        assert relative_error(np.concatenate(parts), paged.plain(rows)) < tolerance


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "make",
    [
        partial(Paged, heads=6, kv_heads=2, head_dim=64, window=0),
        partial(Paged, heads=6, kv_heads=2, head_dim=64, window=270),
        partial(Paged, heads=32, kv_heads=1, head_dim=8, window=0, sinks=np.arange(32.0) / 8),
        partial(Latent, heads=128, latent_dim=16, rotary_dim=4),
        partial(Paged, heads=6, kv_heads=2, head_dim=64, window=270, kv_type="q8"),
    ],
)
def test_the_bits_depend_on_neither_chunks_nor_threads(isa, make, rng):
    whole = make(isa, threads=1)
    rows, pages = whole.random(rng, 790), list(range(25))
    [expected] = whole.step((rows, 0, 790, pages))
    # With this many threads, a decode step shares out the spans and the heads of one sequence.
    chunked = make(isa, threads=9)
    edges = [0, 1, 30, 255, 256, 257, 520, 521, 523, 789, 790]

    parts = [chunked.step((rows, a, b, pages[::-1]))[0] for a, b in pairwise(edges)]

    np.testing.assert_array_equal(np.concatenate(parts), expected)


def test_a_short_turn_on_a_long_context_takes_little_memory_and_keeps_its_bits(rng):
    """With nine threads, every span of every token is a task, whose sums take 270 kB."""
    one, nine = (Latent(ISAS[0], 128, 512, 8, threads) for threads in (1, 9))
    rows = one.random(rng, 64)
    # The long context has the same two pages over and over, and the short one ends sooner.
    turns = [Chunk([0] * 30, 6400, [0, 1] * 100 + [2], 0), Chunk([0] * 2, 320, [1] * 10 + [3], 0)]

    def run(latent):
        latent.step((rows, 0, 64, [0, 1]))
        before = psutil.Process().memory_info().rss
        out = latent.run(StepBatch.pack(turns), rows[:32])
        return out, psutil.Process().memory_info().rss - before

    (expected, _), (actual, growth) = run(one), run(nine)

    np.testing.assert_array_equal(actual, expected)
    assert growth < 120e6  # all of those sums at once are 212 MB


@pytest.mark.parametrize("name", BACKENDS)
def test_a_nan_reaches_neither_earlier_tokens_nor_the_next_user_of_its_page(name, rng):
    paged = Paged(name, 4, 2, 32, 0)
    faulty, later = paged.random(rng, PAGE), paged.random(rng, 3)
    faulty[10:] = np.nan

    [first] = paged.step((faulty, 0, PAGE, [5]))
    [second] = paged.step((later, 0, 3, [5]))

    assert relative_error(first[:10], paged.plain(faulty[:10])) < 2e-6
    assert relative_error(second, paged.plain(later)) < 2e-6


@pytest.mark.parametrize("isa", ISAS)
def test_the_cache_rounds_to_the_nearest_f16(isa, rng):
    paged = Paged(isa, 1, 1, 512, 1)  # a token that sees only itself gets its own value back
    rows = (rng.standard_normal((20, 1536)) * 10 ** rng.uniform(-9, 6, (20, 1536))).astype(
        np.float32
    )

    [actual] = paged.step((rows, 0, 20, [0]))

    np.testing.assert_array_equal(actual, rows[:, 1024:].clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": [31, 32]}, "beyond its pages"),
        ({"positions": [-1, 0]}, "beyond its pages"),
        ({"positions": [0, 9]}, "consecutive"),
        ({"positions": range(9), "seq_starts": [0, 9]}, "1 to 8 tokens"),
        ({"seq_starts": [0, 3]}, "seq_starts"),
        ({"seq_starts": [0, 0, 2], "page_table": [0, 1]}, "seq_starts"),
        ({"page_table": [4]}, "page 4 does not exist"),
        ({"output_rows": [2]}, "output row 2"),
    ],
)
def test_native_code_refuses_a_step_that_would_leave_its_buffers(change, message):
    graph = _kernels.Graph(_kernels.Cpu(ISAS[0], 1, []), 8, 2, 4)
    step = {"positions": [0, 1], "seq_starts": [0, 2], "page_table": [3], "output_rows": [1]}
    step |= {"state_reads": [], "state_writes": []}

    with pytest.raises(ValueError, match=message):
        graph.load(*(np.array(values, np.int32) for values in (step | change).values()))
