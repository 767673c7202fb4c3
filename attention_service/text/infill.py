"""The tokens with which a model fills in the middle of a text."""

from attention_service.text.tokenizer import Tokenizer
from moesplit.v1.inference_pb2 import InfillTokens
from moesplit.weights.checkpoint import Checkpoint

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# The names of each one's key in a file, and its spellings for files without the key.
_ROLES = {
    "prefix": (
        ("fim_pre", "prefix"),
        ("<|fim_prefix|>", "<fim_prefix>", "<|code_prefix|>", f"<{_BAR}fim▁begin{_BAR}>"),
    ),
    "suffix": (
        ("fim_suf", "suffix"),
        ("<|fim_suffix|>", "<fim_suffix>", "<|code_suffix|>", f"<{_BAR}fim▁hole{_BAR}>"),
    ),
    "middle": (
        ("fim_mid", "middle"),
        ("<|fim_middle|>", "<fim_middle>", "<|code_middle|>", f"<{_BAR}fim▁end{_BAR}>"),
    ),
    "repository": (("fim_rep",), ("<|repo_name|>", "<reponame>")),
    "file": (("fim_sep",), ("<|file_sep|>",)),
}


def infill_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> InfillTokens | None:
    found: dict[str, int] = {}
    for role, (keys, spellings) in _ROLES.items():
        ids = [checkpoint.get(f"tokenizer.ggml.{key}_token_id", int, -1) for key in keys]
        ids += [tokenizer.special_ids.get(spelling, -1) for spelling in spellings]
        for token in reversed(ids):
            if 0 <= token < len(tokenizer):
                found[role] = token
    return InfillTokens(**found) if {"prefix", "suffix", "middle"} <= found.keys() else None
