"""The encoders for images, as an mmproj-*.gguf has them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGUFWriter

from moesplit.conversion.families.base import Family, norm, write_keys
from moesplit.conversion.plan import Planned, columns_of, copied, linear, reshaped
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import Shards
from moesplit.weights.projector import GEMMA, KINDS, QWEN

PREPROCESSOR = "preprocessor_config.json"
_QWEN, _GEMMA = "model.visual", "model.vision_tower"
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")


def plan_encoder(family: Family, source: Shards) -> tuple[GGUFWriter, list[Planned]] | None:
    """None if the checkpoint has none that can be run."""
    kind = KINDS.get(family.architecture)
    config = family.config.section("vision_config")
    if kind == QWEN and f"{_QWEN}.pos_embed.weight" in source:
        encoder: _Qwen | _Gemma = _Qwen(config, source, family.hidden)
    elif kind == GEMMA and f"{_GEMMA}.patch_embedder.input_proj.weight" in source:
        encoder = _Gemma(config, source, family.hidden)
    else:
        return None
    writer = GGUFWriter(None, "clip")
    writer.add_type("mmproj")
    keys = {
        "projection_dim": family.hidden,
        "patch_size": encoder.patch,
        "embedding_length": encoder.width,
        "feed_forward_length": encoder.inner,
        "block_count": encoder.blocks,
        "attention.head_count": encoder.heads,
        "attention.layer_norm_epsilon": config.get("rms_norm_eps", float, 1e-6),
    }
    own = {f"vision.{key}": value for key, value in (keys | encoder.keys()).items()}
    write_keys(writer, {"has_vision_encoder": True, "projector_type": kind, "use_gelu": True} | own)
    return writer, list(encoder.plan())


class _Qwen:
    def __init__(self, config: JsonFile, source: Shards, hidden: int) -> None:
        config.require("hidden_act", "gelu_pytorch_tanh")
        config.require("spatial_merge_size", 2)
        config.require("temporal_patch_size", 2)
        self.width = config.size("hidden_size", 1152)
        self.inner = config.size("intermediate_size", 4304)
        self.blocks = config.size("depth", 27)
        self.heads = config.size("num_heads", 16)
        self.patch = config.size("patch_size", 16)
        self._places = config.size("num_position_embeddings", 2304)
        self._deepstack = config.get("deepstack_visual_indexes", list, [])
        self._hidden = hidden
        self._source = source
        path = config.path.with_name(PREPROCESSOR)
        self._preprocessor = JsonFile.read(path) if path.exists() else JsonFile(path, {})

    def keys(self) -> dict[str, Any]:
        settings = self._preprocessor
        size = settings.section("size")
        bounds = {
            "image_min_pixels": settings.count("min_pixels") or size.count("shortest_edge"),
            "image_max_pixels": settings.count("max_pixels") or size.count("longest_edge"),
        }
        return {
            "image_size": math.isqrt(self._places) * self.patch,
            "spatial_merge_size": 2,
            "is_deepstack_layers": [block in self._deepstack for block in range(self.blocks)],
            **{
                name: list(map(float, settings.get(name, list, [0.5] * 3)))
                for name in ("image_mean", "image_std")
            },
            **(bounds if all(bounds.values()) else {}),
        }

    def plan(self) -> Iterator[Planned]:
        source = self._source
        width = self.width
        yield from self._plan_patches(f"{_QWEN}.patch_embed.proj")
        names = "v.position_embd.weight", f"{_QWEN}.pos_embed.weight"
        yield copied(source, *names, self._places, width)
        for block in range(self.blocks):
            new, old = f"v.blk.{block}", f"{_QWEN}.blocks.{block}"
            yield from self._norm(f"{new}.ln1", f"{old}.norm1", width)
            yield from linear(source, f"{new}.attn_qkv", f"{old}.attn.qkv", 3 * width, width)
            yield from linear(source, f"{new}.attn_out", f"{old}.attn.proj", width, width)
            yield from self._norm(f"{new}.ln2", f"{old}.norm2", width)
            yield from linear(source, f"{new}.ffn_up", f"{old}.mlp.linear_fc1", self.inner, width)
            yield from linear(source, f"{new}.ffn_down", f"{old}.mlp.linear_fc2", width, self.inner)
        yield from self._norm("v.post_ln", f"{_QWEN}.merger.norm", width)
        yield from self._merger("mm.0", "mm.2", f"{_QWEN}.merger")
        for number, block in enumerate(self._deepstack):
            new, old = f"v.deepstack.{block}", f"{_QWEN}.deepstack_merger_list.{number}"
            yield from self._norm(f"{new}.norm", f"{old}.norm", 4 * width)
            yield from self._merger(f"{new}.fc1", f"{new}.fc2", old)

    def _plan_patches(self, old: str) -> Iterator[Planned]:
        """The checkpoint's convolution takes two frames of a video, and GGUF has one for each."""
        shape = self.width, 3, self.patch, self.patch
        area = self.patch**2
        both = reshaped(self._source, "", f"{old}.weight", self.width, 6 * area)
        for frame, name in enumerate(["v.patch_embd.weight", "v.patch_embd.weight.1"]):
            own = columns_of(both, np.arange(6 * area).reshape(3, 2, area)[:, frame].ravel())
            yield replace(own, name=name, shape=(self.width, 3 * area), stored_shape=shape)
        yield copied(self._source, "v.patch_embd.bias", f"{old}.bias", self.width)

    def _norm(self, new: str, old: str, size: int) -> Iterator[Planned]:
        for part in ("weight", "bias"):
            yield copied(self._source, f"{new}.{part}", f"{old}.{part}", size)

    def _merger(self, first: str, second: str, old: str) -> Iterator[Planned]:
        joined = 4 * self.width
        yield from linear(self._source, first, f"{old}.linear_fc1", joined, joined)
        yield from linear(self._source, second, f"{old}.linear_fc2", self._hidden, joined)


class _Gemma:
    def __init__(self, config: JsonFile, source: Shards, hidden: int) -> None:
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("pooling_kernel_size", 3)
        self.width = config.size("hidden_size", 768)
        self.inner = config.size("intermediate_size", 3072)
        self.blocks = config.size("num_hidden_layers", 16)
        self.heads = config.size("num_attention_heads", 12)
        self.patch = config.size("patch_size", 16)
        self._kv_heads = config.size("num_key_value_heads", 12)
        self._head_size = config.size("head_dim", 64)
        self._places = config.size("position_embedding_size", 10240)
        self._hidden = hidden
        self._source = source

    def keys(self) -> dict[str, Any]:
        """llama.cpp needs a size, and uses none."""
        return {"image_size": 224, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}

    def plan(self) -> Iterator[Planned]:
        source = self._source
        width = self.width
        old = f"{_GEMMA}.patch_embedder"
        values = 3 * self.patch**2
        by_pixel = copied(source, "v.patch_embd.weight", f"{old}.input_proj.weight", width, values)
        by_channel = columns_of(by_pixel, np.arange(values).reshape(-1, 3).T.ravel())
        yield replace(by_channel, stored_shape=(width, 3, self.patch, self.patch))
        names = "v.position_embd.weight", f"{old}.position_embedding_table"
        yield copied(source, *names, 2, self._places, width)
        for block in range(self.blocks):
            yield from self._plan_block(f"v.blk.{block}", f"{_GEMMA}.encoder.layers.{block}")
        for name in ("std_bias", "std_scale"):
            if f"{_GEMMA}.{name}" in source:
                yield copied(source, f"v.{name}", f"{_GEMMA}.{name}", width)
        names = "mm.input_projection", "model.embed_vision.embedding_projection"
        yield from linear(source, *names, self._hidden, width)

    def _plan_block(self, new: str, old: str) -> Iterator[Planned]:
        source = self._source
        width = self.width
        queries, keys = (count * self._head_size for count in (self.heads, self._kv_heads))
        for ours, theirs, size in (
            ("ln1", "input_layernorm", width),
            ("attn_q_norm", "self_attn.q_norm", self._head_size),
            ("attn_k_norm", "self_attn.k_norm", self._head_size),
            ("attn_post_norm", "post_attention_layernorm", width),
            ("ln2", "pre_feedforward_layernorm", width),
            ("ffn_post_norm", "post_feedforward_layernorm", width),
        ):
            yield norm(source, f"{new}.{ours}", f"{old}.{theirs}", size)
        for ours, theirs, shape in (
            ("attn_q", "self_attn.q_proj", (queries, width)),
            ("attn_k", "self_attn.k_proj", (keys, width)),
            ("attn_v", "self_attn.v_proj", (keys, width)),
            ("attn_out", "self_attn.o_proj", (width, queries)),
            ("ffn_gate", "mlp.gate_proj", (self.inner, width)),
            ("ffn_up", "mlp.up_proj", (self.inner, width)),
            ("ffn_down", "mlp.down_proj", (width, self.inner)),
        ):
            yield from linear(source, f"{new}.{ours}", f"{old}.{theirs}.linear", *shape)
            for clamp in _CLAMPS:
                if f"{old}.{theirs}.{clamp}" in source:
                    yield copied(source, f"{new}.{ours}.{clamp}", f"{old}.{theirs}.{clamp}", 1)
