"""Tiny seeded transformers models, saved as checkpoints and converted."""

from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import transformers

from moesplit.conversion.writer import convert

CONTROLS = ["<|end_of_text|>", "<|role|>", "<|body|>"]
TEMPLATE = (
    "{% for m in messages %}<|role|>{{ m.role }}<|body|>{{ m.content }}<|end_of_text|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|role|>assistant<|body|>{% endif %}"
)
VOCABULARY, CONTEXT, LAYERS, HIDDEN, EXPERTS = 333, 1024, 3, 96, 8

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def _config(family):
    if family == "granitemoe":
        return transformers.GraniteMoeConfig(
            **_COMMON,
            intermediate_size=64,
            num_local_experts=EXPERTS,
            attention_multiplier=0.2,
            embedding_multiplier=3.0,
            residual_multiplier=0.7,
            logits_scaling=0.8,
            tie_word_embeddings=True,
            rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        )
    return transformers.Qwen3MoeConfig(
        **_COMMON,
        head_dim=40,
        intermediate_size=128,
        moe_intermediate_size=32,
        num_experts=EXPERTS,
        norm_topk_prob=True,
        use_sliding_window=family.endswith("window"),
        sliding_window=45,
    )


def _tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    words = "the cat sat on the mat and then the other cat ran there, héllo wörld 12 345"
    bpe.train_from_iterator([words] * 4, 320, show_progress=False, special_tokens=CONTROLS)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token=CONTROLS[0], chat_template=TEMPLATE
    )
    wrapped.add_tokens(["<think>"])
    return wrapped


@dataclass(frozen=True)
class Tiny:
    folder: Path
    gguf: Path
    reference: torch.nn.Module
    tokenizer: transformers.PreTrainedTokenizerFast

    def logits(self, ids):
        with torch.no_grad():
            return self.reference(torch.tensor([list(ids)])).logits[0].numpy()

    def logprobs(self, ids):
        return torch.from_numpy(self.logits(ids)).log_softmax(1).numpy()


def make_tiny(folder, family, seed=0, kind="F32"):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(_config(family)).eval()
    with torch.no_grad():  # large enough that every weight matters, and no norm is 1
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, 0.15 if "embed" in name else 0.12)
    tokenizer = _tokenizer()
    model.save_pretrained(folder / "checkpoint")
    tokenizer.save_pretrained(folder / "checkpoint")
    convert(folder / "checkpoint", folder / "model.gguf", kind, f"tiny-{family}")
    return Tiny(folder / "checkpoint", folder / "model.gguf", model, tokenizer)
