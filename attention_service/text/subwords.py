"""The ways that GGUF vocabularies cut plain text into tokens, built on `tokenizers`."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers

from attention_service.text.end_tokens import GEMMA_ENDS
from moesplit.text.byte_level import token_bytes
from moesplit.text.pre_tokenizers import GEMMA_MARKUP, WORD_ENDS, PreTokenizer, pre_tokenizer_of
from moesplit.text.special_tokens import DSML
from moesplit.weights.checkpoint import Checkpoint

KEY = "tokenizer.ggml"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_GEMMA_CONTROLS = {*GEMMA_MARKUP, *GEMMA_ENDS, "<|turn>", "<|think|>", "<|tool>", "<tool|>"}
_BYTE = re.compile("<0x([0-9A-F]{2})>")


@dataclass(frozen=True, slots=True)
class Subwords:
    encoder: tokenizers.Tokenizer  # it never gives a control token
    spell: Callable[[str], bytes]  # a normal or a byte token
    adds_space: bool  # its text is to start with one
    adds_bos: bool
    word_end: re.Pattern[str] | None  # no token goes on past it


def token_types(checkpoint: Checkpoint, tokens: list[str]) -> list[int]:
    types = checkpoint.get_list(f"{KEY}.token_type", int, [1] * len(tokens))
    if len(types) != len(tokens):
        raise checkpoint.error(f"has {len(types)} token types for {len(tokens)} tokens")
    # Whatever the file says, text must not give these.
    controls = _GEMMA_CONTROLS if checkpoint.get(f"{KEY}.model", str) == "gemma4" else {DSML}
    return [TokenType.CONTROL if token in controls else types[i] for i, token in enumerate(tokens)]


def build_subwords(checkpoint: Checkpoint, tokens: list[str], types: list[int]) -> Subwords:
    if rules := pre_tokenizer_of(checkpoint):
        return _byte_pairs(checkpoint, tokens, types, rules)
    if checkpoint.get(f"{KEY}.model", str) == "gemma4":
        return _character_pairs(checkpoint, tokens, types)
    return _sentencepiece(checkpoint, tokens, types)


def _ids_without(tokens: list[str], types: list[int], *unwanted: TokenType) -> dict[str, int]:
    kinds = set(map(int, unwanted))
    return {token: index for index, token in enumerate(tokens) if types[index] not in kinds}


def _listed_merges(
    checkpoint: Checkpoint, tokens: list[str], ids: dict[str, int]
) -> list[tuple[str, str]]:
    """Those among `ids`."""
    known = set(tokens)
    merges = []
    for merge in checkpoint.get_list(f"{KEY}.merges", str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
        elif not known >= {left, right, left + right}:
            raise checkpoint.error(f"merges {left!r} and {right!r}, but lacks a token for that")
    return merges


def _byte_pairs(
    checkpoint: Checkpoint, tokens: list[str], types: list[int], rules: PreTokenizer
) -> Subwords:
    ids = _ids_without(tokens, types, TokenType.CONTROL, TokenType.UNKNOWN)
    merges = _listed_merges(checkpoint, tokens, ids)
    encoder = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rules.whole_pieces))
    encoder.pre_tokenizer = rules.splitter()
    if rules.nfc:
        encoder.normalizer = normalizers.NFC()
    adds_bos = checkpoint.get(f"{KEY}.add_bos_token", bool, rules.adds_bos)
    return Subwords(
        encoder,
        token_bytes,
        adds_space=False,
        adds_bos=adds_bos,
        word_end=re.compile(rules.word_end),
    )


def _piece_ids(checkpoint: Checkpoint, tokens: list[str], types: list[int]) -> dict[str, int]:
    ids = _ids_without(tokens, types, TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
    if not all(f"<0x{byte:02X}>" in ids for byte in range(256)):
        raise checkpoint.error("has a SentencePiece vocabulary without tokens for all 256 bytes")
    return ids


def _piece_encoder(ids: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    encoder = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    encoder.normalizer = normalizers.Replace(" ", _SPACE)
    return encoder


def _word_end(tokens: Iterable[str]) -> re.Pattern[str] | None:
    spellings = "\0".join(tokens).replace(_SPACE, " ")
    return next((end for end in map(re.compile, WORD_ENDS) if not end.search(spellings)), None)


def _character_pairs(checkpoint: Checkpoint, tokens: list[str], types: list[int]) -> Subwords:
    """Gemma 4's: SentencePiece's tokens, with listed merges. Early files omit its BOS."""
    ids = _piece_ids(checkpoint, tokens, types)
    encoder = _piece_encoder(ids, _listed_merges(checkpoint, tokens, ids))
    return Subwords(encoder, _spell_piece, adds_space=False, adds_bos=True, word_end=_word_end(ids))


def _sentencepiece(checkpoint: Checkpoint, tokens: list[str], types: list[int]) -> Subwords:
    """It joins the neighbours that make the best-scored token, which is BPE in order of score."""
    scores = checkpoint.get_list(f"{KEY}.scores", float, [0.0] * len(tokens))
    if len(scores) != len(tokens):
        raise checkpoint.error(f"has {len(scores)} scores for {len(tokens)} tokens")
    ids = _piece_ids(checkpoint, tokens, types)
    ranked = sorted(
        # Of equal scores, as runs of spaces have, the longest left part goes first.
        (-scores[index], -cut, token[:cut], token[cut:])
        for token, index in ids.items()
        if types[index] != TokenType.BYTE
        for cut in range(1, min(len(token), 256))
        if token[:cut] in ids and token[cut:] in ids
    )
    encoder = _piece_encoder(ids, [(left, right) for _, _, left, right in ranked])
    adds_space = checkpoint.get(f"{KEY}.add_space_prefix", bool, True)
    adds_bos = checkpoint.get(f"{KEY}.add_bos_token", bool, True)
    return Subwords(encoder, _spell_piece, adds_space, adds_bos, _word_end(ids))


def _spell_piece(text: str) -> bytes:
    byte = _BYTE.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace(_SPACE, " ").encode()
