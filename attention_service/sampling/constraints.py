"""Constrained output: which tokens a schema, regex or grammar allows next.

Each class here is the end of a socket to a process of grammar_worker.py, which lives as long as it.
"""

import socket
import threading
from collections import deque
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from weakref import WeakValueDictionary

from attention_service.text.tokenizer import Tokenizer
from moesplit.errors import InvalidRequest, Overloaded, UnenforceableConstraint
from moesplit.host.workers import Worker
from moesplit.text.json_grammar import JSON_WHITESPACE
from moesplit.v1 import inference_pb2 as pb

MAX_CONSTRAINT_BYTES = 256 << 10
MAX_GRAMMARS = 256
_KEPT_GRAMMARS = 16
_PATIENCE_S = 60  # beyond the workers' own limits, which count only their CPU time
_WORKER = Path(__file__).with_name("grammar_worker.py")
_SCHEMA_FAILURE = "failed to compile JSON schema: "
_REMEDIES = {
    "NoExtension": "no text can complete it",
    "oneOf constraints are not": "the cases of a oneOf may overlap; use anyOf",
}


def _forked(parent: Connection) -> Connection:
    ours, theirs = Pipe()
    requests = socket.fromfd(parent.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    with theirs, requests, suppress(OSError):  # a failure shows when it is to answer
        socket.send_fds(requests, [b"."], [theirs.fileno()])
    return ours


def _answer(channel: Connection, form: str, if_silent: str) -> bytes:
    answer: bytes | str = if_silent
    with suppress(EOFError, OSError):
        answer = channel.recv() if channel.poll(_PATIENCE_S) else if_silent
    if isinstance(answer, bytes):
        return answer
    is_schema = form == "json_schema" or _SCHEMA_FAILURE in answer
    lines = answer.splitlines()[: 1 if is_schema else 4]
    form = "json_schema" if is_schema else form
    reason = " ".join(line[:300].strip() for line in lines).removesuffix(" <non-verbose/>")
    reason = reason.partition(_SCHEMA_FAILURE)[2] or reason
    reason = next((text for start, text in _REMEDIES.items() if reason.startswith(start)), reason)
    raise UnenforceableConstraint(f"this {form} cannot be enforced: {reason}")


class Grammar:
    """For any thread."""

    def __init__(self, channel: Connection, form: str, text: str) -> None:
        self.channel = channel
        self.form = form
        self._text = text
        self.first: bytes | None = None  # the tokens that can start it
        self.refusal: str | None = None
        self._lock = threading.Lock()

    def compile(self) -> None:
        """It can take seconds, the first time. Raises InvalidRequest."""
        with self._lock:
            if self.first is None and self.refusal is None:
                with suppress(OSError):
                    self.channel.send((self.form, self._text, JSON_WHITESPACE))
                try:
                    self.first = _answer(
                        self.channel, self.form, "it is too large, or nested too deeply"
                    )
                except UnenforceableConstraint as error:
                    self.refusal = str(error)
        if self.refusal:
            raise UnenforceableConstraint(self.refusal)

    @property
    def is_lost(self) -> bool:
        """A compiled one says nothing more, so anything to read is the end of its process."""
        return self.first is not None and self.channel.poll()


class Constraint:
    """Where one sequence stands in its grammar. Once that is complete, only end tokens are left."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._channel = _forked(grammar.channel)
        self._bits = grammar.first

    def allowed(self) -> bytes:
        """A bit for each token. Raises InvalidRequest."""
        if self._bits is None:
            self._bits = _answer(self._channel, self._grammar.form, "one token takes it too long")
        return self._bits

    def accept(self, token: int) -> None:
        """The next answer is worked out while the next step runs."""
        self._bits = None
        with suppress(OSError):
            self._channel.send(token)


class Grammars:
    """For any thread. The first process starts with the first constraint."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._root: Worker | None = None
        self._known: WeakValueDictionary[tuple[str, str], Grammar] = WeakValueDictionary()
        self._recent: deque[Grammar] = deque(maxlen=_KEPT_GRAMMARS)

    def compiled(self, wanted: pb.Constraint) -> Grammar:
        """Raises MoesplitError."""
        if wanted.ByteSize() > MAX_CONSTRAINT_BYTES:
            raise InvalidRequest(f"a constraint can have at most {MAX_CONSTRAINT_BYTES >> 10} KiB")
        if not self._tokenizer.end_ids:
            raise InvalidRequest("this model has no end token, so its output cannot be constrained")
        form = wanted.WhichOneof("kind") or ""
        key = (
            ("json_schema", '{"type": "object"}')
            if wanted.json_object
            else (form, getattr(wanted, form))
        )
        with self._lock:
            grammar = self._known.get(key)
            if grammar is None or grammar.is_lost:
                if len(self._known) >= MAX_GRAMMARS:
                    raise Overloaded(f"{MAX_GRAMMARS} different constraints are in use already")
                grammar = self._known[key] = Grammar(_forked(self._running_root()), *key)
            if grammar not in self._recent:
                self._recent.append(grammar)
        grammar.compile()
        return grammar

    def _running_root(self) -> Connection:
        if self._root is None or self._root.has_ended():
            tokenizer = self._tokenizer
            self._root = Worker(_WORKER)
            tokens = [tokenizer.spelling(token) for token in range(len(tokenizer))]
            specials = sorted({*tokenizer.control_ids.values(), *tokenizer.end_ids})
            with suppress(OSError):
                self._root.channel.send((tokens, specials, sorted(tokenizer.end_ids)))
        return self._root.channel
