"""The prediction block's logits, against transformers' and llama.cpp's."""

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_layers import MtpModel

from attention_service.batch import Limits
from benchmarks.support.rewrite import rewrite
from moesplit.weights.checkpoint import Checkpoint
from tests.support.gpu.recording import RecordingCapture
from tests.support.marks import long
from tests.support.models.backends import LocalExperts, file_logits, make_runner
from tests.support.models.blocks import ISAS, logprob_errors
from tests.support.models.families import INDEXED, LAYERS, VOCABULARY
from tests.support.models.prediction import PREDICTING, OneSequence

IDS = np.random.default_rng(0).integers(1, VOCABULARY, 100).tolist()
ENDS = [1, 2, 31, 32, 33, 64, 70, 71, 72, 99]  # of the steps


def drafted(path, backend, ends=ENDS, ids=IDS, depth=1, **options):
    """After each step. Every one leaves wrong guesses behind, in the model and in the block."""
    sequence = OneSequence(make_runner(path, LocalExperts(path), backend, **options))
    rows = []
    for end in ends:
        sequence.step(ids[len(sequence.ids) : end], guesses=[7, 8])
        sequence.draft([9, 10, 11])
        rows.append(sequence.draft(ids[end : end + depth])[-1])
    return np.array(rows)


class Transformers:
    """Its block is given zeros for the first token's missing state, as llama.cpp's is."""

    def __init__(self, path):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(path.parent / "checkpoint")
        self._model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{LAYERS}\."]
        self._block = MtpModel.from_pretrained(self._model)

    @torch.no_grad()
    def logits(self, ids, guesses):
        """For the last token. The last `guesses` go on from the block's own results."""
        known = torch.tensor([ids[: len(ids) - 1 - guesses]])
        states = torch.nn.functional.pad(self._model.model(known).last_hidden_state, (0, 0, 1, 0))
        while True:
            length = states.shape[1]
            positions, tokens = torch.arange(length)[None], torch.tensor([ids[:length]])
            result = self._block.forward_layer(0, states, positions, None, input_ids=tokens)
            if length == len(ids):
                return self._model.lm_head(result)[0, -1].numpy()
            states = torch.cat([states, result[:, -1:]], 1)


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("variant", ["deepseek-v3", "glm-4.5"])
def test_the_block_agrees_with_transformers(variant, depth, with_block):
    path, ends = with_block(variant), ENDS[:-1]
    reference = Transformers(path)

    expected = np.array([reference.logits(IDS[: end + depth], depth - 1) for end in ends])

    assert logprob_errors(drafted(path, "torch", ends, depth=depth), expected).max() < 5e-4
    assert np.median(logprob_errors(drafted(path, ISAS[0], ends, depth=depth), expected)) < 1e-2


@pytest.mark.full
@pytest.mark.parametrize("variant", PREDICTING)
def test_the_block_agrees_with_llama_cpp(variant, with_block, newer_llama):
    path = with_block(variant)

    errors = logprob_errors(drafted(path, "torch"), newer_llama.block_logits(path, IDS)[ENDS])

    if variant in ("deepseek-v3.2", "glm-5.2"):  # its block attends to all keys
        errors = errors[np.less(ENDS, INDEXED)]
    assert errors.max() < 2e-3, errors


@pytest.mark.parametrize("variant", PREDICTING)
def test_the_block_changes_no_logit_and_its_own_depend_on_no_chunk(variant, with_block, tiny_model):
    path = with_block(variant)

    stepwise = drafted(path, ISAS[0])

    np.testing.assert_array_equal(drafted(path, ISAS[0], [99])[0], stepwise[-1])
    assert np.median(logprob_errors(stepwise, drafted(path, "torch"))) < 1e-2
    np.testing.assert_array_equal(
        file_logits(path, IDS), file_logits(tiny_model(variant).gguf, IDS)
    )


def test_a_reused_prefix_brings_what_the_block_needs(with_block):
    path = with_block("glm-4.5")
    runner = make_runner(path, LocalExperts(path), ISAS[0])
    OneSequence(runner, [0, 1, 2]).step([*IDS[:64], 5, 6])
    second = OneSequence(runner, [0, 1, 3])
    second.ids = IDS[:64]

    second.step(IDS[64:70])

    np.testing.assert_array_equal(second.draft(IDS[70:71]), drafted(path, ISAS[0], [70]))


@pytest.mark.kernels
@pytest.mark.parametrize("variant", [long("glm-4.5"), long("qwen35moe")])
def test_the_gpus_kernels_draft_from_a_graph(variant, with_block):
    path, limits = with_block(variant), Limits(10, step_tokens=32, sequences=1)

    actual = drafted(path, "triton", [3], limits=limits, capture=RecordingCapture())

    assert logprob_errors(actual, drafted(path, "torch", [3])).max() < 5e-2


def split_off(path, folder, keeps_declaration):
    """Into a file without the block, and an mtp-*.gguf."""
    names = Checkpoint(path).tensors
    block = [name for name in names if name.startswith(f"blk.{LAYERS}.")]
    rest = [name for name in names if name.startswith("blk.") and name not in block]
    keys = {"glm4moe.block_count": LAYERS, "glm4moe.nextn_predict_layers": None}
    rewrite(path, folder / "mtp-Model-Q8_0.gguf", tensors=dict.fromkeys(rest))
    return rewrite(
        path, folder / "Model-Q4_K_M.gguf", {} if keeps_declaration else keys, dict.fromkeys(block)
    )


@pytest.mark.parametrize("keeps_declaration", [True, False])
def test_a_block_beside_the_model_is_found(keeps_declaration, with_block, tmp_path):
    whole = with_block("glm-4.5")

    path = split_off(whole, tmp_path, keeps_declaration)

    np.testing.assert_array_equal(drafted(path, ISAS[0]), drafted(whole, ISAS[0]))


@pytest.mark.parametrize(
    ("damage", "warning"),
    [("missing", ""), ("cut", "left out"), ("foreign", "another model"), ("partial", "enorm")],
)
def test_a_model_serves_without_a_block_that_it_cannot_use(
    damage, warning, with_block, tiny_model, tmp_path, caplog
):
    path = split_off(with_block("glm-4.5"), tmp_path, keeps_declaration=True)
    block = next(tmp_path.glob("mtp-*")).rename(tmp_path / "spare")
    target = tmp_path / "mtp-Model.gguf"
    if damage == "cut":
        target.write_bytes(block.read_bytes()[:-5000])
    elif damage == "foreign":
        target.symlink_to(with_block("deepseek-v3"))
    elif damage == "partial":
        rewrite(block, target, tensors={f"blk.{LAYERS}.nextn.enorm.weight": None})

    actual = file_logits(path, IDS)

    np.testing.assert_array_equal(actual, file_logits(tiny_model("glm-4.5").gguf, IDS))
    assert warning in caplog.text and bool(warning) == ("prediction block is" in caplog.text)
