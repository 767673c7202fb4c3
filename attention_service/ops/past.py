"""The ops that look back at a sequence's latest rows, and those that pool its tokens."""

from typing import Protocol

from attention_service.ops.arguments import Past, Tensor, Weights


class PastOps(Protocol):
    def remember(self, rows: Past) -> None:
        """Writes the history into the states that the batch keeps."""

    def convolve(self, rows: Past, taps: Weights, dilation: int) -> Tensor:
        """SiLU of a causal convolution. `taps` is [taps * width], the oldest first."""

    def pool(
        self, values: Past, logits: Past | None, biases: Weights | None, ratio: int, overlaps: bool
    ) -> Tensor:
        """For a token that ends a group of `ratio`, the group's mean. Other tokens get zeros.

        Each column is weighted by the softmax of logit + bias, where biases is [ratio * width].
        With `overlaps`, the members are the second halves of this group's rows, and the first
        halves of the last group's.
        """

    def store_entries(self, x: Tensor, entries: Weights) -> None:
        """The rows of the tokens that end a group."""

    def previous_rows(self, rows: Past) -> Tensor:
        """For each token, the row of the one before it. A sequence's first gets zeros."""

    def previous_entries(self, entries: Weights) -> Tensor:
        """The same, where each token has an entry."""

    def choose_entries(
        self, q: Tensor, weights: Tensor | None, entries: Weights, top_k: int
    ) -> Tensor:
        """As `choose_keys`, among the entries of whole groups. By default the weights are 1."""

    def compressed_attention(
        self,
        q: Tensor,
        recent: Past,
        entries: Weights | None,
        chosen: Tensor | None,
        scale: float,
        sinks: Weights,
    ) -> Tensor:
        """Over a token's own row, those in its history, and the chosen entries or else all.

        Each of those is both key and value, for all heads.
        """
