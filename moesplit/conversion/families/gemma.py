"""Gemma 4 with experts, whose window layers and full layers have heads of different sizes."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from gguf import GGUFWriter

from moesplit.conversion.families.base import Family, norm
from moesplit.conversion.plan import Planned, copied, linear
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards

_WINDOW = "sliding_attention"
_FULL = "full_attention"
_NORMS = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_STILL = 1e30  # divides the frequency of a pair that does not rotate


class Gemma4(Family):
    architecture = "gemma4"
    pre = "gemma4"
    ffn_norm = "post_attention_norm"
    width_key = "moe_intermediate_size"
    top_k_key = "top_k_experts"
    defaults: ClassVar = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
        "rope_parameters": {
            _WINDOW: {"rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    fixed: ClassVar = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        "attention_bias": (False,),
        "use_bidirectional_attention": ("vision",),  # which leaves text causal
    }

    def __init__(self, config: JsonFile) -> None:
        if not config.get("enable_moe_block", bool, False):
            raise config.error(
                "describes a dense Gemma 4; moesplit serves only Mixture-of-Experts models"
            )
        super().__init__(config)
        config = self.config
        self._keys_are_values = config.get("attention_k_eq_v", bool, False)  # in full layers
        self._windowed = self._read_layer_types()
        self._shapes = self._read_head_shapes()
        ropes = config.section("rope_parameters")
        self.rope = ropes.section(_FULL)
        self._window_rope = ropes.section(_WINDOW)
        if self.rope.values.get("rope_type") != "proportional":
            raise config.error("needs 'proportional' RoPE in its full_attention layers")
        self.rope.require("factor", 1.0)
        self._window_rope.require("rope_type", "default")
        self._window_rope.require("partial_rotary_factor", 1.0)

    def _read_layer_types(self) -> list[bool]:
        usual = [_WINDOW if (layer + 1) % 6 else _FULL for layer in range(self.layers)]
        kinds = self.config.get("layer_types", list, usual)
        if len(kinds) != self.layers or any(kind not in (_WINDOW, _FULL) for kind in kinds):
            raise self.config.error(f"needs {_WINDOW} or {_FULL} in layer_types for each layer")
        return [kind == _WINDOW for kind in kinds[:-1]] + [False]  # as transformers forces it

    def _read_head_shapes(self) -> list[tuple[int, int]]:
        """Each layer's head size and KV head count."""
        config = self.config
        plain = (self.head_dim, self.kv_heads)
        if "per_layer_config" not in config.values:  # as published; transformers saves the other
            count = config.size("num_global_key_value_heads", self.kv_heads)
            full = config.size("global_head_dim", 512), count if self._keys_are_values else plain[1]
            return [plain if windowed else full for windowed in self._windowed]
        shapes = [plain] * self.layers
        layers = config.section("per_layer_config")
        for key in layers.values:
            own = layers.section(key)
            known = own.values.keys() <= {"head_dim", "num_key_value_heads"}
            if not (known and key.isdecimal() and int(key) < self.layers):
                raise config.error(
                    f"has a per_layer_config for {key!r:.40} that GGUF cannot record"
                )
            size = own.size("head_dim", plain[0])
            count = own.size("num_key_value_heads", plain[1])
            shapes[int(key)] = size, count
        sizes = [self.head_dim if windowed else shapes[-1][0] for windowed in self._windowed]
        if sizes != [size for size, _ in shapes]:
            raise config.error("varies head_dim among layers of one type, which GGUF cannot record")
        return shapes

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_sliding_window(self.config.size("sliding_window", 512))
        writer.add_sliding_window_pattern(self._windowed)
        writer.add_rope_freq_base_swa(self._window_rope.get("rope_theta", float, 1e4))
        # 0 for none, since llama.cpp takes an absent key for 30.
        writer.add_final_logit_softcapping(self.config.get("final_logit_softcapping", float, 0.0))
        writer.add_shared_kv_layers(0)
        writer.add_embedding_length_per_layer_input(0)

    def write_heads(self, writer: GGUFWriter) -> None:
        full = self._shapes[-1][0]
        writer.add_head_count_kv([count for _, count in self._shapes])
        writer.add_key_length(full)
        writer.add_value_length(full)
        writer.add_rope_dimension_count(full)
        writer.add_key_length_swa(self.head_dim)
        writer.add_value_length_swa(self.head_dim)
        writer.add_rope_dimension_count_swa(self.head_dim)

    def plan(self, source: Shards) -> Iterator[Planned]:
        pairs = self._shapes[-1][0] // 2
        rotated = int(pairs * self.rope.get("partial_rotary_factor", float, 1.0))
        divisors = np.where(np.arange(pairs) < rotated, 1, _STILL).astype(np.float32)
        yield Planned("rope_freqs.weight", (pairs,), lambda m, a, b: divisors[None])
        yield from super().plan(source)

    def plan_token_mixing(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        new = f"{new}.attn"
        old = f"{old}.self_attn"
        (size, count) = self._shapes[layer]
        heads = {"q": self.heads, "k": count}
        if self._windowed[layer] or not self._keys_are_values:
            heads["v"] = count
        yield from self.plan_heads(source, new, old, heads, size)
        for role in "qk":
            yield norm(source, f"{new}_{role}_norm", f"{old}.{role}_norm", size)

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        experts = self.experts
        width = self.width
        hidden = self.hidden
        for ours, theirs in _NORMS.items():
            yield norm(source, f"{new}.{ours}", f"{old}.{theirs}", hidden)
        dense_width = self.config.size("intermediate_size")
        yield from self.plan_mlp(source, new, "", f"{old}.mlp", dense_width)
        yield from linear(source, f"{new}.ffn_gate_inp", f"{old}.router.proj", experts, hidden)
        for ours, theirs, shape in (
            ("ffn_gate_inp.scale", "router.scale", (hidden,)),
            ("ffn_gate_up_exps.weight", "experts.gate_up_proj", (experts, 2 * width, hidden)),
            ("ffn_down_exps.weight", "experts.down_proj", (experts, hidden, width)),
            ("ffn_down_exps.scale", "router.per_expert_scale", (experts,)),
            ("layer_output_scale.weight", "layer_scalar", (1,)),
        ):
            yield copied(source, f"{new}.{ours}", f"{old}.{theirs}", *shape)
