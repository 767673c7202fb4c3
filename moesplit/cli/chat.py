"""`moesplit chat`: a streaming chat in the terminal, through the gateway."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress

import httpx

from moesplit.config.tools import ChatConfig
from moesplit.errors import InvalidRequest, MoesplitError
from moesplit.host.process import printable

_HELP = "Ctrl-C stops an answer, /new forgets the conversation, and Ctrl-D or /exit leaves."


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    if response.status_code == 401:
        fault = "another" if "Authorization" in response.request.headers else "an"
        raise MoesplitError(f"the server wants {fault} API key; give --api-key or MOESPLIT_API_KEY")
    try:
        message = json.loads(response.read())["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered with status {response.status_code}"
    raise (InvalidRequest if response.status_code == 400 else MoesplitError)(message)


def _answer(client: httpx.Client, body: dict[str, object]) -> Iterator[str]:
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        _check(response)
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise MoesplitError(chunk["error"]["message"])
                yield chunk["choices"][0]["delta"].get("content") or ""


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


def _converse(client: httpx.Client, system: str | None, temperature: float) -> None:
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    for line in _lines():
        if line == "/new":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        answer = ""
        try:
            body = {"messages": messages, "temperature": temperature, "stream": True}
            with suppress(KeyboardInterrupt):
                for text in _answer(client, body):
                    answer += text
                    print(printable(text), end="", flush=True)
            print()
            history = [*messages, {"role": "assistant", "content": answer}]
        except (MoesplitError, httpx.HTTPError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\nerror: {printable(str(error))}", file=sys.stderr)  # the conversation is kept


def run(config: ChatConfig) -> None:
    url = config.url if "://" in config.url else f"http://{config.url}"
    url = url.rstrip("/").removesuffix("/v1")
    headers = {b"Authorization": f"Bearer {config.api_key}".encode()} if config.api_key else {}
    timeout = httpx.Timeout(10, read=None)  # a long prompt is silent for as long as it takes
    try:
        with httpx.Client(
            base_url=url, headers=headers, timeout=timeout, trust_env=False
        ) as client:
            models = client.get("/v1/models", timeout=10)
            _check(models)
            if sys.stdin.isatty():
                print(f"Chatting with {printable(models.json()['data'][0]['id'])}. {_HELP}")
            _converse(client, config.system, config.temperature)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise MoesplitError(
            f"cannot reach {url}: {error}; start `moesplit serve`, or give --url"
        ) from None
