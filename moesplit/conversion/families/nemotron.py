"""Nemotron-3, whose layers are each Mamba-2, attention or experts."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from gguf import GGUFWriter

from moesplit.conversion.families.base import BLOCK, Family, norm, write_keys
from moesplit.conversion.plan import Planned, copied, linear, mapped, reshaped, stacked
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards

_MAMBA, _ATTENTION, _EXPERTS = "M*E"
_LETTERS = {
    "mamba": _MAMBA,
    "linear_attention": _MAMBA,
    "attention": _ATTENTION,
    "full_attention": _ATTENTION,
    "moe": _EXPERTS,
}


def _pattern(config: JsonFile) -> str:
    kinds = config.get("layers_block_type", list, [])
    pattern = "".join(_LETTERS.get(str(kind), "-") for kind in kinds) or config.get(
        "hybrid_override_pattern", str
    )
    if set(pattern) - set(_LETTERS.values()) or _EXPERTS not in pattern:
        raise config.error(
            "has dense layers; moesplit converts only Nemotron's Mixture-of-Experts models"
        )
    return pattern


class NemotronH(Family):
    architecture = "nemotron_h_moe"
    pre = "pixtral"
    width_key = "moe_intermediate_size"
    adjacent_rope = True  # as llama.cpp's files have them, though nothing is rotated
    defaults: ClassVar = {"rms_norm_eps": 1e-5, "head_dim": 128}
    fixed: ClassVar = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu",),
        "n_shared_experts": (1,),
    }
    aliases: ClassVar = {"layer_norm_epsilon": "rms_norm_eps"}
    renames: ClassVar = {
        r"^backbone\.": "model.",
        r"^model\.embeddings?\.": "model.embed_tokens.",
        r"^model\.norm_f\.": "model.norm.",
    }

    def __init__(self, config: JsonFile) -> None:
        self._kinds = _pattern(config)
        super().__init__(
            JsonFile(config.path, config.values | {"num_hidden_layers": len(self._kinds)})
        )
        config = self.config
        self._mamba_heads = config.size("mamba_num_heads", 128)
        self._inner = self._mamba_heads * config.size("mamba_head_dim", 64)
        self._state = config.size("ssm_state_size", 128)
        self._groups = config.size("n_groups", 8)
        self._taps = config.size("conv_kernel", 4)
        self._shared = config.size("moe_shared_expert_intermediate_size")
        self._latent = config.count("moe_latent_size")

    def dense_width(self) -> list[int]:
        return [self.width * (kind == _EXPERTS) for kind in self._kinds]

    def write_heads(self, writer: GGUFWriter) -> None:
        writer.add_head_count_kv([self.kv_heads * (kind == _ATTENTION) for kind in self._kinds])
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        config = self.config
        writer.add_layer_norm_eps(config.get("rms_norm_eps", float))
        writer.add_ssm_conv_kernel(self._taps)
        writer.add_ssm_inner_size(self._inner)
        writer.add_ssm_state_size(self._state)
        writer.add_ssm_group_count(self._groups)
        writer.add_ssm_time_step_rank(self._mamba_heads)
        writer.add_expert_shared_count(1)
        writer.add_expert_shared_feed_forward_length(self._shared)
        writer.add_expert_weights_scale(config.get("routed_scaling_factor", float, 1.0))
        writer.add_expert_weights_norm(config.get("norm_topk_prob", bool, True))
        writer.add_expert_group_count(config.size("n_group", 1))
        writer.add_expert_group_used_count(config.size("topk_group", 1))
        if self._latent:
            write_keys(writer, {"moe_latent_size": self._latent})

    def plan_layer(self, source: Shards, layer: int, new: str, old: str) -> Iterator[Planned]:
        yield norm(source, f"{new}.attn_norm", f"{old}.norm", self.hidden)
        if self._kinds[layer] == _MAMBA:
            yield from self._plan_mamba(source, f"{new}.ssm", f"{old}.mixer")
        elif self._kinds[layer] == _ATTENTION:
            yield from self.plan_attention(source, f"{new}.attn", f"{old}.mixer")
        else:
            yield from self.plan_experts(source, new, f"{old}.mixer")

    def block_entry(self, key: str, values: list[Any]) -> Any:
        return max(values)  # it has both attention and experts

    def plan_block(self, source: Shards, new: str) -> Iterator[Planned]:
        second = f"{BLOCK}.layers.1"
        yield from self.plan_block_input(source, f"{new}.nextn", self.hidden)
        yield from self.plan_layer(source, self._kinds.index(_ATTENTION), new, BLOCK)
        yield norm(source, f"{new}.post_attention_norm", f"{second}.norm", self.hidden)
        yield from self.plan_experts(source, new, f"{second}.mixer")
        yield norm(
            source, f"{new}.nextn.shared_head_norm", f"{second}.final_layernorm", self.hidden
        )

    def _plan_mamba(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        heads = self._mamba_heads
        inner = self._inner
        channels = inner + 2 * self._groups * self._state
        yield from linear(
            source, f"{new}_in", f"{old}.in_proj", inner + channels + heads, self.hidden
        )
        yield reshaped(source, f"{new}_conv1d.weight", f"{old}.conv1d.weight", channels, self._taps)
        if f"{old}.conv1d.bias" in source:
            yield copied(source, f"{new}_conv1d.bias", f"{old}.conv1d.bias", channels)
        yield copied(source, f"{new}_dt.bias", f"{old}.dt_bias", heads)
        yield mapped(
            reshaped(source, f"{new}_a", f"{old}.A_log", heads, 1), lambda logs: -np.exp(logs)
        )
        yield reshaped(source, f"{new}_d", f"{old}.D", heads, 1)
        yield reshaped(
            source, f"{new}_norm.weight", f"{old}.norm.weight", self._groups, inner // self._groups
        )
        yield from linear(source, f"{new}_out", f"{old}.out_proj", self.hidden, inner)

    def plan_experts(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        hidden = self.hidden
        narrow = self._latent or hidden
        yield from linear(source, f"{new}.ffn_gate_inp", f"{old}.gate", self.experts, hidden)
        yield copied(
            source, f"{new}.exp_probs_b.bias", f"{old}.gate.e_score_correction_bias", self.experts
        )
        if self._latent:
            yield from linear(
                source, f"{new}.ffn_latent_down", f"{old}.fc1_latent_proj", narrow, hidden
            )
            yield from linear(
                source, f"{new}.ffn_latent_up", f"{old}.fc2_latent_proj", hidden, narrow
            )
        for role, order in (("up", 1), ("down", -1)):
            names = f"{new}.ffn_{role}_shexp", f"{old}.shared_experts.{role}_proj"
            yield from linear(source, *names, *(self._shared, hidden)[::order])
            shape = (self.width, narrow)[::order]
            each = [
                copied(source, "", f"{old}.experts.{e}.{role}_proj.weight", *shape)
                for e in range(self.experts)
            ]
            yield stacked(f"{new}.ffn_{role}_exps.weight", each)
