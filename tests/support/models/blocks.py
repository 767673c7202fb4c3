"""Random GGUF tensors, and the slow, obvious arithmetic that the kernels are held to."""

import mmap
from pathlib import Path

import numpy as np

from benchmarks.models.random_blocks import random_blocks
from moesplit import _kernels
from moesplit.weights.tensor_types import BLOCKS, dequantize
from moesplit.weights.tensors import Tensor

TYPES = _kernels.tensor_types()
ISAS = _kernels.available_isas()


def random_weights(rng, kind, *shape, spread=0.05):
    """The file's bytes, and the values in them."""
    data = random_blocks(rng, kind, shape, spread)
    return data, dequantize(data, kind).reshape(shape)


def block_size(kind):
    return BLOCKS[kind].values


def rounded(x, kind):
    """Activations as a kernel for this type sees them: int8, with a scale for each block."""
    if block_size(kind) == 1:
        return x.astype(np.float64)
    blocks = x.astype(np.float32).reshape(len(x), -1, 256 if block_size(kind) == 256 else 32)
    top = np.abs(blocks).max(axis=2, keepdims=True)
    steps = np.rint(blocks * (np.float32(127) / np.where(top > 0, top, np.float32(1))))
    return (steps.astype(np.float64) * top / 127).reshape(x.shape)


def oracle_matmul(x, weights, kind):
    return rounded(x, kind) @ weights.T.astype(np.float64)


def random_biases(rng, shapes):
    """Wide enough to reach the clamps."""
    return [5 * rng.standard_normal(shape[:2], np.float32) for shape in shapes]


def oracle_experts(x, ids, weights, tensors, kinds=("F32",) * 3, biases=()):
    """`tensors` are the gate, up and down values: [experts, rows, columns].

    With biases, the activation is gpt-oss's.
    """

    def product(role, expert, values):
        bias = biases[role][expert] if biases else 0
        return oracle_matmul(values, tensors[role][expert], kinds[role]) + bias

    sums = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(ids):
        if expert >= 0:
            gate, up = (product(role, expert, x[[token]]) for role in (0, 1))
            if biases:
                gate, up = np.minimum(gate, 7), up.clip(-7, 7) + 1
            middle = gate * (1 + np.tanh(gate * (1.702 if biases else 1) / 2)) / 2 * up
            sums[token] += weights[token, slot] * product(2, expert, middle)[0]
    return sums


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def logprob_errors(actual, expected):
    """For each token, the largest difference over the vocabulary."""
    return np.abs(log_softmax(actual) - log_softmax(expected)).max(axis=1)


def token_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def agrees_with_the_expert_oracle(actual, expected):
    """Now and then the last bit of an activation tips its rounding to int8, in one token."""
    errors = token_errors(actual.reshape(expected.shape), expected)
    return np.median(errors) < 1e-5 and errors.max() < 2e-2


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def as_tensor(kind, data, shape, name="weights"):
    """As if it lay in a file."""
    return Tensor(Path(), name, kind, shape, 0, data.view(np.uint8), mmap.mmap(-1, 1))
