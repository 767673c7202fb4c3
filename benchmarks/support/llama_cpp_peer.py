"""Times llama.cpp as a library. It runs as a script, in any Python that has llama-cpp-python.

    llama_cpp_peer.py MODEL THREADS '{"decode": {"prompt_tokens": 16, "steps": 64, "sequences": 1}}'

It prints tokens per second by case, as JSON.
"""

import json
import random
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

_STEP_TOKENS = 512
_CONTEXT_TOKENS = 4608
_MOST_SEQUENCES = 32
_WARM_UP_TOKENS = 128


class Token(NamedTuple):
    id: int
    position: int
    sequence: int = 0
    wants_logits: bool = True


class LlamaCpp:
    def __init__(self, path: str, threads: int, flash_attention: bool = True) -> None:
        self._lib = lib = import_module("llama_cpp")
        self._silence = lib.llama_log_callback(lambda *_: None)  # native code keeps only a pointer
        lib.llama_log_set(self._silence, None)
        lib.llama_backend_init()
        model = lib.llama_model_load_from_file(path.encode(), lib.llama_model_default_params())
        if not model:
            raise SystemExit(f"llama.cpp refuses {path}")
        self.vocabulary_size: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

        options = lib.llama_context_default_params()
        options.n_ctx = _CONTEXT_TOKENS
        options.n_seq_max = _MOST_SEQUENCES
        options.kv_unified = True  # or each sequence would get only its share of the context
        options.n_batch = options.n_ubatch = _STEP_TOKENS
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash_attention)
        self._context = lib.llama_init_from_model(model, options)
        self._batch = lib.llama_batch_init(_STEP_TOKENS, 0, 1)

    def forget(self) -> None:
        self._lib.llama_memory_clear(self._lib.llama_get_memory(self._context), True)

    def run(self, tokens: Sequence[Token]) -> None:
        batch = self._batch
        for first in range(0, len(tokens), _STEP_TOKENS):
            step = tokens[first : first + _STEP_TOKENS]
            batch.n_tokens = len(step)
            for row, token in enumerate(step):
                batch.token[row] = token.id
                batch.pos[row] = token.position
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = token.sequence
                batch.logits[row] = token.wants_logits
            if self._lib.llama_decode(self._context, batch):
                raise SystemExit("a step of llama.cpp failed")


def tokens_per_second(engine: LlamaCpp, prompt_tokens: int, steps: int, sequences: int) -> float:
    """Of the prompts if there are no steps. Random tokens route as widely as real text does."""

    def token_at(position: int, sequence: int) -> Token:
        wants_logits = position >= prompt_tokens - 1
        return Token(random.randrange(engine.vocabulary_size), position, sequence, wants_logits)

    prompts = [token_at(at, each) for each in range(sequences) for at in range(prompt_tokens)]
    engine.forget()
    started_at = time.perf_counter()
    engine.run(prompts)
    if not steps:
        return len(prompts) / (time.perf_counter() - started_at)

    started_at = time.perf_counter()
    for position in range(prompt_tokens, prompt_tokens + steps):
        engine.run([token_at(position, each) for each in range(sequences)])
    return steps * sequences / (time.perf_counter() - started_at)


def main() -> None:
    path, threads, cases = sys.argv[1:]
    engine = LlamaCpp(path, int(threads))
    tokens_per_second(engine, _WARM_UP_TOKENS, steps=0, sequences=1)
    speeds = {name: tokens_per_second(engine, **case) for name, case in json.loads(cases).items()}
    print(json.dumps(speeds))


if __name__ == "__main__":
    main()
