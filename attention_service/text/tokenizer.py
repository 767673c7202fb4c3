"""The model's tokenizer, built from its GGUF metadata."""

from collections.abc import Callable, Iterator, Sequence

from gguf import TokenType

from attention_service.text.end_tokens import end_tokens
from attention_service.text.slices import SLICE_CHARACTERS, encode_slices
from attention_service.text.subwords import KEY, build_subwords, token_types
from moesplit.errors import InvalidRequest
from moesplit.text.special_tokens import any_of, split_at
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
        self.special_ids = self._added_ids | self.control_ids
        self.end_ids = end_tokens(checkpoint, self.special_ids, len(tokens))

    def __len__(self) -> int:
        return len(self._tokens)

    def check_ids(self, ids: Sequence[int]) -> None:
        largest = max(ids, default=0)
        if largest >= len(self):
            raise InvalidRequest(f"token id {largest} is out of range (0-{len(self) - 1} exist)")

    def encode(self, pieces: Sequence[Piece], add_bos: bool = False) -> list[int]:
        return [token for ids in self.encode_slices(pieces, add_bos) for token in ids]

    def encode_slices(
        self, pieces: Sequence[Piece], add_bos: bool, check: Callable[[], None] = lambda: None
    ) -> Iterator[Sequence[int]]:
        """A few thousand ids at a time. `check` is called often, and may raise to stop the work."""
        slices = filter(None, self._slices(pieces, check))
        first = next(slices, [])
        wanted = add_bos and self._subwords.adds_bos and not (pieces and pieces[0].HasField("ids"))
        if wanted and self.bos_id is not None and first[:1] != [self.bos_id]:
            yield [self.bos_id]
        yield first
        yield from slices

    def _slices(self, pieces: Sequence[Piece], check: Callable[[], None]) -> Iterator[list[int]]:
        is_start = True
        run: list[str] = []  # text since the last token that was given outright
        for item in self._flatten(pieces):
            check()
            if isinstance(item, str):
                run.append(item)
                continue
            yield from self._encode_text("".join(run), is_start, check)
            yield item
            is_start = is_start and not (item or any(run))
            run.clear()
        yield from self._encode_text("".join(run), is_start, check)

    def _flatten(self, pieces: Sequence[Piece]) -> Iterator[str | list[int]]:
        for piece in pieces:
            if piece.HasField("ids"):
                for start in range(0, len(piece.ids.ids) or 1, SLICE_CHARACTERS):
                    ids = piece.ids.ids[start : start + SLICE_CHARACTERS]
                    self.check_ids(ids)
                    yield ids
            elif piece.HasField("markup"):
                for index, part in enumerate(split_at(self._controls, piece.markup)):
                    yield [self.control_ids[part]] if index % 2 else part
            else:
                yield piece.text

    def _encode_text(
        self, text: str, is_start: bool, check: Callable[[], None]
    ) -> Iterator[list[int]]:
        for index, part in enumerate(split_at(self._added, text)):
            if index % 2:
                yield [self._added_ids[part]]
            elif part:
                # After a special token, a space that is there will do.
                has_space = part[0] == " " and (index or not is_start)
                lead = " " if self._subwords.adds_space and not has_space else ""
                yield from encode_slices(self._subwords, lead + part, check)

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
        text = bytearray()
        is_start = self._subwords.adds_space
        for token in ids:
            spelling = self.spelling(token)
            if self.is_control(token):
                text += b"" if skip_control else spelling
            else:
                text += spelling.removeprefix(b" ") if is_start else spelling
                is_start = False
        return text.decode(errors="replace")
