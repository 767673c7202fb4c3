"""Qwen's n-gram embeddings: rows of a huge table, found by hashes of the last few tokens."""

from dataclasses import dataclass

import numpy as np

from attention_service.batch import LOOKBACK, StepBatch
from attention_service.layers.basic import GroupedNorm, Linear, project
from attention_service.layers.loader import Loader
from attention_service.layers.step_context import StepContext
from attention_service.ops import Ops, Past, Tensor, Weights
from moesplit.arrays import Floats
from moesplit.weights.companions import adopt_ngram_table


class NgramRows:
    def __init__(self, loader: Loader) -> None:
        checkpoint = loader.checkpoint
        adopt_ngram_table(checkpoint)
        self.order = checkpoint.size("ple.ngram_size")
        self._heads_per_order = checkpoint.size("ple.heads_per_ngram")
        heads = (self.order - 1) * self._heads_per_order
        if not 1 <= self.order - 1 <= LOOKBACK:
            raise checkpoint.error(
                f"has n-grams of {self.order}; moesplit takes 2 to {LOOKBACK + 1}"
            )

        def numbers(name: str, count: int) -> list[int]:
            values = checkpoint.get_list(f"{checkpoint.architecture}.ple.{name}", int)[:count]
            if len(values) < count or min(values) < 0:
                raise checkpoint.error(f"needs {count} whole numbers in ple.{name}")
            return values

        sizes = numbers("head_vocab_sizes", heads)
        offsets = numbers("head_offsets", heads)
        self._multipliers = np.array(numbers("layer_multipliers", self.order), np.uint64)
        self._sizes = np.array(sizes, np.uint64)
        self._offsets = np.array(offsets, np.uint64)
        self._end_id = checkpoint.count("ple.eos_token_id")
        columns = checkpoint.size("embedding_length_per_layer_input")
        self._table = loader.table("per_layer_token_embd", None, columns)
        needed = max(map(sum, zip(offsets, sizes, strict=True)))
        if min(sizes) < 1 or needed > self._table.rows:
            raise checkpoint.error(
                f"needs an n-gram table of {needed} rows, not {self._table.rows}"
            )
        self.width = heads * columns

    def __call__(self, batch: StepBatch) -> Floats:
        earlier = batch.earlier_ids(self.order - 1)
        is_cut_off = np.logical_or.accumulate((earlier < 0) | (earlier == self._end_id), axis=1)
        ids = np.column_stack([batch.token_ids, np.where(is_cut_off, self._end_id, earlier)])
        hashes = np.bitwise_xor.accumulate(ids.astype(np.uint64) * self._multipliers, axis=1)
        rows = hashes[:, 1:].repeat(self._heads_per_order, axis=1) % self._sizes + self._offsets
        wanted = rows.ravel().astype(np.int32)
        self._table.announce(wanted)
        return self._table(wanted).reshape(len(ids), self.width)


@dataclass(frozen=True, slots=True)
class NgramLayer:
    """Adds the rows' value to each stream, as far as their key matches it."""

    rows: NgramRows
    key_and_value: list[Linear]
    key_norm: GroupedNorm
    query_norm: GroupedNorm
    conv_norm: GroupedNorm
    taps: Weights
    history: Weights
    hidden: int

    @classmethod
    def load(cls, loader: Loader, layer: int, streams: int) -> "NgramLayer":
        name = f"blk.{layer}.ple"
        hidden = loader.hidden
        width = streams * hidden
        rows = NgramRows(loader)
        loader.host_inputs.append(rows)
        count = loader.checkpoint.size("ple.conv_kernel")
        taps = loader.vector(f"{name}_conv1d.weight", width * count).reshape(width, count)
        key_norm, query_norm, conv_norm = (
            loader.grouped_norm(f"{name}_norm_{role}", streams, hidden)
            for role in ("key", "query", "conv")
        )
        return cls(
            rows,
            [
                loader.linear(f"{name}_key", width, rows.width),
                loader.linear(f"{name}_value", hidden, rows.width),
            ],
            key_norm,
            query_norm,
            conv_norm,
            loader.ops.load_vector(taps.T.ravel()),
            loader.ops.new_history(max(1, (count - 1) * rows.order), width),
            hidden,
        )

    def __call__(self, ops: Ops, x: Tensor, context: StepContext) -> Tensor:
        key, value = project(ops, context.inputs[self.rows], *self.key_and_value)
        scores = ops.dots(self.key_norm(ops, key), self.query_norm(ops, x), self.hidden)
        shares = ops.apply("sigmoid", ops.apply("signed_root", scores, self.hidden**-0.5))
        gained = ops.mix(value, shares, 1)
        normalized = Past(self.conv_norm(ops, gained), self.history)
        ops.remember(normalized)
        smoothed = ops.convolve(normalized, self.taps, self.rows.order)
        return ops.add(x, ops.add(gained, smoothed, 1.0), 1.0)
