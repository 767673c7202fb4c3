"""The tokens that end generation. Files often name only one of them."""

from collections.abc import Mapping

from moesplit.weights.checkpoint import Checkpoint

_SPELLINGS = (
    *("<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "</s>"),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",  # DeepSeek
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),  # Qwen
    *("[EOS]", "[EOT]", "<|end_of_msg|>"),  # Kimi
    *("<|return|>", "<|call|>"),  # gpt-oss
)
_GLM_SPELLINGS = ("<|user|>", "<|observation|>")  # it ends a turn by starting the next
# Its only ones: to Gemma, </s> is a tag of HTML. It ends a tool call by opening the response.
GEMMA_ENDS = ("<eos>", "<turn|>", "<|tool_response>")
_IDS = {"olmoe": 50279, "minimax-m2": 200020, "minimax-m3": 200020}


def _spellings(checkpoint: Checkpoint) -> tuple[str, ...]:
    if checkpoint.get("tokenizer.ggml.model", str) == "gemma4":
        return GEMMA_ENDS
    pre = checkpoint.get("tokenizer.ggml.pre", str, "")
    is_glm = checkpoint.architecture in ("glm4moe", "glm-dsa", "glm5-next") or pre in (
        "glm4",
        "glm5",
    )
    return _SPELLINGS + _GLM_SPELLINGS * is_glm


def end_tokens(checkpoint: Checkpoint, special_ids: Mapping[str, int], count: int) -> set[int]:
    architecture = checkpoint.architecture
    ends = {special_ids.get(text, -1) for text in _spellings(checkpoint)}
    ends |= {checkpoint.get(f"tokenizer.ggml.{r}_token_id", int, -1) for r in ("eos", "eot", "eom")}
    ends.update(checkpoint.get_list("tokenizer.ggml.eos_token_ids", int, []))  # Ollama's
    ends.add(_IDS.get(architecture, -1))
    if architecture == "gpt-oss":  # this one closes a message, of which a turn has several
        ends.discard(special_ids.get("<|end|>", -1))
    return {token for token in ends if 0 <= token < count}
