"""The reply of OpenAI's Responses."""

import time
from collections.abc import AsyncIterator
from typing import Any, Literal

from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import Json, new_id
from gateway.dialects.common import Event, Reply
from gateway.dialects.openai import CachedTokens, token_logprobs
from gateway.dialects.responses_history import Caller, History
from gateway.dialects.responses_input import ResponsesRequest
from gateway.dialects.responses_output import Output
from gateway.offloading import compute, in_thread
from gateway.upstream.answering import answer
from gateway.upstream.balancer import Balancer
from gateway.upstream.choice_reader import AnswerUpdate
from moesplit.errors import ContextOverflow


class InputTokens(CachedTokens):
    cache_write_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[Json]
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    usage: ResponseUsage | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    store: bool
    previous_response_id: str | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: Any


def _new_response(request: ResponsesRequest, model: str, output: Output) -> Response:
    given = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": output.items,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "tools": given.get("tools", []),
        "tool_choice": given.get("tool_choice", "auto"),
        "parallel_tool_calls": request.parallel_tool_calls,
        "store": request.store,
        "previous_response_id": request.previous_response_id or None,
        "instructions": request.instructions or None,
        "max_output_tokens": request.max_output_tokens,
        "metadata": request.metadata,
    }


class _Writer:
    """The whole response is what its events build up."""

    def __init__(
        self,
        response: Response,
        output: Output,
        history: History,
        updates: AsyncIterator[AnswerUpdate | None],
    ) -> None:
        self._response = response
        self._output = output
        self._history = history
        self._updates = updates
        self._reasoning_tokens = 0

    async def whole(self) -> Response:
        async for _ in self.events():
            pass
        return self._response

    async def events(self) -> AsyncIterator[Event]:
        output = self._output
        yield output.event("created", response=self._response)
        yield self.keep_alive()
        async for update in self._updates:
            if update is None:
                yield None
                continue
            tokens = update.response.tokens
            output.logprobs += token_logprobs(t for t in tokens if t.HasField("logprob"))
            for part in update.parts:
                for event in output.add(part):
                    yield event
            self._reasoning_tokens += len(tokens) * output.is_reasoning
            if update.finish:
                self._finish(update)
                for event in output.close(self._response["status"]):
                    yield event
                if self._response["store"]:
                    await self._history.keep(self._response, output.items)
                yield output.event(self._response["status"], response=self._response)

    def keep_alive(self) -> Json:
        """With the output so far, since some clients replace their own copy with this one."""
        return self._output.event("in_progress", response=self._response)

    def failure(self, error: Exception) -> Json:
        body = errors.openai_body(error)["error"]
        self._response["status"] = "failed"
        self._response["error"] = {"code": body["code"] or body["type"], "message": body["message"]}
        return self._output.event("failed", response=self._response)

    def _finish(self, update: AnswerUpdate) -> None:
        response = self._response
        usage = update.response.usage
        is_cut = update.finish == "length"
        response["status"] = "incomplete" if is_cut else "completed"
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


async def _failing(error: Exception) -> AsyncIterator[AnswerUpdate | None]:
    yield None
    raise error


async def reply(balancer: Balancer, request: ResponsesRequest, caller: Caller) -> Reply:
    history = History(request, caller)
    items = await history.items()
    run = in_thread if history.has_stored_items else compute
    conversation = await run(request.to_conversation, items)
    output = Output(
        await run(request.all_tools, items), "reasoning.encrypted_content" in request.include
    )
    has_logprobs = request.top_logprobs or "message.output_text.logprobs" in request.include
    candidates = request.top_logprobs if has_logprobs else None
    options = request.to_proto(request.max_output_tokens, top_logprobs=candidates)
    try:
        running = await answer(balancer, conversation, options, request.stream)
        started = running.started
        updates = running.updates
        session = running.started.session
    except ContextOverflow as error:
        if not request.stream:
            raise
        started = None
        updates = _failing(error)  # Codex compacts only on the event
        session = await balancer.session()
    response = _new_response(request, session.info.name, output)
    writer = _Writer(response, output, history, updates)
    return Reply(started, writer.events, writer.whole, writer.keep_alive, writer.failure, True)
