"""The OpenAPI document, made from the routes' own types."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from gateway import errors
from gateway.conversation import Json
from gateway.rest.access import OPEN_PATHS
from gateway.rest.routes import Route
from moesplit.release import RELEASE

_STATUSES = {
    "400": "The request is wrong, or too long for the context",
    "401": "The API key is missing or wrong",
    "403": "The Host or Origin is not allowed",
    "404": "There is no such model, response or item",
    "408": "The body did not arrive in time",
    "413": "The body is too large",
    "429": "The queue, or the memory for bodies, is full",
    "503": "No attention service is ready",
}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXT = {"type": "string"}
_OPTIONAL_TEXT = {"type": ["string", "null"]}
_ERRORS = {
    "Error": _object(
        error=_object(message=_TEXT, type=_TEXT, param=_OPTIONAL_TEXT, code=_OPTIONAL_TEXT)
    ),
    "AnthropicError": _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT)),
}


def _operation(route: Route, schemas: dict[Any, Json]) -> Json:
    def content(schema: Json) -> Json:
        return {"application/json": {"schema": schema}}

    name = "AnthropicError" if route.path.startswith(errors.ANTHROPIC_PATH) else "Error"
    error = {"$ref": f"#/components/schemas/{name}"}
    success = (
        content(schemas[route.reply, "validation"])
        if route.reply
        else {"text/plain": {"schema": _TEXT}}
    )
    if route.streams:
        success["text/event-stream"] = {}
    responses = {
        status: {"description": text, "content": content(error)}
        for status, text in _STATUSES.items()
    }
    operation: Json = {
        "summary": route.summary,
        "responses": {"200": {"description": "Done", "content": success}} | responses,
    }
    if route.body:
        operation["requestBody"] = {
            "required": True,
            "content": content(schemas[route.body, "validation"]),
        }
    if "{name}" in route.path:
        operation["parameters"] = [
            {"name": "name", "in": "path", "required": True, "schema": _TEXT}
        ]
    if route.takes_model:
        operation["parameters"] = [{"name": "model", "in": "query", "schema": _TEXT}]
    if route.path not in OPEN_PATHS:
        operation["security"] = [{}, {"bearer": []}, {"key": []}]
    return operation


def document(routes: Sequence[Route]) -> Json:
    kinds = dict.fromkeys(kind for route in routes for kind in (route.body, route.reply) if kind)
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    paths: dict[str, Json] = {route.path: {} for route in routes}
    for route in routes:
        paths[route.path][route.method.lower()] = _operation(route, schemas)
    about = "In a request, unknown fields are ignored, and null counts as absent."
    return {
        "openapi": "3.1.0",
        "info": {"title": "moesplit", "version": RELEASE, "description": about},
        "paths": paths,
        "components": {"schemas": shared["$defs"] | _ERRORS, "securitySchemes": keys},
    }
