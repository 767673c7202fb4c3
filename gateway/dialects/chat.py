"""The reply of OpenAI's chat completions."""

from collections.abc import AsyncIterator, Iterable, Set
from dataclasses import replace
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import Arguments, Call, CallStart, Json, Part, Text, Thought
from gateway.dialects.chat_input import ChatRequest
from gateway.dialects.common import Event, Reply
from gateway.dialects.custom_tools import InputStream, input_of
from gateway.dialects.openai import (
    Chunks,
    FinishReason,
    Head,
    TokenLogprob,
    UsageCounter,
    head_of,
    token_logprobs,
)
from gateway.offloading import compute
from gateway.upstream.answering import Answer, answer
from gateway.upstream.balancer import Balancer
from gateway.upstream.choice_reader import Finish
from moesplit.v1 import inference_pb2 as pb

_FINISH_REASONS: dict[Finish | None, FinishReason] = {
    "end": "stop",
    "stop": "stop",
    "length": "length",
    "calls": "tool_calls",
}


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class CustomCall(TypedDict):
    name: str
    input: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function", "custom"]
    function: NotRequired[FunctionCall]
    custom: NotRequired[CustomCall]


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletion(Head):
    choices: list[ChatChoice]


def _logprobs(tokens: Iterable[pb.Token]) -> ChatLogprobs:
    return {"content": token_logprobs(tokens)}


def _tool_call(call: Call | CallStart, is_custom: bool) -> ToolCall:
    """One that only starts has no arguments yet."""
    if is_custom:
        text = input_of(call.arguments) if isinstance(call, Call) else ""
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}
    text = call.arguments if isinstance(call, Call) else ""
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": text}}


class _Deltas:
    """Of one choice."""

    def __init__(self, custom_names: Set[str]) -> None:
        self._custom_names = custom_names
        self._index = -1  # of the last call
        self._input: InputStream | None = None  # if that is custom

    def of(self, parts: list[Part]) -> Json:
        delta = Json()
        for part in parts:
            if isinstance(part, Text | Thought):
                key = "content" if isinstance(part, Text) else "reasoning_content"
                delta[key] = delta.get(key, "") + part.text
            elif isinstance(part, CallStart):
                self._index += 1
                self._input = InputStream() if part.name in self._custom_names else None
                started = {"index": self._index, **_tool_call(part, bool(self._input))}
                delta.setdefault("tool_calls", []).append(started)
            elif isinstance(part, Arguments):
                self._extend(delta, self._input.feed(part.text) if self._input else part.text)
            elif isinstance(part, Call) and self._input:
                self._extend(delta, self._input.rest(part.arguments))
        return delta

    def _extend(self, delta: Json, text: str) -> None:
        if not text:
            return
        kind, key = ("custom", "input") if self._input else ("function", "arguments")
        calls = delta.setdefault("tool_calls", [{"index": self._index, kind: {key: ""}}])
        calls[-1][kind][key] += text


def _message(parts: list[Part], custom_names: Set[str]) -> AssistantMessage:
    content, reasoning = (
        "".join(p.text for p in parts if isinstance(p, kind)) for kind in (Text, Thought)
    )
    message: AssistantMessage = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    calls = [_tool_call(p, p.name in custom_names) for p in parts if isinstance(p, Call)]
    if calls:
        message["content"] = content or None
        message["tool_calls"] = calls
    return message


class _Writer:
    def __init__(self, request: ChatRequest, running: Answer, has_logprobs: bool) -> None:
        self._updates = running.updates
        self._indices = range(request.n)
        self._has_logprobs = has_logprobs
        self._custom_names = {tool.custom.name for tool in request.tools if tool.custom}
        self._usage_counter = UsageCounter(running.started.prompt_tokens)
        self._open = set(self._indices)
        self._head = head_of("chatcmpl-", "chat.completion", running.started.session.info.name)
        self._chunks = Chunks(
            {**self._head, "object": "chat.completion.chunk"},
            request.stream_options,
            self._usage_counter,
        )

    async def whole(self) -> ChatCompletion:
        parts: list[list[Part]] = [[] for _ in self._indices]
        tokens: list[list[pb.Token]] = [[] for _ in self._indices]
        finishes = {}
        async for update in self._updates:
            if update:
                index = update.response.choice
                self._usage_counter.add(0, update.response)
                parts[index] += update.parts
                tokens[index] += update.response.tokens if self._has_logprobs else []
                finishes[index] = update.finish
        choices: list[ChatChoice] = [
            {
                "index": index,
                "message": _message(parts[index], self._custom_names),
                "logprobs": _logprobs(tokens[index]) if self._has_logprobs else None,
                "finish_reason": _FINISH_REASONS[finishes[index]],
            }
            for index in self._indices
        ]
        return {
            **self._head,
            "choices": choices,
            "usage": self._usage_counter.usage(),
            "timings": self._usage_counter.timings(),
        }

    async def events(self) -> AsyncIterator[Event]:
        deltas = [_Deltas(self._custom_names) for _ in self._indices]
        for index in self._indices:
            yield self._chunk(index, {"role": "assistant", "content": ""})
        async for update in self._updates:
            if update is None:
                yield None
                continue
            index = update.response.choice
            self._usage_counter.add(0, update.response)
            delta = deltas[index].of(update.parts)
            if delta or update.finish or self._has_logprobs:
                yield self._chunk(index, delta, update.response.tokens, update.finish)
        for chunk in self._chunks.last():
            yield chunk

    def keep_alive(self) -> Json:
        return self._chunk(min(self._open, default=0), {})

    def _chunk(
        self, index: int, delta: Json, tokens: Iterable[pb.Token] = (), finish: Finish | None = None
    ) -> Json:
        if finish:
            self._open.remove(index)
        logprobs = _logprobs(tokens) if self._has_logprobs else None
        return self._chunks.of(
            {
                "index": index,
                "delta": delta,
                "logprobs": logprobs,
                "finish_reason": _FINISH_REASONS.get(finish),
            }
        )


async def reply(balancer: Balancer, request: ChatRequest) -> Reply:
    candidates = request.top_logprobs if request.logprobs or request.top_logprobs else None
    options = request.to_request(request.max_completion_tokens or request.max_tokens, candidates)
    conversation = await compute(request.to_conversation, request.to_schema())
    conversation = replace(
        conversation, opens_answer=request.add_generation_prompt or conversation.continues
    )
    running = await answer(balancer, conversation, options, request.stream)
    writer = _Writer(request, running, candidates is not None)
    return Reply(
        running.started, writer.events, writer.whole, writer.keep_alive, errors.openai_body, False
    )
