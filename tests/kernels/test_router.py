import numpy as np
import pytest
import torch
from transformers import DeepseekV2Config, DeepseekV3Config
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from attention_service.batch import Limits
from attention_service.ops import RouterSpec
from tests.support.models.backends import make_backend, one_sequence, run_ops
from tests.support.models.blocks import ISAS

EXPERTS, TOP_K = 32, 5
every_backend = pytest.mark.parametrize(
    "name", [ISAS[0], "torch", pytest.param("triton", marks=pytest.mark.kernels)]
)


def route(name, logits, spec):
    backend = make_backend(name, Limits(16), EXPERTS)

    def body(x):
        _, routing = backend.ops.route(x, x, backend.ops.load_router(spec))
        return {"ids": routing.ids, "weights": routing.weights}

    routed = run_ops(backend, one_sequence(len(logits)), logits, body)
    return routed["ids"], routed["weights"]


def assert_same_choice(actual, reference, logits):
    def spread(ids, weights):
        dense = np.zeros(logits.shape)
        np.put_along_axis(dense, np.asarray(ids), np.asarray(weights), axis=1)
        return dense

    with torch.no_grad():
        reference.weight.copy_(torch.eye(EXPERTS))
        _, weights, ids = reference(torch.from_numpy(logits))
    np.testing.assert_allclose(spread(*actual), spread(ids, weights), rtol=1e-5)


def config(kind, **options):
    sizes = {"hidden_size": EXPERTS, "num_attention_heads": 2, "n_routed_experts": EXPERTS}
    return kind(**sizes, num_experts_per_tok=TOP_K, routed_scaling_factor=2.5, **options)


@every_backend
@pytest.mark.parametrize(("groups", "used"), [(1, 1), (8, 3)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_sigmoid_with_bias_matches_deepseek_v3(name, groups, used, renormalize, rng):
    logits = rng.standard_normal((20 if name == "triton" else 200, EXPERTS), np.float32)
    bias = rng.uniform(-1.5, -0.5, EXPERTS).astype(np.float32)  # masking with 0 would then win
    options = {"n_group": groups, "topk_group": used, "norm_topk_prob": renormalize}
    reference = DeepseekV3TopkRouter(config(DeepseekV3Config, **options))
    reference.e_score_correction_bias.copy_(torch.from_numpy(bias))

    actual = route(
        name, logits, RouterSpec(EXPERTS, TOP_K, True, bias, groups, used, renormalize, 2.5)
    )

    assert_same_choice(actual, reference, logits)


@every_backend
@pytest.mark.parametrize(("groups", "used"), [(1, 1), (8, 3)])
def test_softmax_with_groups_ranked_by_their_best_matches_deepseek_v2(name, groups, used, rng):
    logits = rng.standard_normal((20 if name == "triton" else 200, EXPERTS), np.float32)
    options = {"n_group": groups, "topk_group": used, "topk_method": "group_limited_greedy"}
    reference = DeepseekV2TopkRouter(config(DeepseekV2Config, **options))

    actual = route(name, logits, RouterSpec(EXPERTS, TOP_K, False, None, groups, used, False, 2.5))

    assert_same_choice(actual, reference, logits)


@every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's numpy
def test_logits_that_are_not_numbers_still_give_distinct_valid_ids(name):
    logits = np.zeros((3, EXPERTS), np.float32)
    logits[0], logits[1, 3], logits[2, ::2] = np.nan, np.inf, np.nan

    ids, _ = route(name, logits, RouterSpec(EXPERTS, TOP_K, groups=4, groups_used=2))

    assert all(len(set(row) & set(range(EXPERTS))) == TOP_K for row in ids.tolist())


def test_native_ties_go_to_the_lower_id():
    logits = np.zeros((1, EXPERTS), np.float32)
    logits[0, [20, 9]] = 1

    ids, _ = route(ISAS[0], logits, RouterSpec(EXPERTS, TOP_K))

    assert ids.tolist() == [[9, 20, 0, 1, 2]]
