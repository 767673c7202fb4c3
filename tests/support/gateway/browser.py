"""Chromium, and a proxy that serves a gateway under a prefix."""

import os
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

_QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        # Its sandbox does not start as root.
        yield driver.chromium.launch(
            executable_path=path, args=_QUIET, chromium_sandbox=os.geteuid() != 0
        )


@contextmanager
def behind_prefix(url, prefix):
    """Yields the prefixed URL, without a slash at its end."""

    class Forwarder(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            reply = client.request(
                self.command,
                url + (self.path.removeprefix(prefix) or "/"),
                headers=[(k, v.encode("latin-1")) for k, v in self.headers.items()],
                content=self.rfile.read(int(self.headers.get("content-length", 0))),
            )
            self.send_response(reply.status_code)
            for name in reply.headers.keys() - {"transfer-encoding"}:
                self.send_header(name, reply.headers[name])
            self.end_headers()
            return self.wfile.write(reply.content)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with (
        httpx.Client(trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server,
    ):
        server.handle_error = lambda *arguments: None  # a page that navigates hangs up
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()
