"""A script that runs llguidance, so that a grammar which crashes or hangs it costs only a process.

llguidance recurses without a limit, and takes minutes over some grammars. So the first process
holds the vocabulary, and forks one for each grammar, which in turn forks one for each sequence. A
process forks when it is sent a socket, on which the child talks. It ends when its own one closes.
"""

import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from types import SimpleNamespace
from typing import NoReturn, TypeAlias

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

COMPILE_S = 5  # of CPU time
TOKEN_S = 1
_REAP_S = 0.2
_MEMORY_BYTES = 2 << 30
# Looking ahead for text that leaves no choice never ends in some grammars, and needs the tokenizer.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'

# A bit for each allowed token, or why there are none. Or the exit status of the process that was to
# answer, which its parent sends in its place.
Answer: TypeAlias = bytes | str | int


def _lark(form: str, text: str, whitespace: str) -> str:
    if form != "json_schema":
        grammar = grammar_from("regex" if form == "regex" else "grammar", text)
        with suppress(ValueError):  # it may have wrapped the Lark in JSON
            grammar = json.loads(grammar)["grammars"][0]["lark_grammar"]
        return grammar
    schema = json.loads(text)
    if isinstance(schema, dict | bool) and schema is not False:
        schema = {} if schema is True else schema
        schema["x-guidance"] = {"whitespace_pattern": whitespace, **schema.get("x-guidance", {})}
    return f"start: %json {json.dumps(schema)}"


def _allowed(matcher: LLMatcher) -> Answer:
    bits = matcher.compute_bitmask()
    return matcher.get_error() or "; ".join(matcher.get_grammar_warnings()) or bits


def _report_ends(children: dict[int, Connection]) -> None:
    while children:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        with children.pop(pid) as channel, suppress(OSError):
            channel.send(os.waitstatus_to_exitcode(status))


def _run_child(serve: Callable[[Connection], None], channel: Connection) -> NoReturn:
    status = 1
    try:
        with suppress(EOFError, OSError):
            serve(channel)
        status = 0
    finally:
        os._exit(status)


def _fork_on_request(channel: Connection, serve: Callable[[Connection], None]) -> None:
    children: dict[int, Connection] = {}
    requests = socket.socket(fileno=os.dup(channel.fileno()))
    listening = [requests]
    while listening or children:
        _report_ends(children)
        if not wait(listening, _REAP_S if children or not listening else None):
            continue
        descriptors = socket.recv_fds(requests, 1, 1)[1]
        if not descriptors:
            listening.clear()
            continue
        own = Connection(descriptors[0])
        try:
            pid = os.fork()
        except OSError:
            own.close()
            continue
        if not pid:
            requests.close()
            for inherited in (channel, *children.values()):
                inherited.close()
            _run_child(serve, own)
        children[pid] = own


def _serve_grammar(vocabulary: LLTokenizer, channel: Connection) -> None:
    form, text, whitespace = channel.recv()
    signal.setitimer(signal.ITIMER_PROF, COMPILE_S)  # whose signal ends the process
    try:
        grammar = _lark(form, text, whitespace) + _NO_FORCING
        limits = LLParserLimits(verbose_errors=False)
    except (ValueError, TypeError, RecursionError) as error:
        channel.send(str(error))
        return
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    first = _allowed(matcher)
    signal.setitimer(signal.ITIMER_PROF, 0)
    channel.send(first)
    _fork_on_request(channel, partial(_serve_sequence, matcher))


def _serve_sequence(matcher: LLMatcher, channel: Connection) -> None:
    while True:
        token = channel.recv()
        signal.setitimer(signal.ITIMER_PROF, TOKEN_S)
        matcher.consume_token(token)
        channel.send(_allowed(matcher))


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return []  # only forcing tokenises


def _main() -> None:
    for limit, value in ((resource.RLIMIT_AS, _MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (value, value))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # requests may still be draining
    channel = Connection(sys.stdin.fileno())
    tokens, specials, ends = channel.recv()
    outline = _Vocabulary(
        tokens=tokens, special_token_ids=specials, eos_token_id=ends[0], bos_token_id=None
    )
    vocabulary = LLTokenizer(TokenizerWrapper(outline), eos_token=ends)
    del tokens, outline
    _fork_on_request(channel, partial(_serve_grammar, vocabulary))


if __name__ == "__main__":
    _main()
