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
        files = self.server.files
        path = unquote(self.path.partition("?")[0])
        match = re.fullmatch(f"/{NAME}/resolve/(\\w+)/(.*)", path)
        revision = path.removeprefix(f"/api/models/{NAME}/revision/")
        if match:
            files = self.server.older.get(match[1], files)
        trouble = self.server.trouble(self)
        if trouble == "silence":
            self.rfile.read(1)  # until the client gives up
        elif trouble:
            self._reply(trouble[0], b"", retry_after=trouble[1])
        elif revision != path:
            commit = self.server.tags.get(revision, revision)
            is_known = commit in (*self.server.older, self.server.commit)
            body = json.dumps({"id": NAME, "sha": commit}).encode()
            self._reply(200, body) if is_known else self._reply(404, b"", "RevisionNotFound")
        elif path.startswith(f"/api/models/{NAME}/tree/"):
            files = self.server.older.get(path.rpartition("/")[2], files)
            sizes = {name: len(data) for name, data in files.items()} | self.server.claimed_sizes
            entries = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
            self._reply(200, json.dumps(entries).encode())
        elif path == f"/api/models/{NAME}":
            self._reply(200, json.dumps({"id": NAME, "sha": self.server.commit}).encode())
        elif match and match[2] in files:
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and self.server.gives_ranges:
                self._reply(206, files[match[2]][int(span[1]) : int(span[2]) + 1])
                return
            if self.command == "GET" and not span:
                self.server.fetched.append(match[2])
                self.server.commit = f"{len(self.server.fetched):040}"  # someone is busy there
            self._reply(200, files[match[2]], commit=match[1].replace("main", self.server.commit))
        else:
            self._reply(404, b"", "EntryNotFound" if match else "RepoNotFound")

    do_HEAD = do_GET

    def _reply(self, status, body, error="", commit="", retry_after=None):
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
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
        server.commit, server.gives_ranges = "a" * 40, False
        server.older = {}  # the files of other commits
        server.tags = {}
        server.trouble = lambda request: None  # or "silence", or a status with its Retry-After
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
