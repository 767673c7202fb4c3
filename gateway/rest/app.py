"""The ASGI application."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import cache

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from gateway import errors
from gateway.conversation import Json
from gateway.dialects.responses_history import Caller
from gateway.metrics import GENERATIONS
from gateway.offloading import costing
from gateway.response_store import ResponseStore
from gateway.rest import openapi
from gateway.rest.access import Access
from gateway.rest.bodies import Upload
from gateway.rest.openapi_page import page
from gateway.rest.recording import recorded
from gateway.rest.replies import json_response, respond, while_connected
from gateway.rest.routes import ROUTES, Route
from gateway.status_page.files import FILES, endpoint
from gateway.upstream.balancer import Balancer
from gateway.upstream.client import STOPPING


def _endpoint(
    route: Route, balancer: Balancer, access: Access, store: ResponseStore
) -> Callable[[Request], Awaitable[Response]]:
    async def handle(request: Request) -> Response:
        named = dict(request.path_params)
        if route.takes_caller:
            named["caller"] = Caller(store, access.owner(request.headers), request.query_params)
        if route.body is None:
            chosen = balancer
            if route.takes_model:
                chosen = await balancer.for_model(request.query_params.get("model", ""))
            result = await route.handle(chosen, **named)
            return result if isinstance(result, Response) else JSONResponse(result)
        if balancer.is_draining:
            raise HTTPException(503, STOPPING, {"Connection": "close"})
        with closing(Upload(request)) as upload:
            await upload.receive()
            async with costing(await upload.weigh()):
                body = await while_connected(request, upload.parse(route.body, balancer))
                model = getattr(getattr(body, "root", body), "model", None)
                chosen = balancer if model is None else await balancer.for_model(model)
                # A reply waits to be accepted, so that a refusal gets its status even in a stream.
                result = await while_connected(request, route.handle(chosen, body, **named))
        if not route.streams:
            return await json_response(result)
        return await respond(request, result, getattr(body, "stream", False))

    async def counted(request: Request) -> Response:
        try:
            response = await handle(request)
        except errors.EXPECTED as error:
            GENERATIONS.labels(errors.status_of(error)).inc()
            raise
        GENERATIONS.labels(response.status_code).inc()
        return response

    return counted if route.streams else handle


def create_app(balancer: Balancer, access: Access) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    store = ResponseStore()
    for route in ROUTES:
        path = route.path.replace("/models/{name}", "/models/{name:path}")
        handle = _endpoint(route, balancer, access, store)
        app.add_route(path, handle, [route.method])
        if path.startswith("/v1/") and not path.startswith(errors.ANTHROPIC_PATH):
            app.add_route(path.removeprefix("/v1"), handle, [route.method])

    @cache
    def document() -> Json:
        return openapi.document(ROUTES)

    async def report(request: Request, error: Exception) -> Response:
        return errors.response_for(error, request.scope["path"])

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if error.detail in ("Not Found", "Method Not Allowed"):
            route = f"{request.method} {request.scope['path']:.200}"
            error.detail = f"{route} is not supported; /docs lists the routes"
        return await report(request, error)

    async def client_left(request: Request, error: Exception) -> Response:
        return Response(status_code=499)

    app.add_route("/openapi.json", lambda _: JSONResponse(document()))
    app.add_route("/docs", lambda _: HTMLResponse(page(document())))
    for path in FILES:
        app.add_route(path, endpoint(path))
    for kind in errors.EXPECTED:
        app.add_exception_handler(kind, report)
    for status in (404, 405):
        app.add_exception_handler(status, no_route)
    app.add_exception_handler(ClientDisconnect, client_left)
    return recorded(access.guard(app))
