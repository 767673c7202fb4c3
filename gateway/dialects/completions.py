"""OpenAI's raw completions. A prompt is its author's own markup, so control tokens in it count."""

import json
from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import Json
from gateway.dialects.common import Candidates, Event, Items, Reply, TokenId
from gateway.dialects.infill import infill_prompt
from gateway.dialects.openai import (
    Chunks,
    FinishReason,
    Head,
    OpenAiOptions,
    UsageCounter,
    head_of,
    logprob_of,
    spelling_of,
)
from gateway.offloading import compute
from gateway.upstream.answering import GRAMMAR_CONFLICT, Started, start
from gateway.upstream.balancer import Balancer
from gateway.upstream.client import Session, with_ids
from moesplit.errors import InvalidRequest
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.request_limits import MAX_REQUEST_BYTES

_MAX_COMPLETIONS = 512
_OPENING = 256  # characters or ids, by which a prompt finds the service that has its prefix


class CompletionRequest(OpenAiOptions):
    prompt: str | Items[TokenId] | Items[str | Items[TokenId]]
    max_tokens: Annotated[int, Field(ge=-1, description="0 needs echo, and -1 is no limit")] = 16
    logprobs: Candidates | None = None
    echo: bool = False
    suffix: str = Field("", description="The text after the answer, if the model can fill in")
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        return [each for each in self.prompt if not isinstance(each, int)] or [
            [t for t in self.prompt if isinstance(t, int)]
        ]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class Completion(Head):
    choices: list[CompletionChoice]


def _best_first(token: pb.Token) -> dict[str, float]:
    """Of tokens with one spelling, the likeliest is kept."""
    candidates: dict[str, float] = {}
    for candidate in (*token.candidates, token):
        candidates.setdefault(spelling_of(candidate), logprob_of(candidate))
    return candidates


class _Writer:
    def __init__(self, request: CompletionRequest, started: Started, echoes: Sequence[str]) -> None:
        self._request = request
        self._started = started
        self._echoes = echoes
        self._usage_counter = UsageCounter(started.prompt_tokens)
        self._head = head_of("cmpl-", "text_completion", started.session.info.name)
        self._chunks = Chunks(self._head, request.stream_options, self._usage_counter)
        self._offsets = [0] * (len(echoes) * request.n)  # characters of each choice so far
        self._open = set(range(len(self._offsets)))

    async def whole(self) -> Completion:
        pieces: list[list[CompletionChoice]] = [[] for _ in self._offsets]
        async for piece in self._pieces():
            if piece:
                pieces[piece["index"]].append(piece)
        for first, *rest in pieces:
            first["text"] += "".join(piece["text"] for piece in rest)
            for piece in rest:
                first["finish_reason"] = piece["finish_reason"]
                logprobs = first["logprobs"]
                more = piece["logprobs"]
                if logprobs and more:
                    for key in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
                        logprobs[key].extend(more[key])  # type: ignore[arg-type]
        return {
            **self._head,
            "choices": [each[0] for each in pieces],
            "usage": self._usage_counter.usage(),
            "timings": self._usage_counter.timings(),
        }

    async def events(self) -> AsyncIterator[Event]:
        async for piece in self._pieces():
            if piece is None or piece["text"] or piece["finish_reason"] or piece["logprobs"]:
                yield piece and self._chunks.of(piece)
        for chunk in self._chunks.last():
            yield chunk

    def keep_alive(self) -> Json:
        return self._chunks.of(self._piece(min(self._open, default=0), "", []))

    async def _pieces(self) -> AsyncIterator[CompletionChoice | None]:
        """Only choice 0 scores the prompt, so with echo the others wait until it has."""
        request = self._request
        n = self._request.n
        scored: list[list[pb.Token]] = [[] for _ in self._echoes]
        held: dict[int, list[pb.GenerateResponse]] = {
            i: [] for i in range(len(scored)) if request.echo
        }
        async for arrival in self._started.arrivals:
            if arrival is None:
                yield None
                continue
            prompt = arrival[0]
            responses = [arrival[1]]
            scored[prompt] += arrival[1].prompt_tokens
            if prompt in held:
                held[prompt] += responses
                if arrival[1].choice or not arrival[1].tokens:
                    continue
                for index in range(prompt * n, (prompt + 1) * n):
                    yield self._piece(index, self._echoes[prompt], scored[prompt])
                responses = held.pop(prompt)
            for response in (each for each in responses if each.tokens):
                if not request.max_tokens:
                    response = pb.GenerateResponse(
                        choice=response.choice,
                        usage=response.usage,
                        finish_reason=pb.FINISH_REASON_LENGTH,
                    )
                self._usage_counter.add(prompt, response)
                # Those who score by echo count on every token, even a control token.
                tokens = [token for token in response.tokens if request.echo or not token.control]
                yield self._piece(
                    prompt * n + response.choice, response.text, tokens, response.finish_reason
                )

    def _piece(
        self, index: int, text: str, tokens: Sequence[pb.Token], finish: int = 0
    ) -> CompletionChoice:
        piece: CompletionChoice = {
            "index": index,
            "text": text,
            "logprobs": None,
            "finish_reason": None,
        }
        if finish:
            self._open.remove(index)
            piece["finish_reason"] = "length" if finish == pb.FINISH_REASON_LENGTH else "stop"
        if self._request.logprobs is not None:
            offsets = []
            for token in tokens:
                offsets.append(self._offsets[index])
                self._offsets[index] += sum(
                    byte & 0xC0 != 0x80 for byte in token.spelling
                )  # first bytes
            piece["logprobs"] = {
                "tokens": list(map(spelling_of, tokens)),
                "token_logprobs": [
                    logprob_of(t) if t.HasField("logprob") else None for t in tokens
                ],
                "top_logprobs": [_best_first(t) if t.HasField("logprob") else None for t in tokens],
                "text_offset": offsets,
            }
        return piece


def _requests(
    request: CompletionRequest, prompts: list[str | list[int]], info: pb.GetModelInfoResponse
) -> list[pb.GenerateRequest]:
    max_tokens = None if request.max_tokens == -1 else request.max_tokens or 1
    options = request.to_request(max_tokens, request.logprobs)
    if len(prompts) * request.n > _MAX_COMPLETIONS:
        raise InvalidRequest(f"prompts times n can be at most {_MAX_COMPLETIONS}")
    if not (request.max_tokens or request.echo):
        raise InvalidRequest("max_tokens must be at least 1, unless echo is set")
    if request.echo and request.suffix:
        raise InvalidRequest("echo cannot be combined with suffix")
    if request.echo and request.logprobs is not None:
        options.prompt_logprobs = request.logprobs
    schema = request.to_schema()
    if schema is not None:
        if options.HasField("constraint"):
            raise InvalidRequest(GRAMMAR_CONFLICT)
        options.constraint.json_schema = json.dumps(schema)
    if (options.ByteSize() + len(request.suffix)) * len(prompts) > MAX_REQUEST_BYTES // 2:
        raise InvalidRequest("the options are too large for so many prompts")
    requests = []
    for prompt in prompts:
        if isinstance(prompt, list):
            piece = pb.Piece(ids=with_ids(pb.TokenIds(), prompt))
        else:  # beside a suffix, it is a file's text
            piece = pb.Piece(text=prompt) if request.suffix else pb.Piece(markup=prompt)
        pieces = [piece] if request.add_special_tokens else [pb.Piece(ids=pb.TokenIds()), piece]
        if request.suffix:
            pieces = infill_prompt(info, piece, request.suffix)
        requests.append(pb.GenerateRequest(prompt=pieces))
        requests[-1].MergeFrom(options)
    return requests


async def reply(balancer: Balancer, request: CompletionRequest) -> Reply:
    prompts = await compute(lambda: request.prompts)

    async def attempt(session: Session) -> tuple[list[str], Started]:
        requests = await compute(_requests, request, prompts, session.info)
        echoes = [
            p if isinstance(p, str) else await session.detokenize(p) if request.echo else ""
            for p in prompts
        ]
        return echoes, await start(session, requests)

    echoes, started = await balancer.attempt(
        attempt, request.cache_salt + str(prompts[0][:_OPENING])
    )
    writer = _Writer(request, started, echoes)
    return Reply(started, writer.events, writer.whole, writer.keep_alive, errors.openai_body, False)
