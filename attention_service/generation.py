"""One request, from its checks to its last response."""

from collections.abc import Sequence as Items
from queue import SimpleQueue
from typing import TypeAlias

from attention_service.sampler import Sampler, Sampling, logprobs
from attention_service.scheduler import Sequence
from attention_service.text_stream import TextStream
from attention_service.tokenizer import Tokenizer
from moesplit.arrays import Floats
from moesplit.errors import ContextOverflow, InvalidRequest, MoesplitError
from moesplit.v1 import inference_pb2 as pb

MAX_STOPS, MAX_STOP_CHARACTERS, MAX_TOP_LOGPROBS = 64, 1024, 20
_SLICE_CHARACTERS = 1 << 16

Result: TypeAlias = pb.GenerateResponse | MoesplitError
# A call's mail: for each step, the results of its requests with their ids.
Outbox: TypeAlias = SimpleQueue[list[tuple[int, Result]]]


def is_last(result: Result) -> bool:
    return isinstance(result, MoesplitError) or bool(result.finish_reason)


def _check_options(request: pb.GenerateRequest) -> None:
    if request.HasField("max_tokens") and request.max_tokens == 0:
        raise InvalidRequest("max_tokens must be at least 1")
    if request.top_logprobs > MAX_TOP_LOGPROBS:
        raise InvalidRequest(
            f"top_logprobs can be at most {MAX_TOP_LOGPROBS}, not {request.top_logprobs}"
        )
    if len(request.stop) > MAX_STOPS or not all(
        0 < len(stop) <= MAX_STOP_CHARACTERS for stop in request.stop
    ):
        raise InvalidRequest(
            f"stop takes at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters"
        )


def _overflow(size: str, context_tokens: int) -> ContextOverflow:
    return ContextOverflow(
        f"the prompt has {size} tokens, which leaves no room in a context of {context_tokens}"
    )


def _encode_prompt(pieces: Items[pb.Piece], tokenizer: Tokenizer, context_tokens: int) -> list[int]:
    if len(pieces) > 4 * context_tokens:
        raise InvalidRequest(f"a prompt can have at most {4 * context_tokens} pieces")
    # Tokenising megabytes takes seconds, so first see whether a part of them is far too much.
    text = "".join(piece.text or piece.markup for piece in pieces)
    if len(text) > 16 * context_tokens:
        estimate = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            estimate += len(
                tokenizer.encode([pb.Piece(markup=text[start : start + _SLICE_CHARACTERS])])
            )
            if estimate > 2 * context_tokens and start + _SLICE_CHARACTERS < len(text):
                raise _overflow(f"more than {2 * context_tokens}", context_tokens)
    ids = tokenizer.encode(pieces, add_bos=True)
    if not ids:
        raise InvalidRequest("the prompt is empty")
    if len(ids) >= context_tokens:
        raise _overflow(str(len(ids)), context_tokens)
    return ids


class Generation:
    def __init__(
        self,
        request: pb.GenerateRequest,
        tokenizer: Tokenizer,
        context_tokens: int,
        outbox: Outbox,
        request_id: int = 0,
    ) -> None:
        """Raises InvalidRequest."""
        _check_options(request)
        given = {field.name: value for field, value in request.sampling.ListFields()}
        self._sampler = Sampler(Sampling(**given))
        self.sequence = Sequence(_encode_prompt(request.prompt, tokenizer, context_tokens))
        self.outbox, self.id = outbox, request_id
        self._tokenizer = tokenizer
        self._prompt_tokens = len(self.sequence.token_ids)
        wanted = self._prompt_tokens + (request.max_tokens or context_tokens)
        self._last_length = min(wanted, context_tokens)
        self._stops = list(request.stop)
        self._text = TextStream(self._stops)
        self._top_logprobs = request.top_logprobs if request.HasField("top_logprobs") else None
        self._end_ids = set() if request.ignore_eos else tokenizer.end_ids

    def accepted(self) -> pb.GenerateResponse:
        return pb.GenerateResponse(usage=self._usage())

    def advance(self, logits: Floats) -> pb.GenerateResponse:
        """Appends the next token to the sequence."""
        token_id = self._sampler.sample(logits)
        self.sequence.token_ids.append(token_id)
        token = self._token(token_id)
        if self._top_logprobs is not None:
            token.logprob, candidates = logprobs(logits, token_id, self._top_logprobs)
            token.candidates.extend(self._token(*candidate) for candidate in candidates)

        ends, full = token_id in self._end_ids, len(self.sequence.token_ids) >= self._last_length
        silent = token.control or ends
        text = self._text.feed(b"" if silent else token.spelling, flush=silent or full)
        response = pb.GenerateResponse(tokens=[token], text=text)
        if ends and not self._text.stopped:
            response.finish_reason = pb.FINISH_REASON_END_TOKEN
        elif self._text.stopped or (token.control and token.spelling.decode() in self._stops):
            response.finish_reason = pb.FINISH_REASON_STOP_STRING
        elif full:
            response.finish_reason = pb.FINISH_REASON_LENGTH
        if response.finish_reason:
            response.usage.CopyFrom(self._usage())
        return response

    def _token(self, token_id: int, logprob: float | None = None) -> pb.Token:
        spelling, control = self._tokenizer.spelling(token_id), self._tokenizer.is_control(token_id)
        return pb.Token(id=token_id, spelling=spelling, control=control, logprob=logprob)

    def _usage(self) -> pb.Usage:
        generated = len(self.sequence.token_ids) - self._prompt_tokens
        return pb.Usage(prompt_tokens=self._prompt_tokens, completion_tokens=generated)
