"""A stand-in for Hugging Face on loopback, which notes what is downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME = "someone/model"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(self.path.partition("?")[0])
        match = re.fullmatch(f"/{NAME}/resolve/\\w+/(.*)", path)
        if path.startswith(f"/api/models/{NAME}/tree/"):
            sizes = {name: len(data) for name, data in files.items()} | self.server.claimed_sizes
            entries = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
            self._reply(200, json.dumps(entries).encode())
        elif match and match[1] in files:
            if self.command == "GET":
                self.server.fetched.append(match[1])
            self._reply(200, files[match[1]])
        else:
            self._reply(404, b"", "EntryNotFound" if match else "RepoNotFound")

    do_HEAD = do_GET

    def _reply(self, status, body, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.claimed_sizes, server.fetched = {}, {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
