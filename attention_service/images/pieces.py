"""Spells a prompt's images as tokens, and finds them again among its ids."""

from collections.abc import Sequence

from attention_service.images.encoding import Image
from attention_service.images.vision import NoVision, Vision
from attention_service.text.tokenizer import Tokenizer
from moesplit.v1 import inference_pb2 as pb


def with_image_ids(
    pieces: Sequence[pb.Piece], images: Sequence[Image], vision: Vision | NoVision
) -> Sequence[pb.Piece]:
    if not (images and isinstance(vision, Vision)):
        return pieces
    spelled = (pb.Piece(ids=pb.TokenIds(ids=vision.ids_of(image))) for image in images)
    opening = [pb.Piece(text="")] * pieces[0].HasField("image")  # or it would go without its BOS
    return opening + [next(spelled) if piece.HasField("image") else piece for piece in pieces]


def image_starts(
    pieces: Sequence[pb.Piece], spelled: Sequence[pb.Piece], tokenizer: Tokenizer, tokens: int
) -> list[int]:
    """Counted back from the end of all `tokens`. A search would also find ids that a user gave."""
    shift = len(spelled) - len(pieces)
    starts = []
    end = len(spelled)
    for at in reversed([n + shift for n, piece in enumerate(pieces) if piece.HasField("image")]):
        tokens -= len(tokenizer.encode(spelled[at:end]))
        starts.append(tokens)
        end = at
    return starts[::-1]


def text_bytes(pieces: Sequence[pb.Piece], message_bytes: int) -> int:
    """Those of a message, without its images."""
    return message_bytes - sum(piece.ByteSize() for piece in pieces if piece.HasField("image"))
