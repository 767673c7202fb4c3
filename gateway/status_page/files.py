"""Serves the files of the status page, which are in this folder."""

import base64
import hashlib
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).parent
# Not the system's table of types, since browsers refuse a module that it gets wrong.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

FILES = {
    "/" if file.name == "index.html" else f"/static/{file.name}": file
    for file in _FOLDER.rglob("*")
    if file.suffix in _TYPES
}


def _policy(content: bytes) -> str:
    """Allows the gateway's own files, and by their hashes the scripts that are in this one."""
    hashes = [
        f" 'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"
        for script in re.findall(rb"<script>(.*?)</script>", content)
    ]
    return (
        f"default-src 'none'; script-src 'self'{''.join(hashes)}; style-src 'self'; "
        "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )


def endpoint(path: str) -> Callable[[Request], Awaitable[Response]]:
    content = FILES[path].read_bytes()
    media_type = _TYPES[FILES[path].suffix]
    headers = {
        "Content-Security-Policy": _policy(content),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
    }

    async def serve(request: Request) -> Response:
        return Response(content, headers=headers, media_type=media_type)

    return serve
