"""`moesplit serve`."""

import json
import shlex
import sys
from pathlib import Path

from moesplit.cli.supervisor import Supervisor
from moesplit.config import flags
from moesplit.hub.resolve import resolve_model
from moesplit.net.address import LOOPBACK, Address
from moesplit.text.text_files import read_text


def _greeting(supervisor: Supervisor, has_key: bool) -> str:
    url = f"http://{supervisor.http}"
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}]})
    key = ' -H "Authorization: Bearer $MOESPLIT_API_KEY"' * has_key
    program = Path(sys.executable).with_name("moesplit")
    chat = shlex.quote(str(program)) if program.exists() else "moesplit"
    return (
        f"\nmoesplit is ready at {url}/v1, and for gRPC at {supervisor.grpc}. "
        f"Open {url}/ for its status, or try{', with the key in MOESPLIT_API_KEY' * has_key}:\n\n"
        f"  curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'\n\n"
        f"  {chat} chat{f' --url {url}' * (url != flags.URL.default)}\n"
    )


def run(model: str, host: str, port: int, grpc_port: int, **settings: object) -> None:
    # gRPC takes no API key, so with one it stays on loopback unless it has a guard of its own.
    has_key, guarded = bool(settings["api_key"]), settings["token"] or settings["tls_client_ca"]
    supervisor = Supervisor(
        Address(host, port), Address(LOOPBACK if has_key and not guarded else host, grpc_port)
    )
    if template := settings["chat_template"]:
        read_text(Path(str(template)))  # so that a wrong path is found before a long download
    holds_experts = not (settings["experts"] or settings["memory"])
    with supervisor.running(str(resolve_model(model, holds_experts)), settings):
        print(_greeting(supervisor, has_key), flush=True)
        supervisor.watch()
