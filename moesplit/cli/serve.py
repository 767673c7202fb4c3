"""`moesplit serve`."""

import json
import logging
import shlex
import sys
from pathlib import Path

from moesplit.cli.supervisor import Supervisor
from moesplit.config.services import ServeConfig
from moesplit.config.tools import ChatConfig
from moesplit.hub.resolve import resolve_model
from moesplit.text.text_files import read_text

log = logging.getLogger(__name__)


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
        f"  {chat} chat{f' --url {url}' * (url != ChatConfig().url)}\n"
    )


def run(config: ServeConfig) -> None:
    supervisor = Supervisor(config)
    if config.http.chat_template:  # so that a wrong path is found before a long download
        read_text(Path(config.http.chat_template))
    with supervisor.running(resolve_model(config.model, config.holds_all_experts)):
        try:
            print(_greeting(supervisor, has_key=bool(config.http.api_key)), flush=True)
        except OSError as error:
            log.warning("ready at http://%s, but cannot print: %s", supervisor.http, error.strerror)
        supervisor.watch()
