"""Which models can be served, and what to tell the owner of any other GGUF file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from moesplit.weights.foreign_keys import why_foreign

ARCHITECTURES = (
    "deepseek2",
    "deepseek32",
    "deepseek4",
    "gemma4",
    "glm-dsa",
    "glm4moe",
    "glm5-next",
    "gpt-oss",
    "granitemoe",
    "kimi-k3",
    "kimi-linear",
    "llama",
    "minimax-m2",
    "minimax-m3",
    "nemotron_h_moe",
    "olmoe",
    "qwen2moe",
    "qwen35moe",
    "qwen3moe",
    "qwen3next",
    "qwen3vlmoe",
    "qwen4exp",
)


def why_unsupported(metadata: Mapping[str, Any], tensor_names: Iterable[str]) -> str | None:
    """Completes a sentence that starts with the file's name."""
    architecture = metadata.get("general.architecture")
    kind = metadata.get("general.type")
    if architecture == "clip" or kind == "mmproj":
        return "is a vision or audio projector, not a model; name the model's file, beside it"
    if kind in ("adapter", "imatrix"):
        return f"is an {kind}, not a model; name the model's file"
    if architecture is None:
        return "names no architecture, so it is not a model; name the model's file"
    if architecture == "gptoss":
        return "is Ollama's own form of gpt-oss; download a GGUF file made for llama.cpp"
    if not metadata.get(f"{architecture}.expert_count"):
        return (
            f"is a dense model of the architecture {architecture!r:.40}; moesplit serves only "
            "Mixture-of-Experts models, so run it with another engine"
        )
    if architecture not in ARCHITECTURES:
        return (
            f"has the unsupported architecture {architecture!r:.40}; "
            f"moesplit runs {', '.join(ARCHITECTURES)}"
        )
    if any(re.fullmatch(r"blk\.\d+\.ffn_(gate|up|down)\.\d+\.weight", n) for n in tensor_names):
        return (
            "is an old Mixtral file, with separate tensors for each expert; download a newer "
            "file, or convert the checkpoint again"
        )
    return why_foreign(metadata)
