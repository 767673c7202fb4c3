"""The reply of OpenAI's Responses."""

import itertools
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Literal

from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import Call, Json, Text, Thought, new_id
from gateway.dialects.common import Event, Reply
from gateway.dialects.openai import CachedTokens
from gateway.dialects.responses_input import ResponsesRequest
from gateway.offloading import compute
from gateway.upstream.answering import AnswerUpdate, answer
from gateway.upstream.balancer import Balancer
from moesplit.errors import ContextOverflow


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: CachedTokens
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
    store: Literal[False]


class _Writer:
    """The whole response is what its events build up."""

    def __init__(
        self, request: ResponsesRequest, model: str, updates: AsyncIterator[AnswerUpdate | None]
    ) -> None:
        self._updates = updates
        self._numbers = itertools.count()
        self._tools = {
            tool.to_tool(space).name: (space, tool) for space, tool in request.usable_tools()
        }
        self._writing: type[Text | Thought] | None = None  # in the last item
        self._reasoning_tokens = 0
        given = request.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        self._response: Response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "tools": given.get("tools", []),
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": request.parallel_tool_calls,
            "store": False,
        }

    async def whole(self) -> Response:
        async for _ in self.events():
            pass
        return self._response

    async def events(self) -> AsyncIterator[Event]:
        yield self._event("created", response=self._response)
        yield self.keep_alive()
        async for update in self._updates:
            for event in self._events_of(update) if update else [None]:
                yield event

    def keep_alive(self) -> Json:
        return self._event("in_progress", response={**self._response, "output": []})

    def failure(self, error: Exception) -> Json:
        body = errors.openai_body(error)["error"]
        self._response["status"] = "failed"
        self._response["error"] = {"code": body["code"] or body["type"], "message": body["message"]}
        return self._event("failed", response=self._response)

    def _events_of(self, update: AnswerUpdate) -> Iterator[Json]:
        for part in update.parts:
            yield from self._call(part) if isinstance(part, Call) else self._write(part)
        self._reasoning_tokens += len(update.response.tokens) * (self._writing is Thought)
        if update.finish:
            response = self._response
            usage = update.response.usage
            is_cut = update.finish == "length"
            response["status"] = "incomplete" if is_cut else "completed"
            yield from self._close(response["status"])
            response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
            response["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
            yield self._event(response["status"], response=response)

    def _call(self, call: Call) -> Iterator[Json]:
        namespace, tool = self._tools.get(call.name, ("", None))
        item = {"call_id": call.id, "name": tool.name if tool else call.name} | (
            {"namespace": namespace} if namespace else {}
        )
        kind = "function_call"
        key = "arguments"
        value = call.arguments
        if tool and tool.type == "custom":
            kind = "custom_tool_call"
            key = "input"
            value = str(json.loads(value).get("input", value))
        yield from self._open({"id": new_id("fc_"), "type": kind, **item, key: ""})
        self._response["output"][-1][key] = value
        yield self._item_event(f"{kind}_{key}.delta", delta=value)
        yield self._item_event(f"{kind}_{key}.done", **{key: value, "name": item["name"]})
        yield self._done("completed")

    def _write(self, part: Text | Thought) -> Iterator[Json]:
        output = self._response["output"]
        is_text = isinstance(part, Text)
        if self._writing is not type(part):
            item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            content: Json = {"type": "output_text", "text": "", "annotations": []}
            if not is_text:
                item = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
                content = {"type": "reasoning_text", "text": ""}
            yield from self._open(item | {"content": []})
            output[-1]["content"].append(content)
            self._writing = type(part)
            yield self._item_event("content_part.added", content_index=0, part=content)
        content = output[-1]["content"][0]
        content["text"] += part.text
        yield self._item_event(
            f"{content['type']}.delta", content_index=0, delta=part.text, logprobs=[]
        )

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        output = self._response["output"]
        output.append(item | {"status": "in_progress"})
        yield self._event("output_item.added", output_index=len(output) - 1, item=output[-1])

    def _close(self, status: str) -> Iterator[Json]:
        if self._writing:
            self._writing = None
            content = self._response["output"][-1]["content"][0]
            yield self._item_event(
                f"{content['type']}.done", content_index=0, text=content["text"], logprobs=[]
            )
            yield self._item_event("content_part.done", content_index=0, part=content)
            yield self._done(status)

    def _done(self, status: str) -> Json:
        output = self._response["output"]
        output[-1]["status"] = status
        return self._event("output_item.done", output_index=len(output) - 1, item=output[-1])

    def _item_event(self, kind: str, **fields: object) -> Json:
        output = self._response["output"]
        return self._event(kind, item_id=output[-1]["id"], output_index=len(output) - 1, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


async def _failing(error: Exception) -> AsyncIterator[AnswerUpdate | None]:
    yield None
    raise error


async def reply(balancer: Balancer, request: ResponsesRequest) -> Reply:
    try:
        running = await answer(
            balancer,
            await compute(request.to_conversation),
            request.to_proto(request.max_output_tokens),
        )
        started = running.started
        updates = running.updates
        session = running.started.session
    except ContextOverflow as error:
        if not request.stream:
            raise
        started, updates, session = (
            None,
            _failing(error),
            await balancer.session(),
        )  # Codex compacts only on the event
    writer = _Writer(request, session.info.name, updates)
    return Reply(started, writer.events, writer.whole, writer.keep_alive, writer.failure, True)
