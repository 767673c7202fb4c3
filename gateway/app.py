"""The routes."""

import secrets
import time

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Counter,
    ProcessCollector,
    generate_latest,
)
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gateway import errors
from gateway.replies import ChatReply, CompletionReply, Json, Reply
from gateway.requests import ChatRequest, CompletionRequest
from gateway.transport import EventStream, read_body, while_connected
from gateway.upstream import Upstream
from moesplit.errors import ContextOverflow


async def _generate(
    upstream: Upstream,
    http: Request,
    kind: type[ChatRequest | CompletionRequest],
    shape: type[Reply],
) -> Response:
    body = kind.model_validate_json(await read_body(http))
    link = await upstream.link()
    request = body.to_proto(link.template)
    responses = link.generate(request)
    try:
        # Wait until it is accepted, so that a refusal gets its own status even when streaming.
        await while_connected(http, anext(responses))
    except ContextOverflow as error:
        # Clients look for these words to know that they should shorten the conversation.
        limit = f"This model's maximum context length is {link.info.context_tokens} tokens"
        raise ContextOverflow(f"{limit}: {error}") from None
    reply = shape(link.info.name, request.HasField("top_logprobs"), request.n or 1)
    if body.stream:
        return EventStream(reply.chunks(responses, body.wants_usage), responses.aclose)
    return JSONResponse(await while_connected(http, reply.whole(responses)))


def create_app(upstream: Upstream, api_key: str | None) -> FastAPI:
    started = int(time.time())

    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    answers = Counter(
        "moesplit_http_generations",
        "Generation requests, by their status",
        ["status"],
        registry=registry,
    )

    async def generate(
        request: Request, kind: type[ChatRequest | CompletionRequest], shape: type[Reply]
    ) -> Response:
        try:
            response = await _generate(upstream, request, kind, shape)
        except errors.EXPECTED as error:
            answers.labels(errors.describe(error)[0]).inc()
            raise
        answers.labels(response.status_code).inc()
        return response

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        ):
            raise HTTPException(401, "send the API key as `Authorization: Bearer KEY`")

    app = FastAPI(title="moesplit", openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatRequest, ChatReply)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionRequest, CompletionReply)

    @v1.get("/models")
    async def models() -> Json:
        info = (await upstream.link()).info
        model = {"id": info.name, "object": "model", "created": started, "owned_by": "moesplit"}
        return {"object": "list", "data": [model | {"max_model_len": info.context_tokens}]}

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Json:
        only: Json = (await models())["data"][0]
        if name != only["id"]:
            raise HTTPException(404, f"the only model here is {only['id']}")
        return only

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        await upstream.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def report(request: Request, error: Exception) -> Response:
        status, body = errors.describe(error)
        return JSONResponse(body, status, getattr(error, "headers", None))

    async def client_left(request: Request, error: Exception) -> Response:
        return Response(status_code=499)

    for kind in errors.EXPECTED:
        app.add_exception_handler(kind, report)
    app.add_exception_handler(ClientDisconnect, client_left)
    app.include_router(v1)
    return app
