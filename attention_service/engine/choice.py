"""One of a request's completions: turns the logits of its chunks into responses."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property

from attention_service.batch import Chunk
from attention_service.engine.generation import Generation
from attention_service.sampling.constraints import Constraint
from attention_service.sampling.sampler import Sampler, score
from attention_service.scheduling.drafts import Drafter
from attention_service.scheduling.sequence import Sequence
from attention_service.text.text_stream import TextStream
from moesplit._kernels import Logits
from moesplit.arrays import Floats
from moesplit.v1 import inference_pb2 as pb


class Choice:
    def __init__(self, generation: Generation, index: int) -> None:
        request = generation.request
        settings = generation.settings
        self.generation = generation
        self._index = index
        self._tokenizer = settings.tokenizer

        limits = request.max_tokens, settings.max_output_tokens, settings.context_tokens
        wanted_length = len(generation.prompt) + min(filter(None, limits))
        scores_prompt = request.HasField("prompt_logprobs") and index == 0
        self.sequence = Sequence(
            token_ids=list(generation.prompt),
            last_length=min(wanted_length, settings.context_tokens),
            salt=request.cache_salt,
            wants_from=0 if scores_prompt else None,
            drafter=Drafter(settings.draft_tokens) if settings.draft_tokens else None,
            request=id(generation),
            tenant=request.tenant,
            message_starts=generation.message_starts,
        )
        for image in map(copy, generation.images):
            self.sequence.images.append(image)
            start, stop = image.positions.start, image.positions.stop
            self.sequence.token_ids[start:stop] = [image.stand_in] * (stop - start)
        self._stops = list(request.stop)
        self._text = TextStream([] if request.min_tokens else self._stops)
        self._answer: list[int] = []
        self.last_token_at: float | None = None
        self._candidates = request.top_logprobs if request.HasField("top_logprobs") else None
        endless = request.ignore_eos and not generation.grammar
        self._end_ids = {*request.stop_token_ids, *(() if endless else settings.tokenizer.end_ids)}

    # These two cost memory, so a choice has them only once it runs.
    @cached_property
    def _sampler(self) -> Sampler:
        generation = self.generation
        return Sampler(
            generation.sampling, generation.prompt, self._index, self._tokenizer.spelling
        )

    @cached_property
    def _constraint(self) -> Constraint | None:
        return Constraint(self.generation.grammar) if self.generation.grammar else None

    def can_sample(self, deadline: float) -> bool:
        """Whether its grammar has said by then which tokens may come next."""
        return self._constraint is None or self._constraint.is_ready(deadline)

    def advance(
        self, chunk: Chunk, logits: Floats, scratch: Logits, deadline: float
    ) -> Iterator[pb.GenerateResponse]:
        """Appends the tokens that follow from a chunk's logits, [outputs, vocabulary].

        Each is sampled just as it would be without a draft. A guess that equals it only means that
        the next row is valid too. If its grammar misses the deadline, the sequence is blocked, and
        the row is computed again later.
        """
        if not chunk.outputs:
            return
        first_output = len(chunk.token_ids) - chunk.outputs  # its index in the chunk
        if self.sequence.wants_from is not None:
            position = chunk.start + first_output
            prompt_rows = min(chunk.outputs, len(self.generation.prompt) - 1 - position)
            yield self._score_prompt(position, logits[:prompt_rows], scratch)
            if prompt_rows == chunk.outputs:
                return
            self.sequence.wants_from = None
            first_output += prompt_rows
            logits = logits[prompt_rows:]

        guesses = chunk.token_ids[first_output + 1 :]
        for row, guess in zip(logits, [*guesses, None], strict=True):
            if not self.can_sample(deadline):
                self.sequence.is_blocked = True
                return
            response = self._generate(row, scratch)
            yield response
            if response.finish_reason or self.sequence.token_ids[-1] != guess:
                return

    def _score_prompt(self, position: int, logits: Floats, scratch: Logits) -> pb.GenerateResponse:
        prompt = self.generation.prompt
        candidates = self.generation.request.prompt_logprobs
        tokens = [] if position else [self._token(prompt[0])]
        tokens += [
            self._scored(prompt[at], row, candidates, scratch)
            for at, row in enumerate(logits, position + 1)
        ]
        self.sequence.wants_from = position + len(logits)
        return pb.GenerateResponse(prompt_tokens=tokens)

    def _generate(self, row: Floats, scratch: Logits) -> pb.GenerateResponse:
        constraint = self._constraint
        ids = self.sequence.token_ids
        allowed = constraint.allowed() if constraint else None
        token_id = self._sampler.sample(scratch, row, allowed, self._banned())
        if len(self._answer) == self.generation.request.min_tokens > 0:
            self._text.look_for(self._stops)
        may_stop = len(self._answer) >= self.generation.request.min_tokens
        self._answer.append(token_id)
        if constraint:
            constraint.accept(token_id)
        ids.append(token_id)
        token = self._scored(token_id, row, self._candidates, scratch)

        ends = token_id in self._end_ids
        full = len(ids) >= self.sequence.last_length
        silent = token.control or ends
        text = self._text.feed(b"" if silent else token.spelling, flush=silent or full)
        response = pb.GenerateResponse(tokens=[token], text=text, choice=self._index)
        if ends and not self._text.stopped:
            response.finish_reason = pb.FINISH_REASON_END_TOKEN
        elif self._text.stopped or (
            may_stop and token.control and token.spelling.decode() in self._stops
        ):
            response.finish_reason = pb.FINISH_REASON_STOP_STRING
            response.stop = self._text.stopped or token.spelling.decode()
        elif full:
            response.finish_reason = pb.FINISH_REASON_LENGTH
        generated = len(self._answer)
        if response.finish_reason or generated == 1:
            response.usage.prompt_tokens = len(self.generation.prompt)
            response.usage.completion_tokens = generated
            response.usage.cached_tokens = self.sequence.cached or 0
        return response

    def _banned(self) -> list[int]:
        generation = self.generation
        banned = list(self._end_ids) if len(self._answer) < generation.request.min_tokens else []
        if generation.bad_words:
            banned += generation.bad_words.forbidden_after(self._answer)
        return banned

    def _scored(
        self, token_id: int, row: Floats, candidates: int | None, scratch: Logits
    ) -> pb.Token:
        if candidates is None:
            return self._token(token_id)
        scored = score(scratch, row, token_id, candidates)
        token = self._token(token_id, scored.logprob)
        token.candidates.extend(self._token(*candidate) for candidate in scored.candidates)
        return token

    def _token(self, token_id: int, logprob: float | None = None) -> pb.Token:
        spelling = self._tokenizer.spelling(token_id)
        control = self._tokenizer.is_control(token_id)
        return pb.Token(id=token_id, spelling=spelling, control=control, logprob=logprob)
