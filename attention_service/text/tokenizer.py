"""The model's tokenizer, built from its GGUF metadata."""

from collections.abc import Iterator, Sequence

from gguf import TokenType

from attention_service.text.end_tokens import end_tokens
from attention_service.text.subwords import KEY, build_subwords, token_types
from moesplit.errors import InvalidRequest
from moesplit.text.special_tokens import any_of
from moesplit.v1.inference_pb2 import Piece
from moesplit.weights.checkpoint import Checkpoint


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokens = tokens = checkpoint.get_list(f"{KEY}.tokens", str)
        self._types = token_types(checkpoint, tokens)
        self._subwords = build_subwords(checkpoint, tokens, self._types)

        def of_type(*kinds: int) -> dict[str, int]:
            wanted = set(map(int, kinds))
            return {tokens[i]: i for i, kind in enumerate(self._types) if kind in wanted}

        def named(role: str) -> int | None:
            token = checkpoint.get(f"{KEY}.{role}_token_id", int, -1)
            return token if 0 <= token < len(tokens) else None

        self.control_ids = of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        self._added_ids = of_type(TokenType.USER_DEFINED)  # matched whole, even in literal text
        self._controls = any_of(self.control_ids)
        self._added = any_of(self._added_ids)
        self.bos_id = named("bos")
        self.eos_id = named("eos")
        if checkpoint.get(f"{KEY}.model", str) == "llama" and self.bos_id is None:
            self.bos_id = self.control_ids.get("<s>")
        self.end_ids = end_tokens(checkpoint, self._added_ids | self.control_ids, len(tokens))

    def __len__(self) -> int:
        return len(self._tokens)

    def check_ids(self, ids: Sequence[int]) -> None:
        largest = max(ids, default=0)
        if largest >= len(self):
            raise InvalidRequest(f"token id {largest} is out of range (0-{len(self) - 1} exist)")

    def encode(self, pieces: Sequence[Piece], add_bos: bool = False) -> list[int]:
        ids: list[int] = []
        run: list[str] = []  # text since the last token that was given outright
        for item in self._flatten(pieces):
            if isinstance(item, str):
                run.append(item)
            else:
                ids += self._encode_text("".join(run), not ids)
                ids += item
                run.clear()
        ids += self._encode_text("".join(run), not ids)
        wanted = add_bos and self._subwords.adds_bos and not (pieces and pieces[0].HasField("ids"))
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

    def _encode_text(self, text: str, is_start: bool) -> list[int]:
        if not text:
            return []
        parts = self._added.split(text)
        if self._subwords.adds_space:  # after a special token, one that is there will do
            parts[::2] = [
                part if not part or (part[0] == " " and (index or not is_start)) else f" {part}"
                for index, part in enumerate(parts[::2])
            ]
        # The batch call is the one that releases the GIL.
        encodings = self._subwords.encoder.encode_batch_fast(parts[::2], add_special_tokens=False)
        ids: list[int] = encodings[0].ids
        for added, encoding in zip(parts[1::2], encodings[1:], strict=True):
            ids += [self._added_ids[added], *encoding.ids]
        return ids

    def is_control(self, token: int) -> bool:
        return self._types[token] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def spelling(self, token: int) -> bytes:
        text = self._tokens[token]
        kind = self._types[token]
        if kind in (TokenType.NORMAL, TokenType.BYTE):
            return self._subwords.spell(text)
        return b"" if kind == TokenType.UNUSED else text.encode()

    def decode(self, ids: Sequence[int], skip_control: bool = False) -> str:
        """The text from its start: without the space that SentencePiece puts before it."""
        self.check_ids(ids)
        parts = [b"" if skip_control and self.is_control(t) else self.spelling(t) for t in ids]
        first = next((i for i, token in enumerate(ids) if not self.is_control(token)), None)
        if self._subwords.adds_space and first is not None:
            parts[first] = parts[first].removeprefix(b" ")
        return b"".join(parts).decode(errors="replace")
