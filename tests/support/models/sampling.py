import torch
import transformers


def reference_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = torch.from_numpy(logits)[None] / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(1)[0].numpy()


def reference_draw(logits, uniform, spare, **options):
    """The token at a fraction of the distribution before top-p, or if that is cut, at another."""
    wide, narrow = (
        reference_probabilities(logits, **o) for o in (options | {"top_p": 1.0}, options)
    )
    token = wide.cumsum(dtype="f8").searchsorted(uniform)
    return token if narrow[token] else narrow.cumsum(dtype="f8").searchsorted(spare)
