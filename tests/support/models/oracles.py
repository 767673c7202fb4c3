"""Gated DeltaNet and sparse attention on one whole sequence, in f64 and as plainly as can be."""

import numpy as np

from attention_service.ops import DeltaSpec


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def random_delta(rng, key_heads, heads, key_dim, value_dim, tiled, taps=4):
    """A layer, and the widths of its five inputs."""
    widths = [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads]
    arrays = rng.normal(0, 0.5, (taps, sum(widths[:3]))), -np.geomspace(0.01, 3, heads)
    arrays = [a.astype(np.float32) for a in (*arrays, rng.standard_normal(heads))]
    return DeltaSpec(key_heads, key_dim, value_dim, tiled, *arrays), widths


def oracle_delta(spec, q, k, v, decays, rates):
    tokens, heads = len(q), spec.value_heads
    x = np.pad(np.hstack([q, k, v]).astype(np.float64), [(len(spec.taps) - 1, 0), (0, 0)])
    x = sum(x[tap : tap + tokens] * weights for tap, weights in enumerate(spec.taps))
    q, k, v = np.split(x * _sigmoid(x), [q.shape[1], 2 * q.shape[1]], axis=1)
    q, k = (y.reshape(tokens, spec.key_heads, -1) for y in (q, k))
    q, k = (y / np.sqrt((y**2).sum(2, keepdims=True) + 1e-6) for y in (q, k))
    v = v.reshape(tokens, heads, -1)
    decays = np.exp(spec.decay_scales * np.logaddexp(0, decays + spec.decay_biases.astype(float)))
    out = np.empty_like(v)
    for head in range(heads):
        own = head % spec.key_heads if spec.tiled else head * spec.key_heads // heads
        state = np.zeros((spec.key_dim, spec.value_dim))
        for t, (key, rate) in enumerate(zip(k[:, own], _sigmoid(rates[:, head]), strict=True)):
            state = decays[t, head] * (state - rate * np.outer(key, key @ state))
            state += rate * np.outer(key, v[t, head])
            out[t, head] = q[t, own] @ state / np.sqrt(spec.key_dim)
    return out.reshape(tokens, -1)


def oracle_sparse(index_q, index_k, weights, q, rotary_q, latent, rotary_k, top_k, scale):
    """Returns the result, and how far each token's last choice led the best key left out."""
    out, margins = [], []
    for t in range(len(q)):
        heads = index_q[t].reshape(-1, index_k.shape[1]).astype(np.float64)
        scores = weights[t] @ np.maximum(heads @ index_k[: t + 1].T, 0)
        order = np.argsort(-scores, kind="stable")
        seen, ranked = order[:top_k], scores[order]
        margins.append(ranked[top_k - 1] - ranked[top_k] if t >= top_k else np.inf)
        logits = q[t].reshape(-1, latent.shape[1]).astype(np.float64) @ latent[seen].T
        logits += rotary_q[t].reshape(len(logits), -1) @ rotary_k[seen].T.astype(np.float64)
        shares = np.exp(logits * scale)
        out.append((shares / shares.sum(1, keepdims=True) @ latent[seen]).ravel())
    return np.array(out), np.array(margins)
