"""Turns a request's pieces into token ids, and refuses quickly what cannot fit."""

from collections.abc import Sequence

from attention_service.text.tokenizer import Tokenizer
from moesplit.errors import ContextOverflow, InvalidRequest
from moesplit.v1 import inference_pb2 as pb

_SLICE_CHARACTERS = 1 << 16
_QUICK_CHARACTERS = 1 << 19


def _overflow(tokens: int, context_tokens: int, is_estimate: bool = False) -> ContextOverflow:
    size = f"about {tokens}" if is_estimate else tokens
    return ContextOverflow(
        f"the prompt has {size} tokens, which leaves no room in a context of {context_tokens}",
        prompt_tokens=tokens,
        context_tokens=context_tokens,
    )


def encode_prompt(
    pieces: Sequence[pb.Piece], tokenizer: Tokenizer, context_tokens: int
) -> list[int]:
    if len(pieces) > 4 * context_tokens:
        raise InvalidRequest(f"a prompt can have at most {4 * context_tokens} pieces")
    # Tokenising megabytes takes seconds, so first see whether a part of them is far too much.
    text = "".join(piece.text or piece.markup for piece in pieces)
    if len(text) > max(16 * context_tokens, _QUICK_CHARACTERS):
        estimate = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            estimate += len(
                tokenizer.encode([pb.Piece(markup=text[start : start + _SLICE_CHARACTERS])])
            )
            if estimate > 2 * context_tokens and start + _SLICE_CHARACTERS < len(text):
                raise _overflow(
                    estimate * len(text) // (start + _SLICE_CHARACTERS), context_tokens, True
                )
    ids = tokenizer.encode(pieces, add_bos=True)
    if not ids:
        raise InvalidRequest("the prompt is empty")
    if len(ids) >= context_tokens:
        raise _overflow(len(ids), context_tokens)
    return ids
