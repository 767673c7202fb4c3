"""Seeded completions that do not stop at the end token, unless told otherwise."""

from types import SimpleNamespace

from moesplit.v1 import inference_pb2 as pb


def complete(client, prompt, **options):
    defaults = {"seed": 1, "ignore_eos": True, "top_logprobs": 0, "timeout_s": 120}
    responses = list(client.generate(prompt, **defaults | options))
    tokens = [token for response in responses for token in response.tokens]
    return SimpleNamespace(
        tokens=tokens,
        ids=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens],
        text="".join(response.text for response in responses),
        finish_reason=responses[-1].finish_reason,
        usage=responses[-1].usage,
    )


def request_for(ids, **options):
    prompt, sampling = [pb.Piece(ids=pb.TokenIds(ids=ids))], pb.Sampling(seed=1)
    return pb.GenerateRequest(
        prompt=prompt, sampling=sampling, ignore_eos=True, top_logprobs=0, **options
    )
