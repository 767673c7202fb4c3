"""`moesplit chat`: a streaming chat in the terminal, through the gateway."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from moesplit.cli.gateway_client import check, gateway_client
from moesplit.config.tools import ChatConfig
from moesplit.errors import MoesplitError
from moesplit.host.process import printable

_HELP = "Ctrl-C stops an answer, /new forgets the conversation, and Ctrl-D or /exit leaves."


def _chunks(client: httpx.Client, body: dict[str, object]) -> Iterator[dict[str, Any]]:
    timeout = httpx.Timeout(10, read=None)  # a long prompt is silent for as long as it takes
    with client.stream("POST", "/v1/chat/completions", json=body, timeout=timeout) as response:
        for line in check(response).iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise MoesplitError(chunk["error"]["message"])
                yield chunk


def _answer(client: httpx.Client, config: ChatConfig, messages: list[dict[str, str]]) -> str:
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


def _converse(client: httpx.Client, config: ChatConfig, opening: list[dict[str, str]]) -> None:
    history = opening
    for line in _lines():
        if line == "/new":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            history = [
                *messages,
                {"role": "assistant", "content": _answer(client, config, messages)},
            ]
        except (MoesplitError, httpx.HTTPError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\nerror: {printable(str(error))}", file=sys.stderr)  # the conversation is kept


def run(config: ChatConfig) -> None:
    opening = [{"role": "system", "content": config.system}] if config.system else []
    with gateway_client(config.url, config.access) as client:
        names = [model["id"] for model in check(client.get("/v1/models")).json()["data"]]
        if len(names) > 1 and config.model not in names:
            raise MoesplitError(f"give --model, with one of {', '.join(names)}")
        if config.question:
            question = {"role": "user", "content": _with_piped_text(config.question)}
            _answer(client, config, [*opening, question])
            return
        if sys.stdin.isatty():
            name = str(config.model) if len(names) > 1 else names[0]
            print(f"Chatting with {printable(name)}. {_HELP}")
        _converse(client, config, opening)
