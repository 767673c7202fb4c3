"""Reads a request's JSON within limits, whatever its content type: `curl -d` calls it a form."""

import asyncio
import codecs
import math
import re
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request

from moesplit.errors import InvalidRequest

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 128
MAX_VALUES = 1 << 21
_SMALL_BYTES = 1 << 16  # parsed without a thread
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_INFINITIES = (math.inf, -math.inf)  # as 1e999 is read
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} deep"

B = TypeVar("B", bound=BaseModel)


def _decoded(body: bytes) -> Any:
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        # JavaScript cuts strings between the halves of a character, and then sends one half.
        mended = _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
        if mended != body:
            return _decoded(mended)
        # pydantic's parser has one error type, and no codes.
        raise InvalidRequest(
            _TOO_DEEP if "recursion" in str(error) else f"Invalid JSON: {error}"
        ) from None


def _parsed(body: bytes, kind: type[B]) -> B:
    if sum(map(body.count, b",[{")) > MAX_VALUES:
        raise HTTPException(413, f"a request can have at most {MAX_VALUES} commas and brackets")
    value = _decoded(body)
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for each in level
            if isinstance(each, dict | list)
            for item in (each.values() if isinstance(each, dict) else each)
            if isinstance(item, dict | list) or item in _INFINITIES
        ]
        if any(isinstance(item, float) for item in level):
            raise InvalidRequest("Invalid JSON: a number is out of range")
        if not level:
            return kind.model_validate(value)
    raise InvalidRequest(_TOO_DEEP)


async def read_body(request: Request, kind: type[B]) -> B:
    too_large = HTTPException(413, f"a request can have at most {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks = bytearray()
    async for chunk in request.stream():
        chunks += chunk
        if len(chunks) > MAX_BODY_BYTES:
            raise too_large
    body = bytes(chunks).removeprefix(codecs.BOM_UTF8)
    return (
        _parsed(body, kind)
        if len(body) < _SMALL_BYTES
        else await asyncio.to_thread(_parsed, body, kind)
    )
