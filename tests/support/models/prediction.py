"""Gives a tiny checkpoint a prediction block, under the names that its publisher uses."""

import json
import re
import shutil

import safetensors.torch
import torch

from attention_service.batch import Chunk, StepBatch
from moesplit.conversion.writer import convert
from tests.support.models.families import HIDDEN

PREDICTING = [
    *("deepseek-v3", "glm-4.5", "deepseek-v3.2", "glm-5.2", "glm5-next"),
    *("qwen35moe", "qwen3next", "qwen4exp", "deepseek4", "nemotron-nano"),
]


def _shuffled(tensors, old, new, wanted=""):
    """With the values in another order, which keeps their size and their range."""
    return {
        re.sub(old, new, name): values.flatten()[torch.randperm(values.numel())].view_as(values)
        for name, values in tensors.items()
        if re.match(old + wanted, name)
    }


def _layer(number):
    return rf".*?\blayers\.{number}\."


def _block(variant, tensors, config):
    def norm(size=HIDDEN):
        return torch.rand(size) + (-0.5 if variant.startswith("qwen") else 0.5)

    def matrix(columns):
        return torch.randn(HIDDEN, columns) * 0.1

    usual = {"enorm": norm(), "hnorm": norm(), "eh_proj": matrix(2 * HIDDEN)}
    if variant == "nemotron-nano":
        kinds = config["layers_block_type"]
        attention = next(
            n for n, kind in enumerate(kinds) if "attention" in kind and "linear" not in kind
        )
        block = _shuffled(tensors, _layer(attention), "mtp.layers.0.")
        block |= _shuffled(tensors, _layer(kinds.index("moe")), "mtp.layers.1.")
        own = {f"mtp.layers.0.{name}": values for name, values in usual.items()}
        own["mtp.layers.1.final_layernorm"] = norm()
        # llama.cpp ends it with a LayerNorm, which is an RMSNorm where every row has a mean of 0.
        for name, values in (block | own).items():
            if re.search("eh_proj|o_proj|down_proj", name):
                values -= values.mean(0)
    elif variant == "deepseek4":
        block = _shuffled(tensors, _layer(0), "mtp.0.", r"(?!ffn\.)")
        block |= _shuffled(tensors, _layer(3), "mtp.0.", r"ffn\.")
        block |= _shuffled(tensors, r"^model\.(?=hc_head)", "mtp.0.")
        own = {"enorm": norm(), "hnorm": norm(), "norm": norm()}
        own |= {"e_proj": matrix(HIDDEN), "h_proj": matrix(HIDDEN)}
        own = {f"mtp.0.{name}": values for name, values in own.items()}
    elif variant.startswith("qwen"):
        config = config.get("text_config", config)
        full = next(kind for kind in config["layer_types"] if kind != "linear_attention")
        block = _shuffled(tensors, _layer(config["layer_types"].index(full)), "mtp.layers.0.")
        own = {"pre_fc_norm_embedding": norm()}
        if variant == "qwen4exp":
            block |= _shuffled(tensors, r"model\.(?=hyper_connection_mixer)", "mtp.")
            own |= {"fc_embedding": matrix(HIDDEN), "fc_hidden": matrix(HIDDEN)}
            own["pre_fc_norm_hidden"] = norm(4 * HIDDEN)
        else:
            own |= {"fc": matrix(2 * HIDDEN), "pre_fc_norm_hidden": norm(), "norm": norm()}
        own = {f"mtp.{name}": values for name, values in own.items()}
    else:
        root = "model.language_model" if "text_config" in config else "model"
        prefix = f"{root}.layers.{config.get('text_config', config)['num_hidden_layers']}."
        block = _shuffled(
            tensors, _layer(3 if variant == "glm5-next" else 2), prefix, r"(?!hc_|\w+_hc\.)"
        )
        own = {prefix + name: v for name, v in (usual | {"shared_head.norm": norm()}).items()}
    return block | {f"{name}.weight": values for name, values in own.items()}


def add_block(tiny, variant, folder, kind="F32"):
    """Returns the converted model. Its checkpoint is the folder `checkpoint` beside it."""
    torch.manual_seed(1)
    checkpoint = shutil.copytree(tiny.folder, folder / "checkpoint")
    tensors = safetensors.torch.load_file(checkpoint / "model.safetensors")
    tensors |= _block(variant, tensors, json.loads((checkpoint / "config.json").read_text()))
    safetensors.torch.save_file(tensors, checkpoint / "model.safetensors", {"format": "pt"})
    convert(checkpoint, folder / "model.gguf", kind, variant)
    return folder / "model.gguf"


class OneSequence:
    """Steps and drafts by hand. Each step keeps the state after its last token, and one other."""

    def __init__(self, runner, pages=range(10)):
        self.ids = []
        self._runner, self._pages, self._state = runner, list(pages), 0

    def step(self, ids, guesses=()):
        """The guesses are run along, and then rejected."""
        fresh, kept = [*ids, *guesses], 1 + self._state % 2
        saves = {len(fresh) - 1: 3, len(ids) - 1: kept}
        chunk = Chunk(fresh, len(self.ids), self._pages, 1, self._state, saves, preceding=self.ids)
        logits = self._runner.step(StepBatch.pack([chunk]))[0].copy()
        self.ids, self._state = [*self.ids, *ids], kept
        return logits

    def draft(self, ids):
        """The block's logits for each of some further tokens."""
        rows, state = [], self._state
        for depth, token in enumerate(ids):
            before, spare = [*self.ids, *ids[:depth]], 4 + depth
            chunk = Chunk([token], len(before), self._pages, 1, state, {0: spare}, preceding=before)
            rows.append(self._runner.draft(StepBatch.pack([chunk]))[0].copy())
            state = spare
        return rows
