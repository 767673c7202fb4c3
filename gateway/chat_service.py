"""The Chat service of chat.proto. It is OpenAI's chat in another form, and shares its checks."""

import json
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager

import grpc
from grpc_reflection.v1alpha import reflection
from pydantic import ValidationError

from gateway.conversation import Call, Conversation, Json, Text, Thought
from gateway.dialects.chat_input import ChatRequest
from gateway.errors import InvalidField, status_of
from gateway.metrics import GENERATIONS
from gateway.offloading import compute, costing
from gateway.request_log import ID_HEADER, recording
from gateway.rest.access import Access
from gateway.rest.bodies import MAX_BODY_BYTES
from gateway.upstream.answering import Answer, answer
from gateway.upstream.balancer import Balancer
from gateway.upstream.choice_reader import AnswerUpdate
from gateway.upstream.client import STOPPING
from moesplit.errors import InvalidRequest, MoesplitError, Unauthenticated, Unavailable
from moesplit.net.address import Address
from moesplit.net.connection_limiter import connection_limit
from moesplit.net.grpc_server import STATUS_CODES
from moesplit.net.security import Security
from moesplit.v1 import chat_pb2 as pb
from moesplit.v1.chat_pb2_grpc import ChatServicer, add_ChatServicer_to_server
from moesplit.v1.inference_pb2 import GenerateRequest
from moesplit.wire.error_details import to_trailers

_SERVICE = pb.DESCRIPTOR.services_by_name["Chat"].full_name
_MAX_CALLS = 1024


def _schema(text: str, field: str) -> object:
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError):
        raise InvalidRequest(f"{field} is not JSON") from None


def _message(message: pb.ChatMessage) -> Json:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    images = [{"type": "image", "data": b64encode(image).decode()} for image in message.images]
    return {
        "role": message.role,
        "content": [*images, message.content],
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }


def _conversation(request: pb.ChatRequest) -> Conversation:
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "parameters": _schema(tool.parameters, f"tools.{index}.parameters"),
        }
        for index, tool in enumerate(request.tools)
    ]
    body = {
        "messages": list(map(_message, request.messages)),
        "tools": tools,
        "tool_choice": {"name": request.forced_tool}
        if request.forced_tool
        else request.tool_choice,
        "json_schema": _schema(request.json_schema, "json_schema"),
        "reasoning_effort": request.reasoning_effort,
        "continue_final_message": request.continue_final_message,
    }
    try:
        parsed = ChatRequest.model_validate(body)
    except ValidationError as error:
        raise InvalidField.of(error) from None
    return parsed.to_conversation(parsed.to_schema())


def _response(update: AnswerUpdate) -> pb.ChatResponse:
    response = pb.ChatResponse()
    for part in update.parts:
        if isinstance(part, Text):
            response.text += part.text
        elif isinstance(part, Thought):
            response.reasoning += part.text
        elif isinstance(part, Call):
            response.tool_calls.add(id=part.id, name=part.name, arguments=part.arguments)
    if update.finish:
        response.finish_reason = update.response.finish_reason
        response.usage.CopyFrom(update.response.usage)
    return response


class ChatService(ChatServicer):
    def __init__(self, balancer: Balancer, access: Access) -> None:
        self.calls = 0
        self._balancer = balancer
        self._access = access

    async def Chat(
        self,
        request: pb.ChatRequest,
        context: "grpc.aio.ServicerContext[pb.ChatRequest, pb.ChatResponse]",
    ) -> AsyncIterator[pb.ChatResponse]:
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        with recording("Chat", metadata.get(ID_HEADER, "")) as record:
            record.status = "CANCELLED"
            self.calls += 1
            try:
                await context.send_initial_metadata([(ID_HEADER, record.id)])
                running = await self._counted_start(request, metadata)
                async with aclosing(running.started.arrivals):
                    yield pb.ChatResponse()
                    async for update in running.updates:
                        if update and (response := _response(update)).ListFields():
                            yield response
                record.status = "OK"
            except MoesplitError as error:
                record.status = STATUS_CODES[error.code].name
                await context.abort(STATUS_CODES[error.code], str(error), tuple(to_trailers(error)))
            finally:
                self.calls -= 1

    async def _counted_start(self, request: pb.ChatRequest, metadata: Mapping[str, str]) -> Answer:
        """Under the status that it would have had over HTTP."""
        try:
            running = await self._start(request, metadata)
        except MoesplitError as error:
            GENERATIONS.labels(status_of(error)).inc()
            raise
        GENERATIONS.labels(200).inc()
        return running

    async def _start(self, request: pb.ChatRequest, metadata: Mapping[str, str]) -> Answer:
        if not self._access.admits(metadata):
            raise Unauthenticated(
                "the API key is missing or wrong; send `authorization: Bearer KEY`"
            )
        if self._balancer.is_draining:
            raise Unavailable(STOPPING)
        options = GenerateRequest(
            sampling=request.sampling,
            max_tokens=request.max_tokens if request.HasField("max_tokens") else None,
            stop=request.stop,
            cache_salt=request.cache_salt,
        )
        async with costing(request.ByteSize()):
            conversation = await compute(_conversation, request)
            balancer = await self._balancer.for_model(request.model)
            return await answer(balancer, conversation, options, streams=False)


@asynccontextmanager
async def serving_chat(
    service: ChatService, address: Address, tls: Security
) -> AsyncIterator[None]:
    options = [
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", MAX_BODY_BYTES),
        ("grpc.max_allowed_incoming_connections", connection_limit()),
        ("grpc.max_connection_idle_ms", 30_000),
    ]
    server = grpc.aio.server(options=options, maximum_concurrent_rpcs=_MAX_CALLS)
    add_ChatServicer_to_server(service, server)
    reflection.enable_server_reflection([_SERVICE, reflection.SERVICE_NAME], server)
    if credentials := tls.server_credentials(address):
        server.add_secure_port(str(address), credentials)
    else:
        server.add_insecure_port(str(address))
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=1)
