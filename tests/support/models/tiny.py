"""Tiny seeded transformers models, saved as checkpoints and converted."""

import json
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import transformers

from moesplit.cli import convert
from moesplit.config.tools import ConvertConfig
from moesplit.weights.projector import KINDS, MARKERS
from tests.support.models.families import config_of

CONTROLS = ["<|end_of_text|>", "<|role|>", "<|body|>"]
TEMPLATE = (
    "{% for m in messages %}<|role|>{{ m.role }}<|body|>{{ m.content }}<|end_of_text|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|role|>assistant<|body|>{% endif %}"
)
_WORDS = "the cat sat on the mat and then the other cat ran there, héllo wörld 12 345"


def _sentencepiece():
    """As Mixtral's tokenizer.json has it."""
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator([_WORDS] * 4, 60, show_progress=False, special_tokens=[])
    model = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    ids, merges = {piece: i for i, piece in enumerate(pieces)}, list(map(tuple, model["merges"]))
    bpe = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
    )
    steps = tokenizers.normalizers
    bpe.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template="{{ bos_token }}{% for m in messages %}[INST] {{ m.content }}{% endfor %}",
    )


def _tokenizer():
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([_WORDS] * 4, 320, show_progress=False, special_tokens=CONTROLS)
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


def _randomize(name, values):
    """Large enough that every weight matters, no norm is 1 and no bias is 0."""
    if name.endswith("correction_bias"):  # every corrected score is negative
        values.uniform_(-1.5, -1.0)
    elif name.endswith("tid2eid"):
        values.copy_(torch.rand(len(values), 16).argsort(1)[:, : values.shape[1]])
    elif name.endswith(("put_min", "put_max")):
        values.fill_(1.5 if name.endswith("max") else -2)
    elif name.endswith("patch_embed.proj.weight"):
        values.normal_(0, 0.03)
    elif name.endswith("bias"):
        values.normal_(0, 0.3)
    elif name.endswith("sinks"):
        values.normal_(2, 1)
    elif name.endswith("A_log"):  # the heads forget over about 3 to 100 tokens
        count = values.numel()
        values.copy_(torch.linspace(-4.5, -1, count)[torch.randperm(count)].view_as(values))
    elif name.endswith("conv1d.weight"):
        values.normal_(0, 0.5)
    elif values.ndim == 1:
        values.uniform_(0.5, 1.5)
    else:
        values.normal_(
            0, 0.15 if "embed" in name else 0.12 * (96 / max(96, values.shape[-1])) ** 0.5
        )


def _adjust(variant, name, values):
    if variant.startswith("gpt-oss") and name.endswith("_proj"):  # to reach the clamps
        values *= 4 if "gate_up" in name else 1 / 16
    elif variant.startswith(("qwen3next", "qwen35", "qwen4", "minimax-m3")) and "norm" in name:
        values -= (
            0 if "linear_attn" in name or "visual" in name else 1
        )  # the others multiply by 1 + weight
    elif variant == "gemma4" and name.endswith(("q_norm.weight", "k_norm.weight")):
        values *= len(values) ** -0.25  # since nothing else scales its attention scores
    elif name.endswith("post_feedforward_layernorm.weight"):
        # llama.cpp looks GELU up in a table of f16. At full size, that error tips close routers.
        values *= 0.3
    elif name.endswith("router.scale"):  # which Gemma divides by the root of its length
        values *= len(values) ** 0.5


def make_tiny(folder, variant, seed=0, kind="F32", sees=False, **changes):
    torch.manual_seed(seed)
    tokenizer = _sentencepiece() if variant == "mixtral" else _tokenizer()
    if sees:
        markers = list(MARKERS[KINDS[variant]])
        tokenizer.add_tokens(markers, special_tokens=True)
        changes["marker_ids"] = tokenizer.convert_tokens_to_ids(markers)
    config = config_of(variant, **changes)
    is_wrapped = "vision_config" in config.sub_configs
    maker = (
        transformers.AutoModelForImageTextToText
        if is_wrapped
        else transformers.AutoModelForCausalLM
    )
    model = maker.from_config(config).eval()
    buffers = [
        (n, b)
        for n, b in model.named_buffers()
        if n.endswith(("bias", "layer_scalar", "tid2eid", "std_scale", "put_min", "put_max"))
    ]
    with torch.no_grad():
        for name, values in [*model.named_parameters(), *buffers]:
            _randomize(name, values)
            _adjust(variant, name, values)
    checkpoint, target = folder / f"tiny-{variant}", folder / "model.gguf"
    model.save_pretrained(checkpoint)
    tokenizer.save_pretrained(checkpoint)
    convert.run(ConvertConfig(source=str(checkpoint), out=str(target), type=kind))
    return Tiny(checkpoint, target, model, tokenizer)
