"""`moesplit chat`: a streaming chat in the terminal, through the gateway."""

import json
import shlex
import sys
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import httpx

from moesplit.cli.gateway_client import check, gateway_client
from moesplit.config.tools import ChatConfig
from moesplit.errors import MoesplitError
from moesplit.host.process import printable
from moesplit.wire.request_limits import MAX_IMAGE_BYTES

_HELP = (
    "Ctrl-C stops an answer, /image FILE adds an image to the next message, "
    "/new forgets the conversation, and Ctrl-D or /exit leaves."
)

Json: TypeAlias = dict[str, Any]


def _image_part(name: str) -> Json:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    path = Path(name).expanduser()
    if not path.exists():
        with suppress(ValueError):
            path = Path(" ".join(shlex.split(name))).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise MoesplitError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise MoesplitError(f"{path} has more than {MAX_IMAGE_BYTES >> 20} MiB")
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{b64encode(data).decode()}"}}


def _question(text: str, images: list[Json]) -> Json:
    content = [*images, {"type": "text", "text": text}] if images else text
    return {"role": "user", "content": content}


def _chunks(client: httpx.Client, body: dict[str, object]) -> Iterator[dict[str, Any]]:
    timeout = httpx.Timeout(10, read=None)  # a long prompt is silent for as long as it takes
    with client.stream("POST", "/v1/chat/completions", json=body, timeout=timeout) as response:
        for line in check(response).iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise MoesplitError(chunk["error"]["message"])
                yield chunk


def _answer(client: httpx.Client, config: ChatConfig, messages: list[Json]) -> str:
    """Prints it as it comes, until it ends or Ctrl-C is pressed."""
    options = {"model": config.model, "temperature": config.temperature, "stream": True}
    answer = ""
    timings = None
    try:
        for chunk in _chunks(client, {"messages": messages, **options}):
            text = chunk["choices"][0]["delta"].get("content") or ""
            answer += text
            timings = chunk.get("timings")
            print(printable(text), end="", flush=True)
    except KeyboardInterrupt:
        if config.question:
            raise
    print(flush=True)
    if timings:
        speed = f"{timings['predicted_per_second']:.1f} tokens/s"
        print(f"[{timings['predicted_n']} tokens, {speed}]", file=sys.stderr)
    return answer


def _with_piped_text(question: str) -> str:
    piped = b"" if not sys.stdin or sys.stdin.isatty() else sys.stdin.buffer.read()
    text = piped.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip("\n")
    return "\n\n".join(filter(None, [text, question.encode(errors="replace").decode()]))


def _read_line(interactive: bool) -> str:
    try:
        return input("\n> " if interactive else "").strip()
    except KeyboardInterrupt:
        if not interactive:
            raise
        print("\n(Ctrl-D or /exit leaves)")
        return ""


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # gives input() its editing keys

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    with suppress(EOFError):
        while (line := _read_line(interactive)) != "/exit":
            if line == "/help":
                print(_HELP)
            elif line:
                yield line.encode(errors="replace").decode()


def _converse(
    client: httpx.Client, config: ChatConfig, opening: list[Json], images: list[Json]
) -> None:
    history = opening
    for line in _lines():
        try:
            if line == "/new":
                history = opening
                images = []
            elif line == "/image":
                raise MoesplitError("name a file after /image")
            elif line.split()[0] == "/image":
                images = [*images, _image_part(line.removeprefix("/image").strip())]
            else:
                messages = [*history, _question(line, images)]
                images = []
                answer = _answer(client, config, messages)
                history = [*messages, {"role": "assistant", "content": answer}]
        except (MoesplitError, httpx.HTTPError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\nerror: {printable(str(error))}", file=sys.stderr)  # the conversation is kept


def run(config: ChatConfig) -> None:
    opening = [{"role": "system", "content": config.system}] if config.system else []
    images = [_image_part(config.image)] if config.image else []
    with gateway_client(config.url, config.access) as client:
        names = [model["id"] for model in check(client.get("/v1/models")).json()["data"]]
        if len(names) > 1 and config.model not in names:
            raise MoesplitError(f"give --model, with one of {', '.join(names)}")
        if config.question:
            question = _question(_with_piped_text(config.question), images)
            _answer(client, config, [*opening, question])
            return
        if sys.stdin.isatty():
            name = str(config.model) if len(names) > 1 else names[0]
            print(f"Chatting with {printable(name)}. {_HELP}")
        _converse(client, config, opening, images)
