"""Who may call: API keys, CORS, and on loopback the Host and Origin headers."""

import hashlib
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import errors
from gateway.keys import Keys
from gateway.request_log import ID_HEADER, current_record
from gateway.status_page.files import FILES

OPEN_PATHS = ("/health", "/metrics", "/openapi.json", "/docs")


@dataclass(frozen=True, slots=True)
class Access:
    keys: Keys
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()  # beyond loopback's own names
    is_loopback: bool = True

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._refusal(Headers(scope=scope), scope["path"])
            await (errors.response_for(refusal, scope["path"]) if refusal else app)(
                scope, receive, send
            )

        if not self.origins:
            return guarded
        return CORSMiddleware(
            guarded,
            self.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER, "retry-after"],
        )

    def _refusal(self, headers: Headers, path: str) -> HTTPException | None:
        host = headers.get("host", "localhost").lower()
        origin = headers.get("origin")
        # A web page can reach loopback through a browser, directly or by a name of its own.
        if self.is_loopback and not self._knows(host):
            return HTTPException(
                403, "this Host is not one of loopback's; add it to --allowed-hosts"
            )
        # These hold no data. Browsers name an Origin for a module, which a proxy can make foreign.
        if path in FILES:
            return None
        own = origin is None or origin.lower().partition("://")[2] == host
        if self.is_loopback and not (own or origin in self.origins or "*" in self.origins):
            return HTTPException(403, "this Origin is not allowed; add it to --cors-origins")
        if path not in OPEN_PATHS and not self.admits(headers):
            fault = "wrong" if "authorization" in headers or "x-api-key" in headers else "missing"
            return HTTPException(
                401,
                f"the API key is {fault}; send `Authorization: Bearer KEY` or `x-api-key: KEY`",
                {"WWW-Authenticate": "Bearer"},
            )
        return None

    def _knows(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            address = ipaddress.ip_address(name)
            is_own = address.is_loopback or address.is_unspecified
        except ValueError:
            is_own = f".{name.rstrip('.')}".endswith(".localhost")
        return is_own or name in self.hosts or host in self.hosts or "*" in self.hosts

    def admits(self, headers: Mapping[str, str]) -> bool:
        """It also notes the key's name for the request."""
        name = self.keys.name_of(self._key_in(headers) or b"")
        current_record().key = name or ""
        return bool(name or not self.keys)

    def owner(self, headers: Headers) -> bytes:
        """Stands for the caller's key."""
        return hashlib.sha256(self._key_in(headers) or b"").digest()

    def _key_in(self, headers: Mapping[str, str]) -> bytes | None:
        """One that is accepted. A gateway without keys accepts any."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        texts = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        given = [text.strip().encode("latin-1") for text in texts if text.strip()]
        if self.keys:
            given = [each for each in given if self.keys.name_of(each)]
        return given[0] if given else None
