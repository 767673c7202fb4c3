"""The tokens that end generation. Files often name only one of them."""

from collections.abc import Mapping

from moesplit.checkpoint import Checkpoint

_SPELLINGS = (
    *("<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "</s>"),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",  # DeepSeek
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),  # Qwen
    *("[EOS]", "[EOT]"),  # Kimi
    *("<|return|>", "<|call|>"),  # gpt-oss
)
_GLM_SPELLINGS = ("<|user|>", "<|observation|>")  # it ends a turn by starting the next
_IDS = {"olmoe": 50279, "minimax-m2": 200020}


def end_tokens(checkpoint: Checkpoint, special_ids: Mapping[str, int], count: int) -> set[int]:
    architecture = checkpoint.architecture
    is_glm = architecture == "glm4moe" or checkpoint.get("tokenizer.ggml.pre", str, "") == "glm4"
    ends = {special_ids.get(text, -1) for text in _SPELLINGS + _GLM_SPELLINGS * is_glm}
    ends |= {checkpoint.get(f"tokenizer.ggml.{r}_token_id", int, -1) for r in ("eos", "eot", "eom")}
    ends.add(_IDS.get(architecture, -1))
    if architecture == "gpt-oss":  # this one closes a message, of which a turn has several
        ends.discard(special_ids.get("<|end|>", -1))
    return {token for token in ends if 0 <= token < count}
