"""Encodes long text slice by slice, so that it takes little memory and others get their turns.

The `tokenizers` library needs about 100 bytes for each byte that it is given.
"""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from attention_service.text.subwords import Subwords
from moesplit.errors import InvalidRequest

SHORT_CHARACTERS = 1 << 12  # quicker to encode than to hand to another thread
SLICE_CHARACTERS = 1 << 14
MAX_RUN_CHARACTERS = 4 << 20

# Each thread keeps the memory that it has once needed, so few of them do this work.
_SLICES = ThreadPoolExecutor(2, "tokenizer")
_LONG_RUNS = ThreadPoolExecutor(1, "tokenizer")


def _next_cut(word_end: re.Pattern[str] | None, text: str, earliest: int) -> int:
    for start in range(earliest, len(text), SLICE_CHARACTERS):
        found = word_end and word_end.search(text, start, start + SLICE_CHARACTERS + 1)
        if found:
            return found.end()
    return len(text)


def encode_slices(subwords: Subwords, text: str, check: Callable[[], None]) -> Iterator[list[int]]:
    """The ids are those of the text encoded whole. `check` may raise, to stop before a slice."""

    def encode(part: str) -> list[int]:
        check()
        # The batch call is the one that releases the GIL.
        [encoding] = subwords.encoder.encode_batch_fast([part], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    start = 0
    while start < len(text):
        end = _next_cut(subwords.word_end, text, start + SLICE_CHARACTERS)
        size = end - start
        if size > MAX_RUN_CHARACTERS:
            raise InvalidRequest(
                f"a text can have at most {MAX_RUN_CHARACTERS} characters without a word's end"
            )
        if size <= SHORT_CHARACTERS:
            yield encode(text[start:end])
        else:
            threads = _SLICES if size <= 4 * SLICE_CHARACTERS else _LONG_RUNS
            yield threads.submit(encode, text[start:end]).result()
        start = end
