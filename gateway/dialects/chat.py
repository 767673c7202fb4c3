"""OpenAI's chat completions."""

import json
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gateway import errors
from gateway.conversation import (
    Call,
    Conversation,
    Json,
    Message,
    Part,
    Text,
    Thought,
    Tool,
    thinking_variables,
)
from gateway.dialects.common import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Candidates,
    ContentPart,
    Count,
    Event,
    Items,
    Reply,
    ToolName,
    text_of,
)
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
from gateway.upstream.answering import Answer, Finish, answer
from gateway.upstream.balancer import Balancer
from moesplit.v1 import inference_pb2 as pb

_FINISH_REASONS: dict[Finish | None, FinishReason] = {
    "end": "stop",
    "stop": "stop",
    "length": "length",
    "calls": "tool_calls",
}


class CalledFunction(Body):
    name: str
    arguments: str | Json = ""


class PastCall(Body):
    id: str = ""
    function: CalledFunction

    def to_call(self) -> Call:
        arguments = self.function.arguments
        return Call(
            self.function.name,
            arguments if isinstance(arguments, str) else json.dumps(arguments),
            self.id,
        )


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[PastCall] = []
    tool_call_id: str = ""
    function_call: None = Field(None, description="Refused: use tool_calls")

    def to_message(self) -> Message:
        content, has_media = text_of(self.content)
        calls = tuple(call.to_call() for call in self.tool_calls if self.role == "assistant")
        role = "system" if self.role == "developer" else self.role
        return Message(
            role,
            content,
            self.reasoning_content or self.reasoning,
            calls,
            self.tool_call_id,
            self.name,
            has_media,
        )


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Dialogue(Body):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ChatTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False

    def to_conversation(self, schema: Json | None = None) -> Conversation:
        choice = self.tool_choice
        messages = [message.to_message() for message in self.messages]
        allowed = None
        if isinstance(choice, AllowedChoice):
            allowed = frozenset(tool.function.name for tool in choice.allowed_tools.tools)
            choice = choice.allowed_tools.mode
        return Conversation(
            messages,
            [Tool.of(**dict(tool.function)) for tool in self.tools],
            "required" if isinstance(choice, ChatTool) else choice,
            choice.function.name if isinstance(choice, ChatTool) else None,
            self.parallel_tool_calls,
            schema,
            thinking_variables(effort=self.reasoning_effort) | self.chat_template_kwargs,
            self.continue_final_message and messages[-1].role == "assistant",
            allowed,
        )


class ChatRequest(OpenAiOptions, Dialogue):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Candidates = 0


class Candidate(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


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
    def entry(token: pb.Token) -> Candidate:
        return {
            "token": spelling_of(token),
            "logprob": logprob_of(token),
            "bytes": list(token.spelling),
        }

    # Control tokens are not part of the text, so they are not among its logprobs.
    return {
        "content": [
            {**entry(t), "top_logprobs": list(map(entry, t.candidates))}
            for t in tokens
            if not t.control
        ]
    }


def _tool_call(call: Call) -> ToolCall:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _message(parts: list[Part]) -> AssistantMessage:
    content, reasoning = (
        "".join(p.text for p in parts if isinstance(p, kind)) for kind in (Text, Thought)
    )
    message: AssistantMessage = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls := [_tool_call(part) for part in parts if isinstance(part, Call)]:
        message["content"], message["tool_calls"] = content or None, calls
    return message


class _Writer:
    def __init__(self, request: ChatRequest, running: Answer, has_logprobs: bool) -> None:
        self._updates = running.updates
        self._indices = range(request.n)
        self._has_logprobs = has_logprobs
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
                "message": _message(parts[index]),
                "logprobs": _logprobs(tokens[index]) if self._has_logprobs else None,
                "finish_reason": _FINISH_REASONS[finishes[index]],
            }
            for index in self._indices
        ]
        return {**self._head, "choices": choices, "usage": self._usage_counter.usage()}

    async def events(self) -> AsyncIterator[Event]:
        calls = [0] * len(self._indices)
        for index in self._indices:
            yield self._chunk(index, {"role": "assistant", "content": ""})
        async for update in self._updates:
            if update is None:
                yield None
                continue
            index = update.response.choice
            delta = Json()
            self._usage_counter.add(0, update.response)
            for part in update.parts:
                if isinstance(part, Call):
                    delta.setdefault("tool_calls", []).append(
                        {"index": calls[index], **_tool_call(part)}
                    )
                    calls[index] += 1
                else:
                    key = "content" if isinstance(part, Text) else "reasoning_content"
                    delta[key] = delta.get(key, "") + part.text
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
    schema = request.response_format.to_schema()
    conversation = await compute(request.to_conversation, schema)
    running = await answer(balancer, conversation, options)
    writer = _Writer(request, running, candidates is not None)
    return Reply(
        running.started, writer.events, writer.whole, writer.keep_alive, errors.openai_body, False
    )
