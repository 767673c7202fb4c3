"""The Triton kernels between the matmuls, against the plain ops."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from attention_service.batch import Chunk, Limits, StepBatch
from attention_service.ops import Branch, Norm, RouterSpec, Update
from tests.support.models.backends import make_backend

pytest.importorskip("triton")
pytestmark = pytest.mark.kernels

TOKENS, WIDTH = 3, 1100  # more than one program's share, and not a whole number of those


def results_on(name, body):
    backend, rng = make_backend(name, Limits(1), 1), np.random.default_rng(0)
    batch = StepBatch.pack([Chunk([0] * TOKENS, 29, [0], 0)])
    backend.load(batch, np.zeros((TOKENS, 1), np.float32), None)

    def random(*shape):
        return backend.ops.load_vector(3 * rng.standard_normal(shape, np.float32))

    return [x.cpu() for x in tree_leaves(body(backend.ops, random))]


def assert_like_plain_ops(body):
    # All is in f32, but sums are in another order, and a GPU's exp and division are approximate.
    torch.testing.assert_close(
        results_on("triton", body), results_on("torch", body), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("first", "second", "has_norm", "norms"),
    [
        ("", None, False, 1),
        ("bias", None, True, 3),
        ("", "gate", False, 1),
        ("norm", "norm", True, 1),
        ("bias gate norm", "bias gate", False, 2),
    ],
)
def test_adding_to_the_stream_and_its_norms(first, second, has_norm, norms):
    def body(ops, random):
        def branch(parts):
            return Branch(
                random(TOKENS, WIDTH),
                random(WIDTH) if "bias" in parts else None,
                random(TOKENS, 1) if "gate" in parts else None,
                Norm(random(WIDTH), 0.5) if "norm" in parts else None,
            )

        update = Update(
            branch(first),
            None if second is None else branch(second),
            Norm(random(WIDTH), 2.0) if has_norm else None,
        )
        following = [Norm(random(WIDTH), 1.0 + index) for index in range(norms)]
        return ops.add_norm(random(TOKENS, WIDTH), update, following, 0.7, 1.3)

    assert_like_plain_ops(body)


@pytest.mark.parametrize("run", [WIDTH, WIDTH // 4])
def test_norms_of_rows_and_of_heads_with_and_without_a_gate(run):
    def body(ops, random):
        x, norm = random(TOKENS, WIDTH), Norm(random(run), 0.5)
        return norm(ops, x), ops.gated_norm(x, norm, random(TOKENS, WIDTH))

    assert_like_plain_ops(body)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the interpreter's numpy
@pytest.mark.parametrize("spread", [1, 1000])
def test_activations_and_the_cap_on_logits_even_where_exp_overflows(spread):
    def body(ops, random):
        gate, up = spread * random(TOKENS, WIDTH), random(TOKENS, WIDTH)
        activated = [ops.activate(kind, gate, up) for kind in ("swiglu", "geglu", "glu")]
        return activated, ops.soft_cap(gate, 4.0)

    assert_like_plain_ops(body)


def test_rope_angles():
    assert_like_plain_ops(lambda ops, random: ops.rope_angles(random(20), 1.1))


def test_a_step_without_outputs_leaves_no_rows_for_the_last_ops():
    def body(ops, random):
        x, norm = random(0, 8), Norm(random(8), 0.5)
        hidden, routing = ops.route(x, x, ops.load_router(RouterSpec(8, 2)))
        added = ops.add_norm(x, Update(Branch(x)), [norm], 1.0, 1.0)
        return added, ops.activate("glu", x, x), ops.soft_cap(x, 1.0), hidden, routing.ids

    assert_like_plain_ops(body)


def test_the_router_packs_what_the_host_needs(rng, monkeypatch):
    inputs = [rng.standard_normal(s, np.float32) for s in ((TOKENS, WIDTH), (TOKENS, 12), (12,))]

    def on_host(name):
        backend = make_backend(name, Limits(1), 1)
        hidden, logits, bias = map(backend.ops.load_vector, inputs)
        hidden, routing = backend.ops.route(
            hidden, logits, backend.ops.load_router(RouterSpec(12, 5)), bias
        )
        arrays = backend.to_host("exchange", hidden, routing.ids, routing.weights)
        backend.wait()
        return arrays

    _, expected_ids, expected_weights = on_host("torch")
    monkeypatch.delattr(torch, "cat")

    hidden, ids, weights = on_host("triton")

    np.testing.assert_array_equal(hidden, inputs[0])
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)
    assert all(array.flags.c_contiguous for array in (hidden, ids, weights))


def test_parts_of_one_buffer_that_are_out_of_order_reach_the_host_as_they_are():
    a, b, c = torch.arange(12.0).view(3, 2, 2)

    arrays = make_backend("torch", Limits(1), 1).to_host("exchange", a, c, b)

    assert [array.tolist() for array in arrays] == [a.tolist(), c.tolist(), b.tolist()]
