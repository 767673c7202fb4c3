"""What decoders with Llama's tensor names have in common."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from gguf import GGUFValueType, GGUFWriter, RopeScalingType

from moesplit.conversion.plan import (
    Planned,
    copied,
    halves,
    linear,
    mapped,
    paired_for_rope,
    side_by_side,
    stacked,
)
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards
from moesplit.weights.prediction_block import FAMILIES

_ROLES = ("gate", "up", "down")
_WRAPPED = "model.language_model"  # where a multimodal checkpoint has its decoder
BLOCK = "mtp"  # where the prediction block's tensors are put, whatever their names were
_BLOCK_RENAMES = {
    r"^mtp\.(layers\.)?0\.": "mtp.",
    r"^mtp\.fc\.": "mtp.eh_proj.",
    r"^mtp\.fc_(e|h)(mbedding|idden)\.": r"mtp.\1_proj.",
    r"^mtp\.pre_fc_norm_(e|h)(mbedding|idden)\.": r"mtp.\1norm.",
    r"^mtp\.shared_head\.norm\.": "mtp.norm.",
}
_LAYER_ARRAYS = (
    *("feed_forward_length", "swiglu_clamp_exp", "swiglu_clamp_shexp"),
    *("attention.head_count_kv", "attention.compress_ratios"),
)
_OTHER_SENSES = (
    "visual",
    "vision_tower",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "multi_modal_projector",
    "patch_merge_mlp",
)


def write_keys(writer: GGUFWriter, keys: dict[str, Any]) -> None:
    """Under the architecture's prefix, for those that the `gguf` package has no method for."""
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, kind)


class Family:
    architecture: ClassVar[str]
    pre: ClassVar[str]  # its usual pre-tokenizer
    defaults: ClassVar[dict[str, Any]] = {}  # for settings that config.json may leave out
    # Settings that GGUF cannot record, and the values that its readers assume.
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {}
    aliases: ClassVar[dict[str, str]] = {}  # other names of settings, and the usual ones
    renames: ClassVar[dict[str, str]] = {}  # patterns in tensors' names, and what they stand for
    width_key = "intermediate_size"
    top_k_key = "num_experts_per_tok"
    moe_name = "mlp"
    expert_names = ("gate_proj", "up_proj", "down_proj")
    ffn_norm = "ffn_norm"
    adjacent_rope = False  # GGUF pairs rows otherwise than the checkpoint does
    rounds_yarn_bounds = True
    has_block = False  # for multi-token prediction, in the same file. `plan` finds out

    def __init__(self, config: JsonFile) -> None:
        aliased = {
            usual: config.values[other]
            for other, usual in self.aliases.items()
            if other in config.values
        }
        self.config = config = JsonFile(config.path, self.defaults | config.values | aliased)
        for key, allowed in ({"hidden_act": ("silu",)} | self.fixed).items():
            config.require(key, *allowed)
        self.hidden = config.size("hidden_size")
        self.vocabulary = config.size("vocab_size")
        self.layers = config.size("num_hidden_layers")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_dim = config.size("head_dim", self.hidden // self.heads)
        count_keys = [key for key in ("num_experts", "n_routed_experts") if key in config.values]
        self.experts = config.size([*count_keys, "num_local_experts"][0])
        self.width = config.size(self.width_key)
        scaling = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
        self.rope = JsonFile(config.path, config.values | scaling)
        self.scaling = self.rope.get("rope_type", str, self.rope.get("type", str, "default"))
        if self.scaling not in ("default", "linear", "yarn"):
            raise config.error(f"asks for {self.scaling!r} RoPE scaling, which is not supported")

    def write_metadata(self, writer: GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(self.layers)
        writer.add_context_length(config.size("max_position_embeddings"))
        writer.add_embedding_length(self.hidden)
        if dense_width := self.dense_width():
            writer.add_feed_forward_length(dense_width)
        writer.add_expert_feed_forward_length(self.width)
        writer.add_head_count(self.heads)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", float, 1e-6))
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(config.size(self.top_k_key))
        writer.add_vocab_size(self.vocabulary)
        self.write_heads(writer)
        self._write_rope(writer)

    def dense_width(self) -> int | list[int]:
        return self.config.count("intermediate_size")

    def write_stored_settings(self, writer: GGUFWriter, source: Shards) -> None:
        """Those that the checkpoint keeps in tensors. It comes after the plan."""

    def layer_kinds(self, key: str, *allowed: str) -> list[str]:
        """One for each layer, or none if the setting is absent."""
        kinds = self.config.get(key, list, [])[: self.layers]
        if kinds and (len(kinds) < self.layers or any(kind not in allowed for kind in kinds)):
            raise self.config.error(f"needs one of {', '.join(allowed)} in {key} for each layer")
        return kinds

    def write_heads(self, writer: GGUFWriter) -> None:
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_dimension_count(self.rotated_dims())

    def rotated_dims(self) -> int:
        return self.head_dim

    def _write_rope(self, writer: GGUFWriter) -> None:
        rope = self.rope
        writer.add_rope_freq_base(rope.get("rope_theta", float, 10000.0))
        if self.scaling != "default":
            writer.add_rope_scaling_type(RopeScalingType(self.scaling))
            writer.add_rope_scaling_factor(rope.get("factor", float))
        if self.scaling == "yarn":
            trained = rope.size(
                "original_max_position_embeddings", rope.size("max_position_embeddings")
            )
            writer.add_rope_scaling_orig_ctx_len(trained)
            writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast", float, 32.0))
            writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow", float, 1.0))
            rope.require("attention_factor", None)
            rope.require("truncate", self.rounds_yarn_bounds)
            self.write_yarn_magnitude(writer)

    def write_yarn_magnitude(self, writer: GGUFWriter) -> None:
        self.rope.require("mscale_all_dim", 0)

    def plan(self, source: Shards) -> Iterator[Planned]:
        for pattern, usual in self.renames.items():
            source.rename(partial(re.sub, pattern, usual))
        table = self.vocabulary, self.hidden
        root = _WRAPPED if f"{_WRAPPED}.embed_tokens.weight" in source else "model"
        yield copied(source, "token_embd.weight", f"{root}.embed_tokens.weight", *table)
        yield from self.plan_end(source, root)
        if self.config.get("tie_word_embeddings", bool, False):
            source.skip(["lm_head.weight"])
        else:
            yield copied(source, "output.weight", "lm_head.weight", *table)
        for layer in range(self.layers):
            yield from self.plan_layer(source, layer, f"blk.{layer}", f"{root}.layers.{layer}")
        source.rename(partial(re.sub, rf"^{root}\.layers\.{self.layers}\.", f"{BLOCK}."))
        for pattern, usual in _BLOCK_RENAMES.items():
            source.rename(partial(re.sub, pattern, usual))
        if self.keeps_block(source):
            self.has_block = True
            yield from self.plan_block(source, f"blk.{self.layers}")
        source.skip(name for name in source.unused if self._is_spare(name))

    def keeps_block(self, source: Shards) -> bool:
        return self.architecture in FAMILIES and f"{BLOCK}.enorm.weight" in source

    def block_twin(self) -> int:
        """A layer that is like the prediction block's."""
        return self.layers - 1

    def plan_block(self, source: Shards, new: str) -> Iterator[Planned]:
        yield from self.plan_block_input(source, f"{new}.nextn", self.hidden)
        yield from Family.plan_layer(self, source, self.block_twin(), new, BLOCK)
        yield norm(source, f"{new}.nextn.shared_head_norm", f"{BLOCK}.norm", self.hidden)

    def plan_block_input(self, source: Shards, new: str, normed: int) -> Iterator[Planned]:
        """`normed` is how many weights the norm of the model's result has."""
        hidden = self.hidden
        name = f"{new}.eh_proj.weight"
        yield norm(source, f"{new}.enorm", f"{BLOCK}.enorm", hidden)
        yield norm(source, f"{new}.hnorm", f"{BLOCK}.hnorm", normed)
        if f"{BLOCK}.eh_proj.weight" in source:
            yield copied(source, name, f"{BLOCK}.eh_proj.weight", hidden, 2 * hidden)
        else:
            parts = [copied(source, "", f"{BLOCK}.{x}_proj.weight", hidden, hidden) for x in "eh"]
            yield side_by_side(name, *parts)

    def plan_separate_block(self, source: Shards, own: list[Planned]) -> list[Planned]:
        """For an mtp-*.gguf, if the block must have one. `own` is the model's plan."""
        return []

    def declare_block(self, writer: GGUFWriter) -> None:
        """After `write_metadata`."""
        values = writer.kv_data[0]
        values[f"{writer.arch}.block_count"].value += 1
        writer.add_nextn_predict_layers(1)
        for key in _LAYER_ARRAYS:
            entry = values.get(f"{writer.arch}.{key}")
            if entry and isinstance(entry.value, list):
                entry.value = [*entry.value, self.block_entry(key, entry.value)]

    def block_entry(self, key: str, values: list[Any]) -> Any:
        """In an array with one for each layer."""
        return values[self.block_twin()]

    def plan_end(self, source: Shards, root: str) -> Iterator[Planned]:
        """What lies between the last layer and the head."""
        yield norm(source, "output_norm", f"{root}.norm", self.hidden)

    def plan_layer(self, source: Shards, layer: int, new: str, old: str) -> Iterator[Planned]:
        yield norm(source, f"{new}.attn_norm", f"{old}.input_layernorm", self.hidden)
        yield from self.plan_token_mixing(source, layer, new, old)
        yield norm(source, f"{new}.{self.ffn_norm}", f"{old}.post_attention_layernorm", self.hidden)
        yield from self.plan_feed_forward(source, layer, new, old)

    def _is_spare(self, name: str) -> bool:
        """Further prediction blocks, image and sound towers, and tables computed anew."""
        match name.split("."):
            case [*_, "inv_freq"] | ["mtp", *_]:
                return True
            case ["model", part, *_] | [part, *_] if part in _OTHER_SENSES:
                return True
            case ["model", "layers", index, *_] | [
                "model",
                "language_model",
                "layers",
                index,
                *_,
            ] if index.isdecimal():
                return int(index) >= self.layers
        return False

    def plan_token_mixing(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        """For families whose layers are not all alike to override."""
        return self.plan_attention(source, f"{new}.attn", f"{old}.self_attn")

    def plan_attention(self, source: Shards, new: str, old: str) -> Iterator[Planned]:
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        return self.plan_heads(source, new, old, heads, self.head_dim)

    def plan_heads(
        self, source: Shards, new: str, old: str, heads: dict[str, int], head_dim: int
    ) -> Iterator[Planned]:
        for role, count in heads.items():
            rows = count * head_dim
            paired = self.adjacent_rope and role != "v"
            for tensor in linear(source, f"{new}_{role}", f"{old}.{role}_proj", rows, self.hidden):
                yield paired_for_rope(tensor, head_dim) if paired else tensor
            if role != "v" and (size := self.qk_norm_size(rows)):
                yield norm(source, f"{new}_{role}_norm", f"{old}.{role}_norm", size)
        yield from linear(
            source, f"{new}_output", f"{old}.o_proj", self.hidden, self.heads * head_dim
        )

    def qk_norm_size(self, rows: int) -> int:
        """0 for no norm."""
        return 0

    def plan_feed_forward(
        self, source: Shards, layer: int, new: str, old: str
    ) -> Iterator[Planned]:
        moe = f"{old}.{self.moe_name}"
        yield from linear(source, f"{new}.ffn_gate_inp", f"{moe}.gate", self.experts, self.hidden)
        if f"{moe}.experts.gate_up_proj" in source:
            yield from self.plan_stacked(
                source, new, f"{moe}.experts.gate_up_proj", f"{moe}.experts.down_proj"
            )
            return
        for role, name in zip(_ROLES, self.expert_names, strict=True):
            shape = self._shape(role, self.width)
            each = [
                self.plan_expert(source, f"{moe}.experts.{e}.{name}.weight", *shape)
                for e in range(self.experts)
            ]
            yield stacked(f"{new}.ffn_{role}_exps.weight", each)

    def plan_expert(self, source: Shards, old: str, rows: int, columns: int) -> Planned:
        return copied(source, "", old, rows, columns)

    def plan_stacked(self, source: Shards, new: str, gate_up: str, down: str) -> Iterator[Planned]:
        """From tensors that hold all experts, with each one's gate rows before its up rows."""
        both = copied(source, "", gate_up, self.experts, 2 * self.width, self.hidden)
        yield from halves(both, f"{new}.ffn_gate_exps.weight", f"{new}.ffn_up_exps.weight")
        yield copied(
            source, f"{new}.ffn_down_exps.weight", down, self.experts, self.hidden, self.width
        )

    def plan_mlp(
        self, source: Shards, new: str, suffix: str, old: str, width: int
    ) -> Iterator[Planned]:
        for role in _ROLES:
            yield from linear(
                source, f"{new}.ffn_{role}{suffix}", f"{old}.{role}_proj", *self._shape(role, width)
            )

    def _shape(self, role: str, width: int) -> tuple[int, int]:
        return (self.hidden, width) if role == "down" else (width, self.hidden)


def norm(source: Shards, new: str, old: str, size: int) -> Planned:
    return copied(source, f"{new}.weight", f"{old}.weight", size)


def centred(tensor: Planned) -> Planned:
    """For a norm that multiplies by 1 + weight."""
    return mapped(tensor, lambda weights: weights + 1)
