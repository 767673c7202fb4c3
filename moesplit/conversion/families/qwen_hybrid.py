"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from gguf import GGUFWriter

from moesplit.conversion.families.base import centred, norm
from moesplit.conversion.families.qwen import ALL_SPARSE, Qwen2Moe, write_sections
from moesplit.conversion.plan import Order, Planned, columns_of, copied, mapped, rows_of
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards


class _Hybrid(Qwen2Moe):
    ffn_norm = "post_attention_norm"
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}
    fixed: ClassVar = ALL_SPARSE | {"norm_topk_prob": (True,), "attn_output_gate": (True,)}

    def __init__(self, config: JsonFile) -> None:
        super().__init__(config)
        config = self.config
        self._key_heads = config.size("linear_num_key_heads", 16)
        self._value_heads = config.size("linear_num_value_heads", 32)
        self._size = config.size("linear_key_head_dim", 128)
        self._taps = config.size("linear_conv_kernel_dim", 4)
        if config.size("linear_value_head_dim", 128) != self._size:
            raise config.error(
                "has a linear_value_head_dim other than its linear_key_head_dim, "
                "which GGUF cannot record"
            )
        if self._value_heads % self._key_heads:
            raise config.error("needs linear_num_value_heads to be a multiple of the key heads")
        self._keys = self._key_heads * self._size
        self._values = self._value_heads * self._size
        self._interval = self._full_attention_interval()

    def _full_attention_interval(self) -> int:
        kinds = self.config.get("layer_types", list, [])
        kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
        if not kinds:
            return self.config.size("full_attention_interval", 4)
        interval = [*kinds, "full_attention"].index("full_attention") + 1
        period = ["linear_attention"] * (interval - 1) + ["full_attention"]
        if kinds != [period[layer % interval] for layer in range(self.layers)]:
            raise self.config.error(
                "has layer_types without full attention at regular intervals, "
                "which GGUF cannot record"
            )
        return interval

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_ssm_conv_kernel(self._taps)
        writer.add_ssm_state_size(self._size)
        writer.add_ssm_group_count(self._key_heads)
        writer.add_ssm_time_step_rank(self._value_heads)
        writer.add_ssm_inner_size(self._values)
        writer.add_full_attention_interval(self._interval)

    def is_recurrent(self, layer: int) -> bool:
        return (layer + 1) % self._interval > 0

    def block_twin(self) -> int:
        return self._interval - 1

    def rotated_dims(self) -> int:
        return int(self.head_dim * self.rope.get("partial_rotary_factor", float))

    def qk_norm_size(self, rows: int) -> int:
        return self.head_dim

    def plan(self, source: Shards) -> Iterator[Planned]:
        """The checkpoint's norms multiply by 1 + weight, except the recurrence's own."""
        for tensor in super().plan(source):
            is_centred = "norm" in tensor.name and ".ssm_" not in tensor.name
            yield centred(tensor) if is_centred else tensor

    def plan_token_mixing(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        if self.is_recurrent(layer):
            return self._plan_delta_net(source, new, f"{old}.linear_attn")
        # Each head's query rows are followed by as many for its gate.
        heads = {"q": 2 * self.heads, "k": self.kv_heads, "v": self.kv_heads}
        return self.plan_heads(source, f"{new}.attn", f"{old}.self_attn", heads, self.head_dim)

    def _plan_delta_net(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        yield from self.plan_inputs(source, new, old)
        channels = 2 * self._keys + self._values
        heads = self._value_heads
        taps = copied(
            source, f"{new}.ssm_conv1d.weight", f"{old}.conv1d.weight", channels, 1, self._taps
        )
        yield rows_of(replace(taps, shape=(channels, self._taps)), self._channel_order())
        rates = copied(source, f"{new}.ssm_a", f"{old}.A_log", heads)
        yield columns_of(mapped(rates, lambda logs: -np.exp(logs)), self.head_order())
        bias = copied(source, f"{new}.ssm_dt.bias", f"{old}.dt_bias", heads)
        yield columns_of(bias, self.head_order())
        yield norm(source, f"{new}.ssm_norm", f"{old}.norm", self._size)
        out = copied(
            source, f"{new}.ssm_out.weight", f"{old}.out_proj.weight", self.hidden, self._values
        )
        yield columns_of(out, self._value_order())

    def plan_inputs(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        """The projections into the recurrence."""
        raise NotImplementedError

    def head_order(self) -> Order:
        """For each of the file's value heads, its place in the checkpoint."""
        return np.arange(self._value_heads)

    def _value_order(self) -> Order:
        return np.arange(self._values).reshape(-1, self._size)[self.head_order()].ravel()

    def _channel_order(self) -> Order:
        """Of the queries, keys and values together."""
        return np.concatenate([np.arange(2 * self._keys), 2 * self._keys + self._value_order()])


class Qwen3Next(_Hybrid):
    architecture = "qwen3next"

    def plan_inputs(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        """The checkpoint has, for each key head: its query, its key, its values, their gates."""
        rows = 2 * (self._keys + self._values)
        size = self._size
        fused = copied(source, "", f"{old}.in_proj_qkvz.weight", rows, self.hidden)
        cuts = [size, 2 * size, 2 * size + self._values // self._key_heads]
        *qkv, gates = np.split(np.arange(rows).reshape(self._key_heads, -1), cuts, axis=1)
        yield rows_of(replace(fused, name=f"{new}.attn_qkv.weight"), np.concatenate(qkv, None))
        yield rows_of(replace(fused, name=f"{new}.attn_gate.weight"), gates.ravel())
        shape = 2 * self._value_heads, self.hidden
        yield copied(source, f"{new}.ssm_ba.weight", f"{old}.in_proj_ba.weight", *shape)


class Qwen35Moe(_Hybrid):
    architecture = "qwen35moe"
    pre = "qwen35"

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        write_sections(writer, self.rope, [11, 11, 10])

    def head_order(self) -> Order:
        """A key head's value heads are neighbours in the checkpoint, but take turns in GGUF."""
        return super().head_order().reshape(self._key_heads, -1).T.ravel()

    def plan_inputs(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        for name, role, order in (
            ("attn_qkv", "qkv", self._channel_order()),
            ("attn_gate", "z", self._value_order()),
            ("ssm_beta", "b", self.head_order()),
            ("ssm_alpha", "a", self.head_order()),
        ):
            names = f"{new}.{name}.weight", f"{old}.in_proj_{role}.weight"
            yield rows_of(copied(source, *names, len(order), self.hidden), order)
