"""Constrained output with llguidance: which tokens a schema, regex or grammar allows next."""

import json
import subprocess
import sys
import threading
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal, TypeAlias

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

from attention_service.tokenizer import Tokenizer
from moesplit.errors import InvalidRequest
from moesplit.v1 import inference_pb2 as pb

MAX_CONSTRAINT_BYTES = 256 << 10
_TRIAL_S, _TRIALS_AT_ONCE = 5, 2
_TRIAL = Path(__file__).with_name("grammar_trial.py")
_LIMITS = LLParserLimits(verbose_errors=False)
# Enough for indented JSON, while a model that has lost its way cannot write blanks for ever.
_WHITESPACE = r"[ \t\r\n]{1,64}"

_Form: TypeAlias = Literal["json_schema", "regex", "grammar"]


def _reason(error: object) -> str:
    return " ".join(line[:300].strip() for line in str(error).splitlines()[:4]).removesuffix(
        " <non-verbose/>"
    )


class Constraint:
    """Where one sequence stands in its grammar. Once that is complete, only end tokens are left."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token."""
        bits = self._matcher.compute_bitmask()
        if not self._matcher.is_error():
            return bits
        if (reason := _reason(self._matcher.get_error())).startswith("NoExtension"):
            reason = "no text can complete it"
        raise InvalidRequest(f"the constraint cannot be enforced: {reason}")

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows in the next `allowed`


def _special_ids(tokenizer: Tokenizer) -> list[int]:
    return sorted({*tokenizer.control_ids.values(), *tokenizer.end_ids})


class _Vocabulary:
    """The tokenizer, in the shape that llguidance takes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.spelling(token) for token in range(len(tokenizer))]
        self.special_token_ids = _special_ids(tokenizer)
        self.eos_token_id, self.bos_token_id = min(tokenizer.end_ids), tokenizer.bos_id

    def __call__(self, text: bytes) -> list[int]:
        """Where the grammar leaves no choice of text, this decides its tokens."""
        ids = self._tokenizer.encode_continuation(text.decode())
        if b"".join(self.tokens[token] for token in ids) == text:
            return ids
        # Normalisation has changed it, so it is spelled byte by byte.
        return [self.tokens.index(bytes([byte])) for byte in text]


class Constraints:
    """For any thread. Compiling can take seconds."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._building, self._trials = threading.Lock(), threading.Semaphore(_TRIALS_AT_ONCE)
        self._compiled = lru_cache(32)(self._compile)

    def start(self, wanted: pb.Constraint) -> Constraint:
        """Raises InvalidRequest."""
        if wanted.ByteSize() > MAX_CONSTRAINT_BYTES:
            raise InvalidRequest(f"a constraint can have at most {MAX_CONSTRAINT_BYTES >> 10} KiB")
        if not self._tokenizer.end_ids:
            raise InvalidRequest("this model has no end token, so its output cannot be constrained")
        if (form := wanted.WhichOneof("kind")) == "json_object":
            return self._compiled("json_schema", '{"type": "object"}').copy()
        return self._compiled(form, getattr(wanted, form or "")).copy()

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_Vocabulary(self._tokenizer))
        return LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.end_ids))

    def _compile(self, form: _Form, text: str) -> Constraint:
        def refusal(reason: object) -> InvalidRequest:
            return InvalidRequest(f"this {form} cannot be enforced: {_reason(reason)}")

        tokenizer, command = self._tokenizer, [sys.executable, "-P", str(_TRIAL)]
        specials = {token: tokenizer.decode([token]) for token in _special_ids(tokenizer)}
        trial = json.dumps([form, text, len(tokenizer), specials]).encode()
        try:
            with self._trials:
                subprocess.run(
                    command, input=trial, capture_output=True, timeout=_TRIAL_S, check=True
                )
        except subprocess.TimeoutExpired:
            raise refusal(f"it takes more than {_TRIAL_S} s to compile") from None
        except subprocess.CalledProcessError:
            raise refusal("it is too large, or nested too deeply") from None
        try:
            if form == "json_schema":
                grammar = LLMatcher.grammar_from_json_schema(
                    text, {"whitespace_pattern": _WHITESPACE}
                )
            else:
                grammar = grammar_from(form, text)
        except (ValueError, RecursionError) as error:
            raise refusal(error) from None
        with self._building:
            vocabulary = self._vocabulary
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
        if problems := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise refusal(problems)
        constraint = Constraint(matcher)
        constraint.copy().allowed()
        return constraint
