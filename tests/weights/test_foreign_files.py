"""Files from other engines' converters: what is optional in them, and what changes the answer."""

import numpy as np
import pytest

from attention_service.models import check_model
from attention_service.text.tokenizer import Tokenizer
from benchmarks.support.rewrite import rewrite
from moesplit import MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from tests.support.engines import local_engine, outcome_of
from tests.support.generating import request_for
from tests.support.models.families import VARIANTS

EXTRA = "F32", np.ones((8, 96), np.float32)


def first_tokens(path):
    with local_engine(path) as (_, submit):
        return outcome_of(submit(request_for([5, 6, 7], max_tokens=5)))


def test_ollamas_qwen35_serves_without_its_optional_parts(tiny_model, tmp_path):
    path = tiny_model("qwen35moe").gguf
    names = "v.blk.0.attn_q.weight", "v.patch_embed.weight", "mtp.layers.0.mlp.gate.weight"
    keys = {"qwen35moe.vision.block_count": 27, "tokenizer.ggml.eos_token_ids": [0, 290]}

    ollamas = rewrite(path, tmp_path / "m.gguf", keys, dict.fromkeys(names, EXTRA))

    assert first_tokens(ollamas) == first_tokens(path)
    assert 290 in Tokenizer(Checkpoint(ollamas)).end_ids


@pytest.mark.parametrize(
    "keys", [{"qwen35moe.ssm.v_head_reordered": False}, {"qwen35moe.norm_top_k_prob": False}]
)
def test_ollamas_own_keys_are_obeyed(keys, tiny_model, tmp_path):
    path = tiny_model("qwen35moe").gguf

    assert first_tokens(rewrite(path, tmp_path / "m.gguf", keys)) != first_tokens(path)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("prism.hadamard.version", 1, "rotated inputs"),
        ("qwen3moe.quarot.seed", 7, "rotated inputs"),
        ("qwen3moe.attention.max_alibi_bias", 8.0, "lacks"),
        ("qwen3moe.attention.causal", False, "lacks"),
        ("qwen3moe.attention.sliding_window_pattern", 4, "lacks"),
        ("qwen3moe.swiglu_clamp_exp", [0.0, 7.0, 0.0], "lacks"),
        ("qwen3moe.final_logit_softcapping", 30.0, "lacks"),
        ("qwen3moe.expert_gating_func", 2, "lacks"),
        ("qwen3moe.expert_weights_scale", 2.5, "lacks"),
        ("qwen3moe.expert_weights_norm", False, "lacks"),
    ],
)
def test_a_key_that_changes_the_arithmetic_is_refused(key, value, cause, tiny_model, tmp_path):
    path = rewrite(tiny_model("qwen3moe").gguf, tmp_path / "m.gguf", {key: value})

    with pytest.raises(MoesplitError, match=f"sets '?{key}.*{cause}"):
        check_model(Checkpoint.open_supported(path))


def test_neutral_keys_pass_and_an_unknown_one_is_named(tiny_model, tmp_path, caplog):
    keys = {
        "qwen3moe.attention.causal": True,
        "qwen3moe.expert_weights_scale": 1.0,
        "general.hadamard_trivia": "a name",
        "qwen3moe.novel_factor": 2.0,
    }
    path = rewrite(tiny_model("qwen3moe").gguf, tmp_path / "m.gguf", keys)

    check_model(Checkpoint.open_supported(path))

    assert "ignores: ['qwen3moe.novel_factor']" in caplog.text


@pytest.mark.parametrize("family", VARIANTS)
def test_no_key_of_a_known_family_is_unknown(family, tiny_model, caplog):
    check_model(Checkpoint.open_supported(tiny_model(family).gguf))

    assert "does not know" not in caplog.text


@pytest.mark.parametrize("name", ["blk.0.attn_q.rotation", "hadamard.signs", "vision.weight"])
def test_any_other_tensor_is_refused(name, tiny, tmp_path):
    path = rewrite(tiny.gguf, tmp_path / "m.gguf", tensors={name: EXTRA})

    with pytest.raises(MoesplitError, match=f"has the tensor '{name}'"):
        check_model(Checkpoint.open_supported(path))
