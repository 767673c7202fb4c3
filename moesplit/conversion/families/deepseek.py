"""DeepSeek's models, and those that took over their experts or their latent attention."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf import ExpertGatingFuncType, GGUFWriter
from numpy.typing import NDArray

from moesplit.conversion.families.base import Family, norm
from moesplit.conversion.plan import Planned, copied, linear
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards


class SharedExperts(Family):
    """Leading dense layers, then routed experts in groups beside shared ones."""

    width_key = "moe_intermediate_size"
    sigmoid = True  # with a correction bias

    def dense_layers(self) -> int:
        """Should they not all lead, the plan finds a tensor missing."""
        if kinds := self.config.get("mlp_layer_types", list, []):
            return kinds.count("dense")
        return self.config.count("first_k_dense_replace")

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        config = self.config
        functions = ExpertGatingFuncType
        config.require("moe_layer_freq", 1)
        config.require("scoring_func", "sigmoid" if self.sigmoid else "softmax")
        writer.add_leading_dense_block_count(self.dense_layers())
        writer.add_expert_shared_count(config.count("n_shared_experts"))
        writer.add_expert_gating_func(functions.SIGMOID if self.sigmoid else functions.SOFTMAX)
        writer.add_expert_weights_scale(config.get("routed_scaling_factor", float, 1.0))
        writer.add_expert_weights_norm(config.get("norm_topk_prob", bool, False))
        grouped = self.sigmoid or config.get("topk_method", str, "greedy") != "greedy"
        writer.add_expert_group_count(config.size("n_group", 1) if grouped else 1)
        writer.add_expert_group_used_count(config.size("topk_group", 1) if grouped else 1)

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        mlp = f"{old}.mlp"
        if layer < self.dense_layers():
            yield from self.plan_mlp(source, new, "", mlp, self.config.size("intermediate_size"))
            return
        yield from super().plan_feed_forward(source, layer, new, old)
        if self.sigmoid:
            yield copied(
                source,
                f"{new}.exp_probs_b.bias",
                f"{mlp}.gate.e_score_correction_bias",
                self.experts,
            )
        if shared := self.config.count("n_shared_experts"):
            yield from self.plan_mlp(
                source, new, "_shexp", f"{mlp}.shared_experts", shared * self.width
            )


_GLM = {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}


class Glm4Moe(SharedExperts):
    architecture = "glm4moe"
    pre = "glm4"
    ffn_norm = "post_attention_norm"
    defaults: ClassVar = _GLM

    def rotated_dims(self) -> int:
        return int(self.head_dim * self.rope.get("partial_rotary_factor", float, 0.5))

    def qk_norm_size(self, rows: int) -> int:
        return self.head_dim if self.config.get("use_qk_norm", bool, False) else 0


class Latent(SharedExperts):
    architecture = "deepseek2"
    fixed: ClassVar = {"rope_interleave": (True,)}

    def __init__(self, config: JsonFile) -> None:
        super().__init__(config)
        size = self.config.size
        self._q_rank = self.config.count("q_lora_rank")
        self._latent = size("kv_lora_rank")
        self._plain = size("qk_nope_head_dim")
        self._rotary = self.config.count("qk_rope_head_dim")
        self._value = size("v_head_dim")

    def write_heads(self, writer: GGUFWriter) -> None:
        writer.add_head_count_kv(self.latent_heads())
        writer.add_key_length(self._latent + self._rotary)
        writer.add_value_length(self._latent)
        writer.add_key_length_mla(self._plain + self._rotary)
        writer.add_value_length_mla(self._value)
        writer.add_q_lora_rank(self._q_rank)
        writer.add_kv_lora_rank(self._latent)
        writer.add_rope_dimension_count(self._rotary)

    def latent_heads(self) -> int | list[int]:
        return 1

    def write_yarn_magnitude(self, writer: GGUFWriter) -> None:
        if scale := self.rope.get("mscale_all_dim", float, 0.0):
            if self.rope.values.get("mscale") != scale:
                raise self.config.error(
                    "has an mscale other than its mscale_all_dim, which GGUF cannot record"
                )
            writer.add_rope_scaling_yarn_log_mul(0.1 * scale)

    def plan_attention(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        hidden = self.hidden
        heads = self.heads
        latent = self._latent
        rank = self._q_rank
        q_rows = heads * (self._plain + self._rotary)
        if rank:
            yield from linear(source, f"{new}_q_a", f"{old}.q_a_proj", rank, hidden)
            yield norm(source, f"{new}_q_a_norm", f"{old}.q_a_layernorm", rank)
            yield from linear(source, f"{new}_q_b", f"{old}.q_b_proj", q_rows, rank)
        else:
            yield from linear(source, f"{new}_q", f"{old}.q_proj", q_rows, hidden)
        yield from linear(
            source, f"{new}_kv_a_mqa", f"{old}.kv_a_proj_with_mqa", latent + self._rotary, hidden
        )
        yield norm(source, f"{new}_kv_a_norm", f"{old}.kv_a_layernorm", latent)
        plain = self._plain
        period = self._plain + self._value
        both = copied(source, "", f"{old}.kv_b_proj.weight", heads * period, latent)

        def head(index: int) -> NDArray[Any]:
            return both.read(0, index * period, (index + 1) * period)

        yield Planned(
            f"{new}_k_b.weight", (heads, latent, plain), lambda h, a, b: head(h)[:plain].T[a:b]
        )
        yield Planned(
            f"{new}_v_b.weight", (heads, self._value, latent), lambda h, a, b: head(h)[plain:][a:b]
        )
        yield from linear(source, f"{new}_output", f"{old}.o_proj", hidden, heads * self._value)


class DeepseekV2(Latent):
    pre = "deepseek-llm"
    sigmoid = False
    defaults: ClassVar = {"q_lora_rank": 1536, "n_shared_experts": 2}
    fixed: ClassVar = {
        "norm_topk_prob": (False,),
        "topk_method": ("greedy", "group_limited_greedy"),
    }


class DeepseekV3(Latent):
    pre = "deepseek-v3"
    defaults: ClassVar = {
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }


class Glm4MoeLite(Latent):
    pre = "glm4"
    defaults: ClassVar = _GLM | {"q_lora_rank": 768, "routed_scaling_factor": 1.8}
