"""Turns a request's pieces into token ids, and refuses quickly what cannot fit."""

from collections.abc import Callable, Sequence

from attention_service.text.slices import SLICE_CHARACTERS
from attention_service.text.tokenizer import Tokenizer
from moesplit.errors import ContextOverflow, InvalidRequest
from moesplit.v1 import inference_pb2 as pb

_QUICK_CHARACTERS = 1 << 19


def _overflow(tokens: int, context_tokens: int, is_estimate: bool = False) -> ContextOverflow:
    size = f"about {tokens}" if is_estimate else tokens
    return ContextOverflow(
        f"the prompt has {size} tokens, which leaves no room in a context of {context_tokens}",
        prompt_tokens=tokens,
        context_tokens=context_tokens,
    )


def _refuse_far_too_long(
    pieces: Sequence[pb.Piece], tokenizer: Tokenizer, context_tokens: int, check: Callable[[], None]
) -> None:
    """Tokenising megabytes takes seconds, so this sees whether a part of them is far too much."""
    given_ids = sum(len(piece.ids.ids) for piece in pieces)
    if given_ids > max(context_tokens, _QUICK_CHARACTERS):
        raise _overflow(given_ids, context_tokens, is_estimate=len(pieces) > 1)
    texts = [piece.text or piece.markup for piece in pieces]
    characters = sum(map(len, texts))
    if characters <= max(16 * context_tokens, _QUICK_CHARACTERS):
        return
    text = "".join(texts)
    tokens = 0
    for end in range(SLICE_CHARACTERS, characters, SLICE_CHARACTERS):
        check()
        tokens += len(tokenizer.encode([pb.Piece(markup=text[end - SLICE_CHARACTERS : end])]))
        if tokens > 2 * context_tokens:
            raise _overflow(tokens * characters // end, context_tokens, is_estimate=True)


def encode_prompt(
    pieces: Sequence[pb.Piece], tokenizer: Tokenizer, context_tokens: int, check: Callable[[], None]
) -> list[int]:
    """`check` is called often, and may raise to stop the work."""
    if len(pieces) > 4 * context_tokens:
        raise InvalidRequest(f"a prompt can have at most {4 * context_tokens} pieces")
    _refuse_far_too_long(pieces, tokenizer, context_tokens, check)
    ids = [token for part in tokenizer.encode_slices(pieces, True, check) for token in part]
    if not ids:
        raise InvalidRequest("the prompt is empty")
    if len(ids) >= context_tokens:
        raise _overflow(len(ids), context_tokens)
    return ids
