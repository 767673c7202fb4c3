"""A script that compiles the grammar on its input, so that a crash or a hang costs only itself.

llguidance recurses without a limit, and takes minutes over some large grammars.
"""

import json
import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from

_MEMORY_BYTES, _CPU_S = 2 << 30, 30
_STACK_BYTES = 1 << 20  # well under that of any thread that will compile it in earnest


class _Outline:
    """The model's special tokens, which a grammar can name, and single bytes for the rest."""

    def __init__(self, size: int, specials: dict[str, str]) -> None:
        self.special_token_ids = list(map(int, specials))
        self.eos_token_id, self.bos_token_id = self.special_token_ids[0], None
        self.tokens = [b""] * size + [bytes([byte]) for byte in range(256)]
        for token, spelling in specials.items():
            self.tokens[int(token)] = spelling.encode()

    def __call__(self, text: bytes) -> list[int]:
        return [len(self.tokens) - 256 + byte for byte in text]


def _compile() -> None:
    form, text, size, specials = json.load(sys.stdin)
    with suppress(ValueError, RecursionError):  # whoever compiles it in earnest reports these
        vocabulary = LLTokenizer(TokenizerWrapper(_Outline(size, specials)), slices=[])
        LLMatcher(vocabulary, grammar_from(form, text), log_level=0).compute_bitmask()


if __name__ == "__main__":
    for limit, value in (("AS", _MEMORY_BYTES), ("CPU", _CPU_S), ("CORE", 0)):
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (value, value))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()
