"""Runs a conversation on an attention service, and reads its answers as they arrive."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from gateway.conversation import Conversation
from gateway.offloading import compute, in_thread
from gateway.prompting.template import ChatTemplate, Prompt
from gateway.reading import reader_for
from gateway.reading.names import ToolNames
from gateway.reading.reader import ReaderSettings
from gateway.tool_formats.grammars import grammar_for
from gateway.upstream.balancer import Balancer
from gateway.upstream.choice_reader import AnswerUpdate, ChoiceReader
from gateway.upstream.client import Arrival, Session
from moesplit.errors import InvalidRequest, UnenforceableConstraint
from moesplit.v1 import inference_pb2 as pb
from moesplit.wire.request_limits import check_stops

log = logging.getLogger(__name__)

GRAMMAR_CONFLICT = "grammar cannot be combined with a format or a forced tool_choice"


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
class Answer:
    started: Started
    updates: AsyncIterator[AnswerUpdate | None]  # None stands for a keep-alive


def _with_prompt(options: pb.GenerateRequest, prompt: Prompt) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    request.CopyFrom(options)
    for piece in prompt.pieces:  # one by one, so that other threads get the GIL
        request.prompt.append(piece)
    return request


def _reader_settings(
    template: ChatTemplate, conversation: Conversation, prompt: Prompt, has_grammar: bool
) -> ReaderSettings:
    stage = "answering" if has_grammar and prompt.stage != "thinking" else prompt.stage
    tools = ToolNames(conversation.tools, conversation.allowed_tools)
    return ReaderSettings(
        template.form,
        stage,
        tools if conversation.callable else None,
        template.can_think,
        is_constrained=has_grammar or conversation.schema is not None,
    )


def _take_stops(
    request: pb.GenerateRequest, settings: ReaderSettings, template: ChatTemplate
) -> list[str]:
    """Those that the gateway looks for, since only it can tell the answer from the rest."""
    check_stops(request.stop)
    if not (settings.tools or settings.can_think or settings.stage != "answering"):
        return []
    reader = reader_for(settings)
    unseen = [s for s in request.stop if s in template.control_ids and not reader.spells(s)]
    stops = list(request.stop)
    request.stop[:] = unseen
    return stops


async def _start_enforced(
    session: Session, conversation: Conversation, prompt: Prompt, request: pb.GenerateRequest
) -> Started:
    async def attempt(loose: bool) -> Started:
        template = session.template
        arguments = conversation, template.form, template.control_ids, prompt.stage, loose
        request.constraint.grammar = await in_thread(grammar_for, *arguments)
        return await start(session, [request])

    if request.HasField("constraint"):
        raise InvalidRequest(GRAMMAR_CONFLICT)
    try:
        return await attempt(loose=False)
    except UnenforceableConstraint:
        if not conversation.callable:
            raise
    started = await attempt(loose=True)
    log.info("a tool's schema cannot be enforced, so only the form of its call is")
    return started


async def answer(
    balancer: Balancer, conversation: Conversation, options: pb.GenerateRequest, streams: bool
) -> Answer:
    async def attempt(session: Session) -> Answer:
        template = session.template
        prompt = await in_thread(template.render, conversation)
        request = await compute(_with_prompt, options, prompt)
        settings = _reader_settings(template, conversation, prompt, options.HasField("constraint"))
        stops = _take_stops(request, settings, template)
        if conversation.schema is None and conversation.tool_choice != "required":
            started = await start(session, [request])
        else:
            started = await _start_enforced(session, conversation, prompt, request)
        choices = [
            ChoiceReader(reader_for(settings), stops, conversation.parallel_calls)
            for _ in range(options.n or 1)
        ]
        return Answer(started, _updates(started, choices, streams))

    return await balancer.attempt(attempt, options.cache_salt + conversation.opening)


async def _updates(
    started: Started, choices: list[ChoiceReader], streams: bool
) -> AsyncIterator[AnswerUpdate | None]:
    unfinished = len(choices)
    async with aclosing(started.arrivals):
        async for arrival in started.arrivals:
            if arrival is None:
                yield None
                continue
            _, response = arrival
            choice = choices[response.choice]
            if choice.is_finished:
                continue
            update = choice.read(response)
            yield update if streams else update.with_whole_calls()
            unfinished -= choice.is_finished
            if not unfinished:
                return
