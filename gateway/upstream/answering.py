"""Runs a conversation on an attention service, and reads its answers as they arrive."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from gateway.conversation import Call, Conversation, Part, new_id
from gateway.offloading import compute, in_thread
from gateway.prompting.template import Prompt
from gateway.tool_formats.grammars import grammar_for
from gateway.tool_formats.readers import reader_for
from gateway.upstream.balancer import Balancer
from gateway.upstream.client import Arrival, Session
from moesplit.errors import InvalidRequest, UnenforceableConstraint
from moesplit.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)

GRAMMAR_CONFLICT = "grammar cannot be combined with a format or a forced tool_choice"

Finish: TypeAlias = Literal["end", "stop", "length", "calls"]

_FINISHES: dict[int, Finish] = {
    pb.FINISH_REASON_END_TOKEN: "end",
    pb.FINISH_REASON_STOP_STRING: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}


@dataclass(frozen=True, slots=True)
class Started:
    """Requests that have been accepted. Closing `arrivals` cancels them."""

    session: Session
    prompt_tokens: int  # of the first
    arrivals: AsyncGenerator[Arrival]


async def start(session: Session, requests: Sequence[pb.GenerateRequest]) -> Started:
    arrivals = session.generate(requests)
    first = await anext(arrivals)
    assert first
    return Started(session, first[1].usage.prompt_tokens, arrivals)


@dataclass(frozen=True, slots=True)
class AnswerUpdate:
    response: pb.GenerateResponse
    parts: list[Part]
    finish: Finish | None


@dataclass(frozen=True, slots=True)
class Answer:
    started: Started
    updates: AsyncIterator[AnswerUpdate | None]  # None stands for a keep-alive


def _with_prompt(options: pb.GenerateRequest, prompt: Prompt) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    request.CopyFrom(options)
    for piece in prompt.pieces:  # one by one, so that other threads get the GIL
        request.prompt.append(piece)
    return request


async def answer(
    balancer: Balancer, conversation: Conversation, options: pb.GenerateRequest
) -> Answer:
    async def attempt(session: Session) -> Answer:
        template = session.template
        prompt = await in_thread(template.render, conversation)
        request = await compute(_with_prompt, options, prompt)

        async def enforced(loose: bool) -> Started:
            arguments = conversation, template.form, template.control_ids, prompt.stage, loose
            request.constraint.grammar = await in_thread(grammar_for, *arguments)
            return await start(session, [request])

        if conversation.schema is None and conversation.tool_choice != "required":
            if request.HasField("constraint") and prompt.stage != "thinking":
                prompt = replace(prompt, stage="answering")
            started = await start(session, [request])
        elif request.HasField("constraint"):
            raise InvalidRequest(GRAMMAR_CONFLICT)
        else:
            try:
                started = await enforced(loose=False)
            except UnenforceableConstraint:
                if not conversation.callable:
                    raise
                started = await enforced(loose=True)
                log.info("a tool's schema cannot be enforced, so only the form of its call is")
        return Answer(started, _updates(started, conversation, prompt, options.n or 1))

    return await balancer.attempt(attempt, options.cache_salt + conversation.opening)


async def _updates(
    started: Started, conversation: Conversation, prompt: Prompt, choices: int
) -> AsyncIterator[AnswerUpdate | None]:
    form = started.session.template.form
    readers = [
        reader_for(form, conversation.callable, prompt.stage, conversation.allowed_tools)
        for _ in range(choices)
    ]
    calls = [0] * choices
    async with aclosing(started.arrivals):
        async for arrival in started.arrivals:
            if arrival is None:
                yield None
                continue
            _, response = arrival
            finish = _FINISHES.get(response.finish_reason)
            reader = readers[response.choice]
            text = response.text
            parts = list[Part]()
            for token in response.tokens:
                if (
                    token.control
                    and finish in (None, "length")
                    and reader.spells(token.spelling.decode())
                ):
                    text += token.spelling.decode()
            for part in reader.feed(text, is_last=bool(finish)):
                if not isinstance(part, Call):
                    parts.append(part)
                elif conversation.parallel_calls or not calls[response.choice]:
                    calls[response.choice] += 1
                    parts.append(replace(part, id=new_id("call_")))
            yield AnswerUpdate(
                response, parts, "calls" if calls[response.choice] and finish == "end" else finish
            )
