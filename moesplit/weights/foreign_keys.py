"""Finds keys that would change a model's arithmetic, and that moesplit does not implement.

Some models borrow an architecture and add to it. Served without that, they would answer nonsense.
"""

import re
from collections.abc import Mapping
from typing import Any

from moesplit.weights.metadata import Metadata

# Weights that were rotated before they were quantised, under whichever engine's prefix.
_ROTATED = re.compile(r"(?!general\.|tokenizer\.).*(hadamard|quarot|spinquant|\.rotation\b)")

_OFF = (0, None)
_ONE = (0, 1)
# Under the architecture's prefix, with the values that change nothing. Few families read these.
_SELDOM_READ: dict[str, tuple[object, ...]] = {
    "activation_sparsity_scale": _OFF,
    "altup.num_inputs": _ONE,
    "attention.causal": (True,),
    "attention.clamp_kqv": _OFF,
    "attention.max_alibi_bias": _OFF,
    "attention.output_scale": _ONE,
    "attention.relative_buckets_count": _OFF,
    "attention.shared_kv_layers": _OFF,
    "attention.temperature_length": _OFF,
    "attention.temperature_scale": _OFF,
    "attn_logit_softcapping": _OFF,
    "embedding_length_per_layer_input": _OFF,
    "expert_group_scale": _OFF,
    "hash_layer_count": _OFF,
    "interleave_moe_layer_step": _ONE,
    "moe_every_n_layers": _ONE,
    "moe_latent_size": _OFF,
    "pooling_type": _OFF,
    "rescale_every_n_layers": _OFF,
    "rope.scaling.alpha": _ONE,
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "router_logit_softcapping": _OFF,
    "swiglu_clamp_exp": _OFF,
    "swiglu_clamp_shexp": _OFF,
    "swin_norm": (False,),
    "use_parallel_residual": (False,),
}
# The exceptions.
_READERS = {
    "embedding_length_per_layer_input": ("qwen4exp",),
    "hash_layer_count": ("deepseek4",),
    "moe_latent_size": ("nemotron_h_moe",),
    "swiglu_clamp_exp": ("deepseek4", "glm5-next"),
    "swiglu_clamp_shexp": ("deepseek4", "glm5-next"),
}
# Likewise, but several families read them.
_SOMETIMES_READ: dict[str, tuple[object, ...]] = {
    "attention.scale": _OFF,
    "attention.sliding_window": _OFF,
    "attention.sliding_window_pattern": _OFF,
    "embedding_scale": _ONE,
    "expert_group_count": _ONE,
    "expert_weights_scale": _ONE,
    "final_logit_softcapping": _OFF,
    "logit_scale": _ONE,
    "residual_scale": _ONE,
}
# Keys that a family may leave unread: the tensors say the same, or text does not depend on them.
_DESCRIPTIVE = re.compile(
    r"vocab_size|context_length|(expert_(shared_)?)?feed_forward_length|expert_shared_count"
    r"|expert_group_used_count|full_attention_interval|n_deepstack_layers|embedding_length_out"
    r"|attention\.(head_count_kv|q_lora_rank|(key|value)_length.*|indexer\..*|layer_norm_epsilon)"
    r"|rope\.(scaling\..*|dimension_sections|mrope_.*|freq_base_swa|scale_linear)|mrope_sections"
    r"|(vision|audio)[._].*|.*_token_id"
)


def _is_neutral(value: object, neutral: tuple[object, ...]) -> bool:
    return all(each in neutral for each in (value if isinstance(value, list) else [value]))


def refusal_of(key: str) -> str:
    return f"sets {key}, which moesplit lacks; run it with another engine"


def why_foreign(metadata: Mapping[str, Any]) -> str | None:
    """What shows without loading the model. Completes a sentence that starts with a file's name."""
    rotated = next(filter(_ROTATED.match, metadata), None)
    if rotated:
        return (
            f"sets {rotated!r:.80}, so its weights need rotated inputs, which moesplit lacks; "
            "use a standard quantisation such as Q4_K_M"
        )
    architecture = metadata["general.architecture"]
    for name, neutral in _SELDOM_READ.items():
        key = f"{architecture}.{name}"
        is_read = architecture in _READERS.get(name, ())
        if key in metadata and not is_read and not _is_neutral(metadata[key], neutral):
            return refusal_of(key)
    return None


def check_unread_keys(file: Metadata) -> None:
    """Once a family has read all that it needs. Nobody can say what an unknown key does."""
    prefix = f"{file.architecture}."
    unknown = []
    for key in file.unread_keys():
        name = key.removeprefix(prefix)
        if name == "attention.sliding_window" and file.count(name) >= file.size("context_length"):
            continue
        if name in _SOMETIMES_READ:
            if not _is_neutral(file.metadata[key], _SOMETIMES_READ[name]):
                raise file.error(refusal_of(key))
        elif key != name and name not in _SELDOM_READ and not _DESCRIPTIVE.fullmatch(name):
            unknown.append(key)
    if unknown:
        file.warn(
            f"has keys that moesplit does not know, and ignores: {unknown!r:.300}. If they change "
            "the arithmetic, its answers are wrong"
        )
