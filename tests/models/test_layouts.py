"""The same model as other tools and older converters lay it out."""

import re

import gguf
import numpy as np
import pytest

from benchmarks.models.random_blocks import random_blocks
from benchmarks.support.rewrite import rewrite
from moesplit import InferenceClient, MoesplitError
from moesplit.text.pre_tokenizers import PRE_TOKENIZERS, pre_tokenizer_of
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.companions import NGRAM_TABLE
from tests.support.generating import complete
from tests.support.marks import long
from tests.support.models.backends import file_logits
from tests.support.models.blocks import ISAS, token_errors
from tests.support.models.families import HIDDEN, IN_NEWER_LLAMA, LAYERS, ONE_OF_EACH, VOCABULARY

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 100).tolist()


def values_of(tiny):
    return {name: tensor.floats() for name, tensor in Checkpoint(tiny.gguf).tensors.items()}


def old_latents(tiny):
    """From the checkpoint itself, as converters wrote it before they split `kv_b`."""
    state, keys = tiny.reference.state_dict(), "deepseek2.attention"
    tensors = {}
    for layer in range(LAYERS):
        both = state[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].numpy()
        name = f"blk.{layer}.attn"
        tensors |= {
            f"{name}_kv_b.weight": both,
            f"{name}_k_b.weight": None,
            f"{name}_v_b.weight": None,
        }
    sizes = {"head_count_kv": 6, "key_length": 48, "value_length": 64}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    return {f"{keys}.{key}": size for key, size in sizes.items()}, tensors


def flat_latents(tiny):
    """As ik_llama.cpp writes them."""
    metadata, tensors = old_latents(tiny)
    split = {
        n: v for n, v in values_of(tiny).items() if n.endswith(("_k_b.weight", "n_v_b.weight"))
    }
    return metadata, tensors | {n: v.reshape(-1, v.shape[-1]) for n, v in split.items()}


def fused(tiny, names, into, axis):
    values, tensors = values_of(tiny), {}
    for first in [name for name in values if f".{names[0]}." in name]:
        parts = [first.replace(names[0], name) for name in names]
        tensors[first.replace(names[0], into)] = np.concatenate([values[p] for p in parts], axis)
        tensors |= dict.fromkeys(parts)
    assert tensors
    return {}, tensors


def fused_experts(tiny):
    return fused(tiny, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps", 1)


def fused_qkv(tiny):
    return fused(tiny, ["attn_q", "attn_k", "attn_v"], "attn_qkv", 0)


def early_recurrent_inputs(tiny):
    """As the checkpoint has them."""
    tensors = {}
    for name, values in tiny.reference.state_dict().items():
        if name.endswith("in_proj_qkvz.weight"):
            layer = f"blk.{name.split('.')[2]}"
            tensors[f"{layer}.ssm_in.weight"] = values.numpy()
            tensors |= dict.fromkeys([f"{layer}.attn_qkv.weight", f"{layer}.attn_gate.weight"])
    return {}, tensors


def fused_gates(tiny):
    tensors = {}
    for names, into in (
        (["hc_attn_down", "hc_attn_inject"], "hc_attn_down_inject"),
        (["hc_ffn_down", "hc_ffn_inject"], "hc_ffn_down_inject"),
        (["attn_qkv", "attn_gate"], "attn_qkv_gate"),
        (["ssm_beta", "ssm_alpha"], "ssm_beta_alpha"),
    ):
        tensors |= fused(tiny, names, into, 0)[1]
    return {}, tensors


def scaled_matrices(tiny):
    """Each matrix, and each expert, is divided by the factor in its `.scale`."""
    rng, tensors = np.random.default_rng(0), {}
    for name, values in values_of(tiny).items():
        if re.search(
            r"(attn_(q|k|v|output|qkv|gate)|_exps|_(up|down)_shexp|ssm_(in|out))\.weight", name
        ):
            scales = np.float32(rng.uniform(0.25, 4, len(values) if values.ndim == 3 else 1))
            tensors[name] = values / scales.reshape(-1, *[1] * (values.ndim - 1))
            tensors[name.replace(".weight", ".scale")] = scales
            tensors[name.replace(".weight", ".input_scale")] = scales
    return {}, tensors


def per_layer_arrays(tiny):
    """In one layer every query head gets its own copy of its keys and values."""
    values = values_of(tiny)
    tensors = {
        name: values[name].reshape(2, -1, HIDDEN).repeat(3, axis=0).reshape(-1, HIDDEN)
        for name in ("blk.1.attn_k.weight", "blk.1.attn_v.weight")
    }
    arrays = {
        "attention.head_count_kv": [2, 6, 2],
        "attention.head_count": [6] * 3,
        "feed_forward_length": [64] * 3,
    }
    return {f"llama.{key}": array for key, array in arrays.items()}, tensors


def trailing_layer(tiny):
    values = values_of(tiny)
    last = {n.replace("blk.2.", "blk.3."): v for n, v in values.items() if n.startswith("blk.2.")}
    last["blk.3.nextn.eh_proj.weight"] = np.ones((HIDDEN, 2 * HIDDEN), np.float32)
    last |= {
        f"blk.3.nextn.{name}.weight": values["output_norm.weight"] for name in ("enorm", "hnorm")
    }
    return {"glm4moe.block_count": LAYERS + 1, "glm4moe.nextn_predict_layers": 1}, last


def gate_as_a_matrix(tiny):
    return {}, {name: v[None] for name, v in values_of(tiny).items() if "gate_inp_shexp" in name}


def without(*keys):
    def edit(tiny):
        checkpoint = Checkpoint(tiny.gguf)
        names = [f"{checkpoint.architecture}.{key}" for key in keys]
        assert set(names) <= set(checkpoint.metadata)
        return dict.fromkeys(names), {}

    return edit


def edited(tiny, edit, folder):
    metadata, tensors = edit(tiny)
    typed = {name: None if values is None else ("F32", values) for name, values in tensors.items()}
    return rewrite(tiny.gguf, folder / "edited.gguf", metadata, typed)


def assert_matches_transformers(path, tiny):
    assert token_errors(file_logits(path, IDS, "torch"), tiny.logits(IDS)).max() < 1e-4
    assert np.median(token_errors(file_logits(path, IDS), tiny.logits(IDS))) < 4e-3  # an f16 cache


_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"
_GROUPS = "expert_group_count", "expert_group_used_count"
_BETAS = "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"


@pytest.mark.parametrize(
    ("variant", "edit"),
    [
        ("deepseek-v3", old_latents),
        ("deepseek-v2-lite", old_latents),
        ("deepseek-v3", fused_experts),
        ("qwen2moe", fused_qkv),
        ("qwen3next", early_recurrent_inputs),
        ("qwen35moe", fused_experts),
        ("qwen2moe", gate_as_a_matrix),
        ("glm-4.5", trailing_layer),
        (
            "olmoe",
            without(
                *_SIZES, "attention.head_count_kv", "rope.freq_base", "expert_feed_forward_length"
            ),
        ),
        ("glm-4.5", without("expert_gating_func", *_GROUPS)),
        (
            "deepseek-v2-lite",
            without("expert_gating_func", "expert_weights_norm", *_GROUPS, *_BETAS),
        ),
    ],
)
def test_a_layout_that_llama_cpp_reads_gives_the_same_logits(
    variant, edit, tiny_model, llama, tmp_path
):
    tiny = tiny_model(variant)
    path = edited(tiny, edit, tmp_path)

    assert_matches_transformers(path, tiny)
    assert token_errors(llama.logits(path, IDS, 90), tiny.logits(IDS)).max() < 1e-4


@pytest.mark.parametrize(
    ("variant", "edit"),
    [("deepseek-v3", flat_latents), ("qwen35moe", fused_qkv), ("mixtral", per_layer_arrays)],
)
def test_a_layout_that_llama_cpp_refuses_gives_the_same_logits(variant, edit, tiny_model, tmp_path):
    tiny = tiny_model(variant)

    assert_matches_transformers(edited(tiny, edit, tmp_path), tiny)


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "changes", "keys"),
    [
        ("glm-4.7-flash", {}, ["expert_gating_func"]),
        ("kimi-k2", {"n_routed_experts": 384, "num_hidden_layers": 2}, _BETAS),
        ("deepseek-v3", {"hidden_size": 7168, "n_routed_experts": 256, "topk_group": 4}, _GROUPS),
        ("deepseek-v2", {"hidden_size": 5120, "n_routed_experts": 160, "topk_group": 3}, _GROUPS),
    ],
)
def test_an_early_file_is_known_by_its_shape(variant, changes, keys, tiny_model, tmp_path):
    if "hidden_size" in changes:
        changes = changes | {
            "num_hidden_layers": 2,
            "moe_intermediate_size": 4,
            "n_group": 8,
            "num_experts_per_tok": 8,
        }
        changes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    tiny = tiny_model(variant, **changes)
    path = edited(tiny, without(*keys), tmp_path)

    assert token_errors(file_logits(path, IDS, "torch"), tiny.logits(IDS)).max() < 1e-4


def test_a_file_from_before_pre_existed_gets_its_familys(tiny_model, tmp_path, caplog):
    path = rewrite(tiny_model("qwen2moe").gguf, tmp_path / "old.gguf", {"tokenizer.ggml.pre": None})
    caplog.set_level("INFO")

    assert pre_tokenizer_of(Checkpoint(path)) == PRE_TOKENIZERS["qwen2"]
    assert "assuming qwen2" in caplog.text


@pytest.mark.parametrize(
    ("variant", "edit"),
    [("qwen4exp", fused_gates), *((v, scaled_matrices) for v in ("qwen35moe", "nemotron-nano"))],
)
def test_a_layout_of_newer_converters_gives_the_same_logits(variant, edit, tiny_model, tmp_path):
    tiny = tiny_model(variant)

    assert_matches_transformers(edited(tiny, edit, tmp_path), tiny)


def test_an_ngram_table_may_be_a_file_of_its_own(tiny_model, tmp_path):
    tiny = tiny_model("qwen4exp")
    others = Checkpoint(tiny.gguf).tensors.keys() - {NGRAM_TABLE}
    path = rewrite(tiny.gguf, tmp_path / "no-ple-Model-Q4_K_M.gguf", tensors={NGRAM_TABLE: None})
    with pytest.raises(MoesplitError, match=r"put the model's ple-\*\.gguf file beside it"):
        file_logits(path, IDS)

    foreign = {"qwen4exp.ple.layer_multipliers": [3, 5, 7]}
    rewrite(tiny.gguf, tmp_path / "ple-Model-Q8_0.gguf", foreign, dict.fromkeys(others))
    with pytest.raises(MoesplitError, match=r"belongs to another model .*layer_multipliers"):
        file_logits(path, IDS)

    rewrite(tiny.gguf, tmp_path / "ple-Model-Q8_0.gguf", tensors=dict.fromkeys(others))

    assert_matches_transformers(path, tiny)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0", "NVFP4", "F8_E4M3"])
def test_llama_cpp_reads_the_newest_types_as_we_do(kind, tiny_model, newer_llama, tmp_path, rng):
    source = tiny_model("qwen3moe", hidden_size=128).gguf
    names = [name for name in Checkpoint(source).tensors if re.search("(up|gate)_exps", name)]
    shapes = {name: Checkpoint(source).tensors[name].shape for name in names}
    blocks = {name: (kind, random_blocks(rng, kind, shape, 0.1)) for name, shape in shapes.items()}
    path = rewrite(source, tmp_path / "typed.gguf", tensors=blocks)

    theirs = newer_llama.logits(path, IDS, 1)

    assert np.median(token_errors(file_logits(path, IDS), theirs)) < 0.02


def dequantized(path, target):
    tensors = {name: ("F32", t.floats()) for name, t in Checkpoint(path).tensors.items()}
    return rewrite(path, target, tensors=tensors)


@pytest.mark.parametrize(
    ("variant", "edit"),
    [
        *(long(variant, None) for variant in ONE_OF_EACH if variant not in IN_NEWER_LLAMA),
        ("deepseek-v3", old_latents),
        ("deepseek-v3", fused_experts),
    ],
)
def test_what_llama_cpps_tools_make_of_a_file_is_read_as_well_as_there(
    variant, edit, tiny_model, llama, tmp_path
):
    # Rows of 256 take K-quants, and the narrower ones fall back to other types.
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8} if variant != "deepseek-v3" else {}
    heads |= {"linear_num_heads": 8} if variant == "kimi-linear" else {}
    tiny = tiny_model(variant, hidden_size=256, **heads)
    source = edited(tiny, edit, tmp_path) if edit else tiny.gguf
    whole = llama.quantize(source, tmp_path / "whole.gguf", "Q4_K_M")
    parts = llama.split(whole, tmp_path / "parts", "--split-max-tensors", 10)
    exact = llama.logits(dequantized(whole, tmp_path / "exact.gguf"), IDS, len(IDS))

    theirs = np.median(token_errors(llama.logits(whole, IDS, 1), exact))

    assert {"Q4_K", "Q6_K", "Q5_0"} <= {t.tensor_type.name for t in gguf.GGUFReader(whole).tensors}
    for name in (ISAS[0], "torch"):  # what is left is the rounding of activations
        assert np.median(token_errors(file_logits(parts[1], IDS, name), exact)) < 1.5 * theirs < 0.2


@pytest.mark.parametrize("variant", ["mixtral", "deepseek-v3"])
def test_serve_completes_text_as_transformers_does(variant, tiny_model, services):
    tiny = tiny_model(variant)
    _, address = services.serve(tiny.gguf, "--threads", 1, "--device", "cpu")
    prompt = tiny.tokenizer.encode("the cat sat")

    with InferenceClient(address) as client:
        result = complete(client, "the cat sat", max_tokens=40)

    expected = tiny.logprobs(prompt + result.ids)[len(prompt) - 1 + np.arange(40), result.ids]
    assert result.usage.prompt_tokens == len(prompt)
    assert np.median(np.abs(result.logprobs - expected)) < 5e-3
