"""The two ways that GGUF vocabularies cut plain text into tokens, built on `tokenizers`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers

from moesplit.byte_level import token_bytes
from moesplit.checkpoint import Checkpoint
from moesplit.pre_tokenizers import PreTokenizer, pre_tokenizer_of

KEY = "tokenizer.ggml"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE = re.compile("<0x([0-9A-F]{2})>")


@dataclass(frozen=True, slots=True)
class Subwords:
    encoder: tokenizers.Tokenizer  # it never gives a control token
    spell: Callable[[str], bytes]  # a normal or a byte token
    adds_space: bool  # its text is to start with one
    usually_adds_bos: bool


def build_subwords(checkpoint: Checkpoint, tokens: list[str], types: list[int]) -> Subwords:
    if rules := pre_tokenizer_of(checkpoint):
        return _byte_pairs(checkpoint, tokens, types, rules)
    return _sentencepiece(checkpoint, tokens, types)


def _ids_without(tokens: list[str], types: list[int], *unwanted: TokenType) -> dict[str, int]:
    kinds = set(map(int, unwanted))
    return {token: index for index, token in enumerate(tokens) if types[index] not in kinds}


def _byte_pairs(
    checkpoint: Checkpoint, tokens: list[str], types: list[int], rules: PreTokenizer
) -> Subwords:
    ids, merges = _ids_without(tokens, types, TokenType.CONTROL, TokenType.UNKNOWN), []
    for merge in checkpoint.get_list(f"{KEY}.merges", str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
        elif not all(token in tokens for token in (left, right, left + right)):
            raise checkpoint.error(f"merges {left!r} and {right!r}, but lacks a token for that")
    encoder = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rules.whole_pieces))
    encoder.pre_tokenizer = rules.splitter()
    if rules.nfc:
        encoder.normalizer = normalizers.NFC()
    return Subwords(encoder, token_bytes, adds_space=False, usually_adds_bos=False)


def _sentencepiece(checkpoint: Checkpoint, tokens: list[str], types: list[int]) -> Subwords:
    """It joins the neighbours that make the best-scored token, which is BPE in order of score."""
    scores = checkpoint.get_list(f"{KEY}.scores", float, [0.0] * len(tokens))
    if len(scores) != len(tokens):
        raise checkpoint.error(f"has {len(scores)} scores for {len(tokens)} tokens")
    ids = _ids_without(tokens, types, TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
    if not all(f"<0x{byte:02X}>" in ids for byte in range(256)):
        raise checkpoint.error("has a SentencePiece vocabulary without tokens for all 256 bytes")
    ranked = sorted(
        # Of equal scores, as runs of spaces have, the longest left part goes first.
        (-scores[index], -cut, token[:cut], token[cut:])
        for token, index in ids.items()
        if types[index] != TokenType.BYTE
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    )
    merges = [(left, right) for _, _, left, right in ranked]
    encoder = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    adds_space = checkpoint.get(f"{KEY}.add_space_prefix", bool, True)
    encoder.normalizer = normalizers.Replace(" ", _SPACE)
    return Subwords(encoder, _spell_piece, adds_space, usually_adds_bos=True)


def _spell_piece(text: str) -> bytes:
    byte = _BYTE.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace(_SPACE, " ").encode()
