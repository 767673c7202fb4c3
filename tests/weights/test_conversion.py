"""Converting checkpoints. test_models.py checks each family's result."""

import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moesplit import MoesplitError
from moesplit.conversion import writer
from moesplit.conversion.writer import convert
from moesplit.hub.resolve import resolve_model
from moesplit.weights.checkpoint import Checkpoint
from tests.support.models.backends import file_logits
from tests.support.models.blocks import token_errors
from tests.support.models.families import LAYERS
from tests.support.services import run


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "my model")


def test_convert_writes_the_type_asked_for_and_overwrites_nothing(folder, tmp_path):
    out = tmp_path / "out.gguf"

    first = run("convert", folder, out, "--type", "bf16")
    second = run("convert", folder, out)

    assert (first.returncode, second.returncode) == (0, 1)
    assert "exists already" in second.stderr
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors}
    assert types["blk.0.ffn_up_exps.weight"] == "BF16"
    assert types["blk.0.ffn_gate_inp.weight"] == types["output_norm.weight"] == "F32"


def test_a_checkpoint_is_converted_once_however_many_ask(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MOESPLIT_CACHE", str(tmp_path / "cache"))
    caplog.set_level("INFO")

    with ThreadPoolExecutor(3) as pool:
        [path] = set(pool.map(resolve_model, [str(folder)] * 3))

    assert caplog.text.count("converting my model to Q8_0") == 1
    assert Checkpoint(path).tensors["blk.0.attn_q.weight"].type == "Q8_0"
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    assert resolve_model(str(folder)).exists() and not path.exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_file(stop, folder, tmp_path):
    if stop == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("needs files without a name")
    out = tmp_path / "out"
    out.mkdir()
    program = f"""
import os, sys, gguf
from moesplit.cli.main import main
write = gguf.GGUFWriter.write_padding
gguf.GGUFWriter.write_padding = lambda *a: (write(*a), os.kill(os.getpid(), {stop.value}))
sys.exit(main())
"""

    result = subprocess.run([sys.executable, "-c", program, "convert", folder, out / "m.gguf"])

    assert result.returncode == (130 if stop == signal.SIGINT else -stop)
    assert not list(out.iterdir())


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def add_bias(folder):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"lm_head.bias": np.ones(3, np.float32)}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(model_type="llama"), "unsupported architecture 'llama'"),
        (edit_config(hidden_size=None), "type int for 'hidden_size'"),
        (edit_config(num_local_experts=9), "config.json implies"),
        (edit_config(rope_parameters={"rope_type": "llama3"}), "'llama3' RoPE scaling"),
        (edit_config(hidden_act="gelu"), "'gelu' for 'hidden_act'; only 'silu'"),
        (edit_config(quantization_config={"quant_method": "awq"}), "quantised with 'awq'"),
        (add_bias, "tensor 'lm_head.bias'"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (
            lambda folder: (folder / "tokenizer.json").unlink(),
            "has no tokenizer.json; .* writes one",
        ),
        (
            lambda folder: (folder / "model.safetensors").write_bytes(bytes(99)),
            "truncated or damaged",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why(damage, message, folder, tmp_path):
    damage(folder)

    with pytest.raises(MoesplitError, match=message):
        convert(folder, tmp_path / "out.gguf", "Q8_0", "x")

    assert [path.name for path in tmp_path.iterdir()] == ["my model"]


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    edit(tensors)
    safetensors.torch.save_file({name: t.contiguous() for name, t in tensors.items()}, path)


def converted(folder, kind="F32"):
    convert(folder, target := folder.with_name(f"{folder.name}-{kind}.gguf"), kind, "x")
    return target


def contents(path):
    return {
        name: (t.type, t.shape, t.data.tobytes()) for name, t in Checkpoint(path).tensors.items()
    }


@pytest.mark.parametrize(
    "variant",
    ["granitemoe", "mixtral", "deepseek-v3", "gpt-oss", "qwen3next", "qwen35moe", "gemma4"],
)
def test_slices_shards_and_stacked_experts_give_the_same_tensors(
    variant, tiny_model, tmp_path, monkeypatch
):
    tiny, folder = tiny_model(variant, kind="Q8_0"), tmp_path / "sharded"
    as_released = variant not in ("deepseek-v3", "qwen35moe")
    tiny.reference.save_pretrained(folder, max_shard_size="200KB", save_original_format=as_released)
    tiny.tokenizer.save_pretrained(folder)
    (folder / "consolidated.safetensors").write_text("not named in the index")
    monkeypatch.setattr(writer, "_SLICE_VALUES", 700)

    assert len(list(folder.glob("model-*.safetensors"))) > 3
    assert contents(converted(folder, "Q8_0")) == contents(tiny.gguf)


def test_a_second_prediction_block_is_left_out(tiny_model, tmp_path):
    tiny = tiny_model("glm-4.5")
    folder = shutil.copytree(tiny.folder, tmp_path / "mtp")
    name = f"model.layers.{LAYERS + 1}.enorm.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(2)}))

    assert contents(converted(folder)) == contents(tiny.gguf)


def test_deepseek_v4s_fp4_experts_and_fp8_matrices_are_read_as_published(tiny_model, tmp_path):
    packed, plain = (shutil.copytree(tiny_model("deepseek4").folder, tmp_path / n) for n in "ab")
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = {}

    def narrow(tensors):
        for name in [name for name in tensors if re.search(r"\.experts\.|wq_b|wo_b", name)]:
            rows, columns = tensors[name].shape
            is_expert = ".experts." in name
            high = 1 if is_expert else 32
            powers = torch.randint(120, 124, (rows // high, columns // 32), dtype=torch.uint8)
            scales = 2 ** (powers - 127.0).repeat_interleave(high, 0).repeat_interleave(32, 1)
            tensors[name.replace(".weight", ".scale")] = powers.view(torch.float8_e8m0fnu)
            if is_expert:
                codes = torch.randint(16, (rows, columns))
                tensors[name] = (
                    (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
                )
                values[name] = fp4[codes] * scales
            else:
                tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
                values[name] = tensors[name].float() * scales

    edit_tensors(packed, narrow)
    edit_tensors(plain, lambda tensors: tensors.update(values))
    edit_config(quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})(packed)
    expected = Checkpoint(converted(plain)).tensors

    for name, tensor in Checkpoint(converted(packed)).tensors.items():
        assert (tensor.type == "MXFP4") == name.endswith("_exps.weight")
        if tensor.type != "I32":
            np.testing.assert_array_equal(tensor.floats(), expected[name].floats())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_checkpoints_are_read_exactly(dtype, folder, tmp_path):
    widened = shutil.copytree(folder, tmp_path / "widened")
    edit_tensors(folder, lambda t: t.update({n: v.to(dtype) for n, v in t.items()}))
    edit_tensors(widened, lambda t: t.update({n: v.to(dtype).float() for n, v in t.items()}))

    assert contents(converted(folder)) == contents(converted(widened))


def test_a_value_that_f16_cannot_hold_is_not_lost_in_silence(folder):
    edit_tensors(folder, lambda t: t["model.embed_tokens.weight"][3].fill_(1e6))

    with pytest.raises(MoesplitError, match=r"token_embd\.weight has values beyond F16"):
        converted(folder, "F16")


@pytest.mark.parametrize("variant", ["deepseek-v3", "granitemoe"])  # single and stacked experts
def test_fp8_tiles_are_multiplied_by_their_scales(variant, tiny_model, tmp_path, monkeypatch):
    high, wide = 24, 40  # which divide neither side of most matrices
    narrow, plain = (shutil.copytree(tiny_model(variant).folder, tmp_path / name) for name in "ab")
    values = {}

    def to_fp8(tensors):
        for name in [n for n in tensors if "proj" in n or "_linear" in n]:
            *count, rows, columns = tensors[name].shape
            scales = torch.rand(*count, -(-rows // high), -(-columns // wide)) / 200 + 0.002
            spread = scales.repeat_interleave(high, -2).repeat_interleave(wide, -1)[
                ..., :rows, :columns
            ]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], values[name] = scales, tensors[name].float() * spread

    edit_tensors(narrow, to_fp8)
    edit_tensors(plain, lambda tensors: tensors.update(values))
    with pytest.raises(MoesplitError, match="FP8 without a weight_block_size"):
        converted(narrow)
    edit_config(quantization_config={"quant_method": "fp8", "weight_block_size": [high, wide]})(
        narrow
    )
    monkeypatch.setattr(writer, "_SLICE_VALUES", 3000)

    assert contents(converted(narrow)) == contents(converted(plain))


def test_mxfp4_experts_stay_mxfp4_and_llama_cpp_runs_them(tiny_model, llama, tmp_path, rng):
    source = tiny_model("gpt-oss-whole-bounds").folder
    packed, plain = (shutil.copytree(source, tmp_path / name) for name in "ab")
    values = {}

    def to_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            shape, low = (experts, rows, columns // 32), 122 if "gate_up" in name else 117
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = tensors[f"{name}_scales"] = torch.randint(
                low, low + 3, shape, dtype=torch.uint8
            )
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(packed, to_mxfp4)
    edit_tensors(plain, lambda tensors: tensors.update(values))
    actual, expected = converted(packed), converted(plain)

    for name, tensor in Checkpoint(actual).tensors.items():
        assert (tensor.type == "MXFP4") == name.endswith("_exps.weight")
        np.testing.assert_array_equal(tensor.floats(), Checkpoint(expected).tensors[name].floats())
    ids = rng.integers(0, 300, 60).tolist()
    for logits in (file_logits(actual, ids), llama.logits(actual, ids, 50)):
        assert np.median(token_errors(logits, file_logits(expected, ids))) < 0.02


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen3moe", {"norm_topk_prob": None}, "norm_topk_prob off"),
        ("qwen2moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
        (
            "deepseek-v3",
            {"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 1}},
            "mscale",
        ),
        ("gpt-oss", {"layer_types": ["full_attention"] * LAYERS}, "layer_types"),
        ("qwen3next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3next", {"linear_value_head_dim": 64}, "linear_value_head_dim other than"),
        ("qwen3next", {"linear_num_value_heads": 5}, "multiple of the key heads"),
        ("qwen35moe", {"layer_types": ["linear_attention", *["full_attention"] * 3]}, "regular"),
        ("qwen35moe", {"rope_parameters": {"mrope_section": ["3"]}}, "mrope_section"),
        ("gemma4", {"enable_moe_block": False, "num_experts": None}, "dense Gemma 4"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"layer_types": ["full_attention"]}, "layer_types for each layer"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}, "varies head_dim"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 9}}}, "per_layer_config for '2'"),
        ("gemma4", {"rope_parameters": {"full_attention": {}}}, "'proportional' RoPE"),
        ("glm-5", {"indexer_types": ["shared"] * LAYERS}, "'full' for the first"),
        ("glm-5", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
    ],
)
def test_a_setting_that_gguf_cannot_record_is_refused(
    variant, changes, message, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model(variant).folder, tmp_path / "odd")
    edit_config(**changes)(folder)

    with pytest.raises(MoesplitError, match=message):
        converted(folder)


def everything(path):
    return contents(path), Checkpoint(path).metadata | {"general.name": ""}


_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_TOWERS = {
    "qwen35moe": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 96, "patch_size": 2},
    "gemma4": _TOWER | {"num_hidden_layers": 1, "head_dim": 8, "position_embedding_size": 8},
}


@pytest.mark.parametrize("variant", _TOWERS)
def test_a_multimodal_checkpoint_gives_its_text_model(variant, tiny_model, tmp_path):
    tiny, folder = tiny_model(variant), tmp_path / "wrapped"
    text = tiny.reference.config
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=_TOWERS[variant],
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(tiny.reference.model.state_dict())
    model.lm_head.load_state_dict(tiny.reference.lm_head.state_dict())
    model.save_pretrained(folder)
    tiny.tokenizer.save_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2)}))

    assert any(name.startswith("model.vis") for name in load_file(folder / "model.safetensors"))
    assert everything(converted(folder)) == everything(tiny.gguf)


@pytest.mark.parametrize(
    ("variant", "saved", "published"),
    [
        ("gemma4", "per_layer_config", {"global_head_dim": 64, "num_global_key_value_heads": 1}),
        ("qwen3next", "layer_types", {"full_attention_interval": 3}),
        ("glm-5.2", "indexer_types", {"index_topk_pattern": "FSFS"}),
        ("glm-5.2", "indexer_types", {"index_topk_freq": 2, "index_skip_topk_offset": 1}),
        ("deepseek-v3.2", "mlp_layer_types", {"first_k_dense_replace": 1}),
    ],
)
def test_published_settings_mean_the_same_as_those_transformers_saves(
    variant, saved, published, tiny_model, tmp_path
):
    tiny = tiny_model(variant)
    path = shutil.copytree(tiny.folder, tmp_path / "published") / "config.json"
    settings = json.loads(path.read_text())
    del settings[saved]
    path.write_text(json.dumps(settings | published))

    assert everything(converted(path.parent)) == everything(tiny.gguf)


def test_an_indexer_that_its_layer_does_not_use_is_left_out(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("glm-5").folder, tmp_path / "sharing")
    edit_config(indexer_types=["full", "shared", "full"])(folder)

    file = Checkpoint(converted(folder))

    assert file.metadata["glm-dsa.attention.indexer.types"] == [True, False, True]
    assert {name.split(".")[1] for name in file.tensors if "indexer" in name} == {"0", "2"}


@pytest.mark.parametrize(
    ("variant", "name"), [("qwen35moe", "ssm_conv1d"), ("deepseek-v3.2", "indexer.proj")]
)
def test_some_small_matrices_are_never_quantised(variant, name, tiny_model):
    tensors = Checkpoint(tiny_model(variant, kind="Q8_0").gguf).tensors

    assert tensors[f"blk.0.{name}.weight"].type == "F32"
