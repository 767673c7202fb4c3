"""`moesplit serve`."""

import json
import logging
import shlex
import sys
from pathlib import Path

from moesplit.cli.supervisor import Supervisor
from moesplit.config.groups import HttpConfig
from moesplit.config.services import ServeConfig
from moesplit.config.tools import ChatConfig
from moesplit.hub.resolve import resolve_model
from moesplit.text.text_files import read_text

log = logging.getLogger(__name__)


def _greeting(supervisor: Supervisor, http: HttpConfig) -> str:
    url = f"{http.scheme}://{supervisor.http}"
    has_key = http.has_keys
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}]})
    key = ' -H "Authorization: Bearer $MOESPLIT_API_KEY"' * has_key
    program = Path(sys.executable).with_name("moesplit")
    chat = shlex.quote(str(program)) if program.exists() else "moesplit"
    return (
        f"\nmoesplit is ready at {url}/v1, and for gRPC at {supervisor.grpc}. "
        f"Open {url}/ for its status, or try{', with the key in MOESPLIT_API_KEY' * has_key}:\n\n"
        f"  curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'\n\n"
        f"  {chat} chat{f' --url {url}' * (url != ChatConfig().url)}\n"
    )


def run(config: ServeConfig) -> None:
    supervisor = Supervisor(config)
    http = config.http
    paths = http.chat_template, http.api_key_file, http.https_cert, config.credentials.token_file
    for path in filter(None, paths):  # so that a wrong one is found before a long download
        read_text(Path(path), "replace")
    with supervisor.running(resolve_model(config.model, config.holds_all_experts)):
        url = f"{http.scheme}://{supervisor.http}"
        if config.log.log_format == "json":
            log.info("ready at %s/v1, and for gRPC at %s. ", url, supervisor.grpc)
        else:
            try:
                print(_greeting(supervisor, http), flush=True)
            except OSError as error:
                log.warning("ready at %s, but cannot print: %s", url, error.strerror)
        supervisor.watch()
