"""Stands in for a backend while a model loads, and only adds up what it would hold."""

from dataclasses import dataclass

from attention_service.batch import Q8_BLOCK
from attention_service.memory.matrix_types import device_bytes
from attention_service.ops import DeltaSpec, RouterSpec
from moesplit._kernels import PAGE_TOKENS
from moesplit.arrays import Floats
from moesplit.weights.tensors import Tensor

_HEADS = ("output.weight", "token_embd.weight")
# Window pages are for a step and so many sequences, and then grow slowly with the cache.
_LEAST_WINDOWS = 4
_PAGES_PER_WINDOW_PAGE = 16


def _bytes_of(values: int, blocks: int, kv_type: str) -> int:
    return blocks * (Q8_BLOCK + 2) if kv_type == "q8" else values * 2


@dataclass(slots=True)
class ModelFootprint:
    weight_bytes: int = 0  # as they are in the file
    gpu_weight_bytes: int = 0
    weight_values: int = 0
    cache_values: int = 0  # for each token
    cache_blocks: int = 0
    window: int = 0  # the widest
    window_values: int = 0  # the part of cache_values that layers with a window have
    window_blocks: int = 0
    entry_values: int = 0  # in a page, for its groups of tokens
    state_bytes: int = 0  # of one recurrent state
    widest: int = 0  # of the results within a layer
    hidden: int = 0
    streams_width: int = 0  # of all residual streams together
    input_width: int = 0  # of what the host gives for each token
    encoder_values: int = 0  # in the weights for images
    encoder_work_bytes: int = 0  # for the largest image
    least_step: int = 0  # the tokens of an image that one step must hold

    def encoder_bytes(self, on_gpu: bool) -> int:
        return self.encoder_values * (2 if on_gpu else 4) + self.encoder_work_bytes

    @property
    def activation_bytes(self) -> int:
        """About what a step needs for each of its tokens."""
        return 4 * (
            3 * self.widest
            + 8 * max(self.hidden, self.streams_width)
            + self.input_width
            - self.hidden
        )

    def token_bytes(self, kv_type: str) -> int:
        """In all layers."""
        entry_bytes = 2 * self.entry_values // PAGE_TOKENS
        return _bytes_of(self.cache_values, self.cache_blocks, kv_type) + entry_bytes

    def window_pages(self, pages: int, step_tokens: int) -> int:
        """Beside so many in the other layers. 0 if layers with a window need as many as those."""
        one_sequence = -(-self.window // PAGE_TOKENS) + 2
        needed = -(-step_tokens // PAGE_TOKENS) + _LEAST_WINDOWS * one_sequence
        wanted = needed + pages // _PAGES_PER_WINDOW_PAGE
        return wanted if self.window and wanted < pages and not self.state_bytes else 0

    def cache_bytes(self, pages: int, step_tokens: int, kv_type: str) -> int:
        saved_pages = pages - (self.window_pages(pages, step_tokens) or pages)
        saved = saved_pages * _bytes_of(self.window_values, self.window_blocks, kv_type)
        return (pages * self.token_bytes(kv_type) - saved) * PAGE_TOKENS

    def load_matrix(self, tensor: Tensor, transposed: bool = False) -> None:
        count, rows, columns = (1, *tensor.shape)[-3:]
        self.weight_bytes += tensor.data.size
        self.gpu_weight_bytes += device_bytes(tensor, transposed)
        self.weight_values += count * rows * columns
        if tensor.name in _HEADS:
            self.hidden = columns
        else:
            self.widest = max(self.widest, count * max(rows, columns))

    def load_vector(self, values: Floats) -> None:
        self.weight_bytes += values.nbytes
        self.gpu_weight_bytes += values.nbytes

    def load_router(self, spec: RouterSpec) -> None:
        """Its matrix is counted with the others."""

    def new_cache(
        self, kv_heads: int, head_dim: int, window: int = 0, sparse: bool = False
    ) -> None:
        self._add_cache(2 * kv_heads, head_dim)
        if window:
            self.window = max(self.window, window)
            self.window_values += 2 * kv_heads * head_dim
            self.window_blocks += 2 * kv_heads * -(-head_dim // Q8_BLOCK)

    def new_latent_cache(self, latent_dim: int, rotary_dim: int, sparse: bool = False) -> None:
        self._add_cache(1, latent_dim)
        self._add_cache(1, rotary_dim)

    def new_key_cache(self, size: int) -> None:
        self._add_cache(1, size)

    def new_entries(self, size: int, ratio: int) -> None:
        self.entry_values += size * max(1, PAGE_TOKENS // ratio)

    def new_history(self, rows: int, width: int) -> None:
        self.state_bytes += 4 * rows * width

    def new_recurrence(self, spec: DeltaSpec) -> None:
        self.load_vector(spec.taps)
        self.state_bytes += (
            4 * spec.value_heads * spec.key_dim * spec.value_dim + spec.taps[1:].nbytes
        )
        self.widest = max(self.widest, 2 * spec.taps.shape[1])  # several of its kind live at once

    def _add_cache(self, count: int, size: int) -> None:
        self.cache_values += count * size
        self.cache_blocks += count * -(-size // Q8_BLOCK)
