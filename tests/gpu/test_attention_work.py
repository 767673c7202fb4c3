"""The indexer's kernels, and how much memory attention touches in a step shaped for capture."""

import numpy as np
import pytest
import torch

from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.ops import Heads
from tests.support.gpu.traffic import watched_traffic
from tests.support.models.backends import ON_GPU, PAGE, make_backend
from tests.support.models.blocks import token_errors

pytest.importorskip("triton")
pytestmark = pytest.mark.kernels
interpreted = pytest.mark.skipif(ON_GPU, reason="only the interpreter shows what is touched")

INDEXER = "attention_service.backends.triton.kernels.indexer"


class Step:
    """One token for each of these lengths, over caches that are already full of small integers.

    Their products are exact in any order, and many of an indexer's scores tie.
    """

    def __init__(self, name, lengths, pages=16, processors=6):
        backend = make_backend(name, Limits(pages, sequences=len(lengths)), 1)
        self.ops, self._tokens, self._rng = backend.ops, len(lengths), np.random.default_rng(0)
        self.ops.processors = processors
        order = self._rng.permutation(16).tolist()
        chunks = []
        for length in lengths:
            own = [order.pop() for _ in range(-(-length // PAGE))]
            chunks.append(Chunk([0], length - 1, own, 1))
        backend.load(StepBatch.pack(chunks), np.zeros((len(lengths), 1), np.float32), len(lengths))

    def _integers(self, *shape):
        return self.ops.load_vector(self._rng.integers(-2, 3, shape).astype(np.float32))

    def heads(self, count, size):
        return Heads(self._integers(self._tokens, count * size), size)

    def filled(self, *cache):
        for slots in cache:
            slots.data[: 16 * PAGE] = self._integers(16 * PAGE, *slots.data.shape[1:])
        return cache

    def choose(self, top_k, weigh=lambda weights: weights):
        [cache] = self.filled(self.ops.new_key_cache(8))
        weights = weigh(self.heads(1, 3).values)
        return self.ops.choose_keys(self.heads(3, 8), self.heads(1, 8), weights, cache, top_k)

    def attend(self, window=0):
        cache = self.filled(*self.ops.new_cache(1, 32))
        heads = self.heads(2, 32), self.heads(1, 32), self.heads(1, 32)
        return self.ops.attention(*heads, cache, 0.1, window, None)

    def attend_latents(self, count=2, size=32, chosen=None):
        self.cache = self.filled(*self.ops.new_latent_cache(size, 8))
        heads = self.heads(count, 8), self.heads(1, size), self.heads(1, 8)
        q = self.heads(count, size).values
        return self.ops.latent_attention(q, *heads, self.cache, 0.05, chosen)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's numpy
@pytest.mark.parametrize(
    "weigh",
    [
        pytest.param(lambda weights: weights, id="ties"),
        pytest.param(lambda weights: -weights.abs() - 1, id="negative"),
        pytest.param(lambda weights: weights.abs() / 2**14 + 1, id="last-bytes"),
        pytest.param(lambda weights: weights * torch.nan, id="nan"),
    ],
)
def test_the_indexer_chooses_exactly_the_plain_ops_keys(weigh, monkeypatch):
    monkeypatch.setattr(f"{INDEXER}._SCANNED", 128)
    monkeypatch.setattr(f"{INDEXER}._MOST_SCORES", 3 * 16 * PAGE)  # so the rows take two launches

    actual, expected = (
        Step(name, [40, 7, 41, 300], processors=1).choose(40, weigh).tolist()
        for name in ("triton", "torch")
    )

    assert actual == expected


ATTENTIONS = {
    "grouped": Step.attend,
    "window": lambda step: step.attend(window=70),
    "latent": Step.attend_latents,
    "sparse": lambda step: step.attend_latents(chosen=step.choose(70)),
}


@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_the_merge_takes_every_split_that_has_keys_and_no_other(attend, monkeypatch):
    lengths = [1, 64, 65, 200]
    expected = attend(Step("torch", lengths)).numpy()
    new_empty = torch.Tensor.new_empty

    def spoiled(*args, **options):
        made = new_empty(*args, **options)
        return made.fill_(torch.nan if made.is_floating_point() else 2**31 - 1)

    monkeypatch.setattr(torch.Tensor, "new_empty", spoiled)

    actual = attend(Step("triton", lengths, processors=3)).cpu().numpy()

    assert token_errors(actual, expected).max() < 2e-3  # the softmax's weights are in f16


@interpreted
@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_work_follows_the_length_and_neither_the_context_nor_the_grid(attend):
    def touched(length, pages, processors):
        with watched_traffic() as traffic:
            attend(Step("triton", [length], pages, processors))
        return traffic.values

    small = touched(100, 16, 1)

    # A program without work reads its token's position, and no more.
    assert 0 <= touched(100, 4096, 8) - small <= 2 * 32
    assert touched(20, 4096, 8) < 0.7 * small


@interpreted
@pytest.mark.parametrize(("heads", "reads"), [(20, 1), (64, 1), (128, 2)])
def test_each_latent_is_read_once_for_every_64_heads(heads, reads, monkeypatch):
    step, length = Step("triton", [32], processors=1), 32
    monkeypatch.setattr("attention_service.backends.triton.kernels.splits._merge", Unlaunched())

    with watched_traffic() as traffic:
        step.attend_latents(heads, 512)

    assert traffic.reads_of(step.cache[0].data) == {reads: length * 512}


class Unlaunched:
    """The merge of so many heads is slow to interpret, and is not given the cache."""

    def __getitem__(self, grid):
        return lambda *_, **__: None
