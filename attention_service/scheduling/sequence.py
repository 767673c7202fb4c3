"""One run of tokens, as the scheduler sees it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from attention_service.batch import LOOKBACK, Chunk
from attention_service.scheduling.drafts import NGRAM, Drafter
from attention_service.scheduling.pages import Page
from attention_service.scheduling.sequence_images import SequenceImage
from attention_service.scheduling.states import State


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    token_ids: list[int]  # the prompt, then what has been generated
    last_length: int  # it ends with this many, at the latest
    salt: str = ""  # only sequences with the same one share pages
    # The first position whose logits have yet to be given. By default, only the last one's are.
    wants_from: int | None = None
    drafter: Drafter | None = None
    request: int | None = None  # the same for the choices of one request
    message_starts: list[int] = field(default_factory=list)
    tenant: str = ""
    images: list[SequenceImage] = field(default_factory=list)

    arrival: int = 0
    computed: int = 0  # how many of its tokens are in its pages
    cached: int | None = None  # how many were there when it first ran
    pages: list[Page] = field(default_factory=list)
    page_ids: list[int] = field(default_factory=list)  # the same, ready for a step's table
    draft_source: str = NGRAM  # of the guesses in the running step
    is_blocked: bool = False  # it keeps its place, but is left out of the steps
    was_dropped: bool = False  # it has lost a step to others' cancellations
    # While it waits: a running sequence with the same start, and how long that start is.
    leader: "tuple[Sequence, int] | None" = None

    forks: set[int] = field(default_factory=set)  # where others are likely to go on from it
    is_restoring: bool = False  # its pages are being read from disk
    failed_restores: int = 0

    # Only with window pages.
    windows: range = range(0)  # which of its pages it holds those for
    window_ids: list[int] = field(default_factory=list)  # like page_ids, with 0 for the others

    # Only with recurrent layers.
    state: State | None = None  # after the computed tokens
    snapshot: State | None = None  # the last that it has passed
    is_behind: bool = False  # its state lacks the right part of its last draft
    saves: list[State] = field(default_factory=list)  # what the running step writes

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def party(self) -> Hashable:
        """Parties share the running places evenly."""
        return self.tenant or self.request or self

    @property
    def can_run(self) -> bool:
        return not (self.is_blocked or self.is_restoring)

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1 or self.is_behind

    @property
    def first_output(self) -> int:
        return len(self.token_ids) - 1 if self.wants_from is None else self.wants_from

    def chunk(self, token_ids: list[int], outputs: int, passed: list[int] | None = None) -> Chunk:
        """The next that it computes, or the one that would follow the tokens `passed`."""
        before = self.token_ids[max(0, self.computed - LOOKBACK) : self.computed] + (passed or [])
        return Chunk(
            self._shown(token_ids),
            self.computed + len(passed or ()),
            self.page_ids,
            outputs,
            window_pages=self.window_ids,
            preceding=self._shown(before),
            images=self.images,
        )

    def _shown(self, token_ids: list[int]) -> list[int]:
        if not self.images:
            return token_ids
        return [self.images[0].placeholder if token < 0 else token for token in token_ids]


Step: TypeAlias = list[tuple[Sequence, Chunk]]
