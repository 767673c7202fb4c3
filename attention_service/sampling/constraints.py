"""Constrained output: which tokens a schema, regex or grammar allows next.

Each class here is the end of a socket to a process of grammar_worker.py, which lives as long as it.
"""

import socket
import threading
import time
from array import array
from collections import deque
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from weakref import WeakValueDictionary

from attention_service.sampling.refusals import TOO_LARGE, TOO_SLOW, refusal_for
from attention_service.text.tokenizer import Tokenizer
from moesplit.errors import InvalidRequest, Overloaded, Unavailable, UnenforceableConstraint
from moesplit.host.workers import OVERWHELMED, PATIENCE_S, Worker
from moesplit.text.json_grammar import JSON_WHITESPACE
from moesplit.v1 import inference_pb2 as pb

MAX_CONSTRAINT_BYTES = 8 << 20
MAX_GRAMMARS = 256
_KEPT_GRAMMARS = 16
_WORKER = Path(__file__).with_name("grammar_worker.py")
_LOST = "the process that enforces the constraint was lost; try again"


def _forked(parent: Connection) -> Connection:
    """It never waits. A parent that has died or frozen shows when the child is to answer."""
    try:
        ours, theirs = Pipe()
        requests = socket.fromfd(parent.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    except OSError as error:
        raise Overloaded(f"cannot enforce another constraint now: {error.strerror}") from None
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [theirs.fileno()])
    with theirs, requests, suppress(OSError):
        requests.sendmsg([b"."], [rights], socket.MSG_DONTWAIT)
    return ours


def _answer(channel: Connection, grammar: "Grammar", if_overwhelmed: str, wait_s: float) -> bytes:
    """Raises UnenforceableConstraint for what would happen again, and otherwise Unavailable."""
    answer: bytes | str | int | None = None
    with suppress(EOFError, OSError):
        answer = channel.recv() if channel.poll(wait_s) else None
    if isinstance(answer, bytes):
        return answer
    if isinstance(answer, str):
        raise refusal_for(grammar.form, grammar.text, answer)
    if answer in OVERWHELMED:
        raise refusal_for(grammar.form, grammar.text, if_overwhelmed)
    raise Unavailable(_LOST)


class Grammar:
    """For any thread."""

    def __init__(self, channel: Connection, form: str, text: str) -> None:
        self.channel = channel
        self.form = form
        self.first: bytes | None = None  # the tokens that can start it
        self.has_failed = False  # for no fault of its own, so the next request compiles it anew
        self.text = text
        self._refusal: str | None = None
        self._lock = threading.Lock()

    def compile(self) -> None:
        """It can take seconds, the first time. Raises MoesplitError."""
        with self._lock:
            if self.first is None and self._refusal is None and not self.has_failed:
                self._compile()
        if self._refusal:
            raise UnenforceableConstraint(self._refusal)
        if self.first is None:
            raise Unavailable(_LOST)

    @property
    def is_lost(self) -> bool:
        """A compiled one says nothing more, so anything to read is the end of its process."""
        return self.has_failed or (self.first is not None and self.channel.poll())

    def _compile(self) -> None:
        with suppress(OSError):
            self.channel.send((self.form, self.text, JSON_WHITESPACE))
        try:
            self.first = _answer(self.channel, self, TOO_LARGE, PATIENCE_S)
        except UnenforceableConstraint as error:
            self._refusal = str(error)
        except Unavailable:
            self.has_failed = True


class Constraint:
    """Where one sequence stands in its grammar. Once that is complete, only end tokens are left."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._channel = _forked(grammar.channel)
        self._bits = grammar.first
        self._give_up_at = 0.0

    def is_ready(self, deadline: float) -> bool:
        """Whether `allowed` has an answer, or an error, by then."""
        now = time.monotonic()
        if self._bits is not None or now >= self._give_up_at:
            return True
        return self._channel.poll(max(0, deadline - now))

    def allowed(self) -> bytes:
        """A bit for each token. Raises MoesplitError."""
        if self._bits is None:
            wait_s = max(0, self._give_up_at - time.monotonic())
            try:
                self._bits = _answer(self._channel, self._grammar, TOO_SLOW, wait_s)
            except Unavailable:
                self._grammar.has_failed = True
                raise
        return self._bits

    def accept(self, token: int) -> None:
        """The next answer is worked out while the next step runs."""
        self._bits = None
        self._give_up_at = time.monotonic() + PATIENCE_S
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
            raise InvalidRequest(f"a constraint can have at most {MAX_CONSTRAINT_BYTES >> 20} MiB")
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
        try:
            grammar.compile()
        except Unavailable:
            with self._lock:
                self._root = None  # it may be frozen. If not, it ends after its last grammar
            raise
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
