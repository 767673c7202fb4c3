"""For each model family, its GGUF metadata and where each tensor comes from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gguf import GGUFWriter

from moesplit.arrays import Floats
from moesplit.conversion.source import JsonFile, Safetensors


@dataclass(frozen=True, slots=True)
class Planned:
    name: str
    shape: tuple[int, ...]
    parts: list[Callable[[], Floats]]  # its rows in order: the whole, or one expert at a time


class Family:
    """What decoders with Llama's tensor names have in common."""

    architecture: str
    experts_key: str
    width_key: str

    def __init__(self, config: JsonFile) -> None:
        self.config = config
        self.hidden, self.vocabulary = config.size("hidden_size"), config.size("vocab_size")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_dim = config.size("head_dim", self.hidden // self.heads)
        self.experts = config.size(
            self.experts_key if self.experts_key in config.values else "num_local_experts"
        )
        self.width = config.size(self.width_key)
        self.rope = JsonFile(
            config.path,
            config.values
            | config.get("rope_scaling", dict, {})
            | config.get("rope_parameters", dict, {}),
        )
        if (
            kind := self.rope.get("rope_type", str, self.rope.get("type", str, "default"))
        ) != "default":
            raise config.error(f"asks for {kind!r} RoPE scaling, which is not supported")
        if (activation := config.get("hidden_act", str, "silu")) != "silu":
            raise config.error(f"asks for the activation {activation!r}, which is not supported")

    def write_metadata(self, writer: GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(config.size("num_hidden_layers"))
        writer.add_context_length(config.size("max_position_embeddings"))
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(config.size("intermediate_size"))
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_rope_freq_base(self.rope.get("rope_theta", float, 10000.0))
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", float, 1e-6))
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(config.size("num_experts_per_tok"))
        writer.add_vocab_size(self.vocabulary)

    def plan(self, source: Safetensors) -> Iterator[Planned]:
        copy, hidden = partial(_copy, source), self.hidden
        yield copy("token_embd", "model.embed_tokens", self.vocabulary, hidden)
        yield copy("output_norm", "model.norm", hidden)
        if self.config.get("tie_word_embeddings", bool, False):
            source.unused.discard("lm_head.weight")
        else:
            yield copy("output", "lm_head", self.vocabulary, hidden)
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        for layer in range(self.config.size("num_hidden_layers")):
            new, old = f"blk.{layer}", f"model.layers.{layer}"
            yield copy(f"{new}.attn_norm", f"{old}.input_layernorm", hidden)
            yield self.rotated(copy(f"{new}.attn_q", f"{old}.self_attn.q_proj", q_width, hidden))
            yield self.rotated(copy(f"{new}.attn_k", f"{old}.self_attn.k_proj", kv_width, hidden))
            yield copy(f"{new}.attn_v", f"{old}.self_attn.v_proj", kv_width, hidden)
            yield copy(f"{new}.attn_output", f"{old}.self_attn.o_proj", hidden, q_width)
            yield copy(f"{new}.ffn_norm", f"{old}.post_attention_layernorm", hidden)
            yield from self.plan_layer(source, new, old)

    def rotated(self, tensor: Planned) -> Planned:
        """Reorders the rows of queries or keys, where GGUF pairs them differently for RoPE."""
        return tensor

    def plan_layer(self, source: Safetensors, new: str, old: str) -> Iterator[Planned]:
        raise NotImplementedError

    def stacked_experts(
        self, source: Safetensors, new: str, gate_up: str, down: str
    ) -> Iterator[Planned]:
        """From tensors that hold all experts, with each one's gate rows before its up rows."""
        experts, width, hidden = self.experts, self.width, self.hidden
        source.claim(gate_up, (experts, 2 * width, hidden))
        source.claim(down, (experts, hidden, width))
        for role, name, rows, shape in (
            ("gate", gate_up, slice(0, width), (width, hidden)),
            ("up", gate_up, slice(width, 2 * width), (width, hidden)),
            ("down", down, slice(0, hidden), (hidden, width)),
        ):
            reads = [partial(source.read, name, (expert, rows)) for expert in range(experts)]
            yield Planned(f"{new}.ffn_{role}_exps.weight", (experts, *shape), [*reads])


def _copy(source: Safetensors, new: str, old: str, *shape: int) -> Planned:
    source.claim(f"{old}.weight", shape)
    return Planned(f"{new}.weight", shape, [partial(source.read, f"{old}.weight")])


class GraniteMoe(Family):
    architecture, experts_key, width_key = "granitemoe", "num_local_experts", "intermediate_size"

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        writer.add_attention_scale(self.config.get("attention_multiplier", float, 1.0))
        writer.add_embedding_scale(self.config.get("embedding_multiplier", float, 1.0))
        writer.add_residual_scale(self.config.get("residual_multiplier", float, 1.0))
        writer.add_logit_scale(self.config.get("logits_scaling", float, 1.0))

    def rotated(self, tensor: Planned) -> Planned:
        def read() -> Floats:  # each head's two halves become adjacent pairs
            halves = tensor.parts[0]().reshape(-1, 2, self.head_dim // 2, self.hidden)
            return halves.swapaxes(1, 2).reshape(tensor.shape)

        return Planned(tensor.name, tensor.shape, [read])

    def plan_layer(self, source: Safetensors, new: str, old: str) -> Iterator[Planned]:
        moe = f"{old}.block_sparse_moe"
        yield _copy(source, f"{new}.ffn_gate_inp", f"{moe}.router.layer", self.experts, self.hidden)
        yield from self.stacked_experts(
            source, new, f"{moe}.input_linear.weight", f"{moe}.output_linear.weight"
        )


class Qwen3Moe(Family):
    architecture, experts_key, width_key = "qwen3moe", "num_experts", "moe_intermediate_size"

    def write_metadata(self, writer: GGUFWriter) -> None:
        super().write_metadata(writer)
        if not self.config.get("norm_topk_prob", bool, False):
            raise self.config.error("turns norm_topk_prob off, which GGUF cannot record for Qwen3")
        writer.add_expert_feed_forward_length(self.width)
        if self.config.get("use_sliding_window", bool, False):
            writer.add_sliding_window(self.config.size("sliding_window"))

    def plan_layer(self, source: Safetensors, new: str, old: str) -> Iterator[Planned]:
        yield _copy(source, f"{new}.attn_q_norm", f"{old}.self_attn.q_norm", self.head_dim)
        yield _copy(source, f"{new}.attn_k_norm", f"{old}.self_attn.k_norm", self.head_dim)
        yield _copy(source, f"{new}.ffn_gate_inp", f"{old}.mlp.gate", self.experts, self.hidden)
        experts = f"{old}.mlp.experts"
        if f"{experts}.gate_up_proj" in source:
            yield from self.stacked_experts(
                source, new, f"{experts}.gate_up_proj", f"{experts}.down_proj"
            )
            return
        for role in ("gate", "up", "down"):
            shape = (self.hidden, self.width) if role == "down" else (self.width, self.hidden)
            each = [
                _copy(source, "", f"{experts}.{e}.{role}_proj", *shape) for e in range(self.experts)
            ]
            parts = [expert.parts[0] for expert in each]
            yield Planned(f"{new}.ffn_{role}_exps.weight", (self.experts, *shape), parts)


_BY_MODEL_TYPE: dict[str, type[Family]] = {"granitemoe": GraniteMoe, "qwen3_moe": Qwen3Moe}


def family_of(config: JsonFile) -> Family:
    kind = config.get("model_type", str)
    if kind not in _BY_MODEL_TYPE:
        raise config.error(
            f"has the unsupported architecture {kind!r}; "
            f"moesplit converts {', '.join(_BY_MODEL_TYPE)}"
        )
    return _BY_MODEL_TYPE[kind](config)
