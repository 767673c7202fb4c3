"""The model's tokenizer, built from its GGUF metadata."""

from collections.abc import Iterator, Sequence

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, pre_tokenizers

from moesplit.checkpoint import Checkpoint
from moesplit.errors import InvalidRequest
from moesplit.pre_tokenizers import NORMALIZES_TO_NFC, SPLIT_PATTERNS
from moesplit.spellings import any_of
from moesplit.v1.inference_pb2 import Piece

_KEY = "tokenizer.ggml"
# Files often name only one of the tokens that end generation.
_END_SPELLINGS = ("<|end_of_text|>", "<|endoftext|>", "<|im_end|>")


def _byte_of_character() -> dict[str, bytes]:
    """Byte-level BPE writes printable bytes as themselves, and the rest as U+0100 onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    table = {chr(byte): byte for byte in printable}
    table |= {chr(256 + index): byte for index, byte in enumerate(others)}
    return {character: bytes([byte]) for character, byte in table.items()}


_BYTES = _byte_of_character()


def _build_bpe(checkpoint: Checkpoint, tokens: list[str]) -> tokenizers.Tokenizer:
    kind, pre = checkpoint.get(f"{_KEY}.model", str), checkpoint.get(f"{_KEY}.pre", str, "")
    if kind != "gpt2" or pre not in SPLIT_PATTERNS:
        raise checkpoint.error(
            f"has the unsupported tokenizer {kind!r} with the pre-tokenizer {pre!r}; "
            f"moesplit has 'gpt2' with {', '.join(SPLIT_PATTERNS)}"
        )
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [merge.partition(" ")[::2] for merge in checkpoint.get_list(f"{_KEY}.merges", str)]
    for left, right in merges:
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise checkpoint.error(f"merges {left!r} and {right!r}, but lacks a token for that")
    bpe = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    splits = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in SPLIT_PATTERNS[pre]]
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    if pre in NORMALIZES_TO_NFC:
        bpe.normalizer = normalizers.NFC()
    return bpe


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokens = tokens = checkpoint.get_list(f"{_KEY}.tokens", str)
        self._types = checkpoint.get_list(f"{_KEY}.token_type", int, [1] * len(tokens))
        if len(self._types) != len(tokens):
            raise checkpoint.error(f"has {len(self._types)} token types for {len(tokens)} tokens")
        self._bpe = _build_bpe(checkpoint, tokens)

        def of_type(*kinds: int) -> dict[str, int]:
            return {tokens[i]: i for i, kind in enumerate(self._types) if kind in kinds}

        def named(role: str) -> int | None:
            token = checkpoint.get(f"{_KEY}.{role}_token_id", int, -1)
            return token if 0 <= token < len(tokens) else None

        self.control_ids = of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        self._added_ids = of_type(TokenType.USER_DEFINED)  # matched whole, even in literal text
        self._controls, self._added = any_of(self.control_ids), any_of(self._added_ids)
        self.bos_id, self.eos_id = named("bos"), named("eos")
        self._wants_bos = checkpoint.get(f"{_KEY}.add_bos_token", bool, False)
        ends = [self.eos_id, named("eot"), named("eom"), *map(self.control_ids.get, _END_SPELLINGS)]
        self.end_ids = {token for token in ends if token is not None}

    def __len__(self) -> int:
        return len(self._tokens)

    def check_ids(self, ids: Sequence[int]) -> None:
        if ids and (largest := max(ids)) >= len(self):
            raise InvalidRequest(f"token id {largest} is out of range (0-{len(self) - 1} exist)")

    def encode(self, pieces: Sequence[Piece], add_bos: bool = False) -> list[int]:
        ids: list[int] = []
        run: list[str] = []  # text since the last token that was given outright
        for item in self._flatten(pieces):
            if isinstance(item, str):
                run.append(item)
            else:
                ids += self.encode_text("".join(run))
                ids += item
                run.clear()
        ids += self.encode_text("".join(run))
        wanted = add_bos and self._wants_bos and not (pieces and pieces[0].HasField("ids"))
        if wanted and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def _flatten(self, pieces: Sequence[Piece]) -> Iterator[str | Sequence[int]]:
        for piece in pieces:
            if piece.HasField("ids"):
                self.check_ids(piece.ids.ids)
                yield piece.ids.ids
            elif piece.HasField("markup"):
                for index, part in enumerate(self._controls.split(piece.markup)):
                    yield [self.control_ids[part]] if index % 2 else part
            else:
                yield piece.text

    def encode_text(self, text: str) -> list[int]:
        if not text:
            return []
        parts = self._added.split(text)
        # The batch call is the one that releases the GIL.
        encodings = self._bpe.encode_batch_fast(parts[::2], add_special_tokens=False)
        ids: list[int] = encodings[0].ids
        for added, encoding in zip(parts[1::2], encodings[1:], strict=True):
            ids += [self._added_ids[added], *encoding.ids]
        return ids

    def is_control(self, token: int) -> bool:
        return self._types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def spelling(self, token: int) -> bytes:
        text, kind = self._tokens[token], self._types[token]
        if kind == TokenType.NORMAL:
            return b"".join([_BYTES.get(character) or character.encode() for character in text])
        return b"" if kind == TokenType.UNUSED else text.encode()

    def decode(self, ids: Sequence[int], skip_control: bool = False) -> str:
        self.check_ids(ids)
        kept = (token for token in ids if not (skip_control and self.is_control(token)))
        return b"".join(map(self.spelling, kept)).decode(errors="replace")
