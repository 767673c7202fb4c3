"""Continuous batching: decides which tokens go into each step, and which pages they use."""

from bisect import insort
from collections import Counter
from collections.abc import Hashable
from itertools import count
from operator import attrgetter

from attention_service.batch import Chunk, Limits
from attention_service.scheduling.block_drafts import BlockDrafter
from attention_service.scheduling.costs import Costs, Pacer, work_of
from attention_service.scheduling.disk_prefixes import DiskPrefixes
from attention_service.scheduling.disk_threads import Restore
from attention_service.scheduling.drafting import Drafting
from attention_service.scheduling.fairness import in_turns, is_owed
from attention_service.scheduling.pages import Match, PagePool, common_length
from attention_service.scheduling.sequence import Sequence, Step
from attention_service.scheduling.sequence_images import chunk_end, ready_until
from attention_service.scheduling.snapshots import Snapshots, max_running
from attention_service.scheduling.states import StatePool
from attention_service.scheduling.windows import WindowPool
from moesplit._kernels import PAGE_TOKENS

_ARRIVAL = attrgetter("arrival")
_RESTORE_ATTEMPTS = 8
_LEAST_FORK = 16  # tokens that were matched in vain


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Scheduler:
    """Admits from the party that runs least, in order of arrival. None may outgrow the cache.

    When pages run out, the party that runs most gives up its newest, so some always advance. That
    resumes later from whatever the prefix cache has kept. A prompt's pages are promised when it is
    admitted, but taken chunk by chunk, so that a cancelled one evicts no more than it has used.
    """

    def __init__(
        self,
        limits: Limits,
        pool: PagePool,
        costs: Costs,
        step_s: float,
        windows: WindowPool | None = None,
        disk: DiskPrefixes | None = None,
        block: BlockDrafter | None = None,
    ) -> None:
        """`step_s` is how long a step with prompts should take while other sequences decode."""
        self.pool = pool
        self.windows = windows
        self.disk = disk
        self.drafting = Drafting(costs, block)
        self._limits = limits
        self.states = StatePool(limits.states)
        self._snapshots = Snapshots(self.states) if limits.states else None
        self._max_running = max_running(limits)
        self.preemptions = self.cached_tokens = 0
        self._pacer = Pacer(step_s, min(costs.least_chunk, limits.step_tokens), costs.streams)
        self._arrivals = count()
        self._running: list[Sequence] = []  # both in order of arrival
        self._waiting: list[Sequence] = []
        self.failed_encodings: list[tuple[Sequence, Exception]] = []  # for the engine to take
        self._restores: dict[Sequence, Restore] = {}
        if windows:
            pool.on_forget = windows.forget
        if disk and self._snapshots:
            self._snapshots.on_record = disk.save_state

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Also while a step runs."""
        queue = self._running if sequence.pages else self._waiting
        queue.remove(sequence)
        self._release(sequence)

    def next_step(self) -> Step:
        """The step can be dropped at any point. Nothing counts as computed until `advance`."""
        for sequence in self._running:
            if self._snapshots:
                self._snapshots.discard(sequence)
            if self.windows and not sequence.is_restoring:
                self.windows.slide(sequence, sequence.computed)
        self._finish_restores()
        step = self._next_chunks()
        return self._snapshots.assign(step) if self._snapshots else step

    def _next_chunks(self) -> Step:
        self._preempt()
        self._admit()
        decoding = self._decoding()
        prefilling = self._prefilling()
        for sequence in decoding:
            self._cover(sequence, len(sequence.token_ids))
        room = self._limits.step_tokens - sum(s.pending for s in decoding)
        outputs = self._limits.outputs - len(decoding)
        if not prefilling:
            return self.drafting.step(decoding, min(room, outputs), self._reach, self.states)
        most = room
        if decoding:
            work = sum(work_of(s.computed, s.pending) for s in decoding)
            deepest = max(s.computed for s in prefilling)
            room = min(room, self._pacer.prompt_tokens(work, deepest))
        step = [(s, s.chunk(s.token_ids[s.computed :], 1)) for s in decoding]
        return step + self._prompt_chunks(prefilling, room, most, outputs)

    def _preempt(self) -> None:
        """Sends sequences back to wait, until the others have the pages they need."""
        while self._promised() > self.pool.available or not self._have_windows(self._running):
            self._preempt_one(Counter(s.party for s in self._running))

    def _preempt_one(self, shares: Counter[Hashable]) -> Sequence:
        victim = max(reversed(self._running), key=lambda sequence: shares[sequence.party])
        self._send_back(victim)
        self.preemptions += 1
        shares[victim.party] -= 1
        return victim

    def _have_windows(self, sequences: list[Sequence]) -> bool:
        return not self.windows or self.windows.has_room(sequences)

    def _send_back(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._release(sequence)
        insort(self._waiting, sequence, key=_ARRIVAL)

    def _decoding(self) -> list[Sequence]:
        decoding = [s for s in self._running if s.can_run and s.is_decoding]
        if sum(s.pending for s in decoding) <= self._limits.step_tokens:
            return decoding
        for sequence in decoding:
            sequence.is_behind = False  # it catches up as a prompt would
        return [s for s in decoding if s.is_decoding]

    def _prefilling(self) -> dict[Sequence, int]:
        """With how many of its tokens each could run."""
        ready = {}
        for sequence in self._running:
            if sequence.can_run and not sequence.is_decoding:
                start = sequence.computed
                wanted = min(len(sequence.token_ids), start + 2 * self._limits.step_tokens)
                try:
                    end = ready_until(sequence.images, start, wanted)
                except Exception as error:
                    self.failed_encodings.append((sequence, error))
                    continue
                if end > start:
                    ready[sequence] = end - start
        return ready

    def drops(self, step: Step) -> bool:
        """Whether to give up a running step, now that some of its sequences have been removed."""
        live = [(sequence, len(chunk.token_ids)) for sequence, chunk in step if sequence.pages]
        live_tokens = sum(size for _, size in live)
        all_tokens = sum(len(chunk.token_ids) for _, chunk in step)
        if 2 * live_tokens >= all_tokens:
            return False
        # A step with a decoding sequence is short anyway, and no sequence loses its work twice.
        if any(sequence.is_decoding or sequence.was_dropped for sequence, _ in live):
            return False
        for sequence, _ in live:
            sequence.was_dropped = True
        return True

    def observe(self, step: Step, seconds: float) -> None:
        self._pacer.observe((chunk for _, chunk in step), seconds)
        self.drafting.observe(step, seconds)

    def advance(self, sequence: Sequence, chunk: Chunk) -> None:
        """After a chunk has run, and the tokens sampled from it have been appended.

        Keys of a draft beyond what was accepted are left out, and are overwritten later.
        """
        end = min(chunk.start + len(chunk.token_ids), len(sequence.token_ids) - 1)
        if self._snapshots:
            end = self._snapshots.settle(sequence, end)
        self._record(sequence, end)

    def _record(self, sequence: Sequence, end: int) -> None:
        """Its pages now hold its tokens up to here."""
        start = sequence.computed
        sequence.computed = end
        pages = sequence.pages
        for index in range(start // PAGE_TOKENS, _pages_for(end)):
            tokens = sequence.token_ids[index * PAGE_TOKENS : min(end, (index + 1) * PAGE_TOKENS)]
            parent = pages[index - 1] if index else sequence.salt
            own = pages[index]
            pages[index] = self.pool.record(own, parent, tuple(tokens))
            sequence.page_ids[index] = pages[index].index
            if self.windows and pages[index] is not own:
                self.windows.move(sequence, index, own)
        if self.disk:
            self.disk.save_pages(sequence, range(start // PAGE_TOKENS, end // PAGE_TOKENS))
        if self._snapshots:
            self._snapshots.commit(sequence, start)

    def _prompt_chunks(
        self, prefilling: dict[Sequence, int], room: int, most: int, outputs: int
    ) -> Step:
        """The oldest prompt is sure of half the room. The rest goes to those nearest their end,
        or to the end of a prefix that another waits for. To finish an image, they take `most`."""
        ends = {sequence: len(sequence.token_ids) for sequence in prefilling}
        for leader, common in (s.leader for s in self._waiting if s.leader):
            if leader in ends and leader.computed < common:
                ends[leader] = min(ends[leader], common)
        oldest = next(iter(prefilling))
        half = (room + 1) // 2
        sizes = {oldest: min(prefilling[oldest], half)}
        room -= sizes[oldest]
        tokens_left = {s: ends[s] - s.computed - sizes.get(s, 0) for s in prefilling}
        for sequence in sorted(prefilling, key=tokens_left.__getitem__):
            given = sizes.get(sequence, 0)
            sizes[sequence] = min(prefilling[sequence], given + room)
            room -= sizes[sequence] - given
        step = []
        for sequence, size in sizes.items():
            start = sequence.computed
            end = min(start + size, start + most, sequence.first_output + outputs)
            end = chunk_end(sequence.images, start, end, start + most)
            if end > start:
                most -= end - start
                wanted = max(0, end - sequence.first_output)
                outputs -= wanted
                self._cover(sequence, end)
                ids = sequence.token_ids[start:end]
                step.append((sequence, sequence.chunk(ids, wanted)))
        return step

    def _reach(self, sequence: Sequence, guesses: int) -> int:
        """Takes pages for as many of them as it can. A guess preempts nobody."""
        length = len(sequence.token_ids)
        most = (len(sequence.pages) + self.pool.available) * PAGE_TOKENS
        guesses = min(guesses, sequence.last_length - length - 1, most - length)
        self._cover(sequence, length + guesses)
        return guesses

    def _promised(self) -> int:
        """The pages that running sequences still need for the tokens that they have."""
        return sum(max(0, _pages_for(len(s.token_ids)) - len(s.pages)) for s in self._running)

    def _admit(self) -> None:
        """Within a party, one is overtaken only while it waits for a prefix or for its siblings."""
        if not self._waiting:
            return
        most_choices = max(1, self._max_running // 2)
        choices = Counter(s.request for s in self._running)
        shares = Counter(s.party for s in self._running)
        for sequence in in_turns(self._waiting, shares):
            waits_for_siblings = sequence.request and choices[sequence.request] >= most_choices
            if self._follows(sequence) or waits_for_siblings:
                continue
            is_full = len(self._running) >= self._max_running
            if is_full and not is_owed(sequence, shares):
                return
            match = self.pool.match(sequence.salt, sequence.token_ids, sequence.first_output)
            sequence.leader = self._leader_for(sequence, match.tokens)
            if sequence.leader:
                leader, common = sequence.leader
                leader.forks.add(common)
                continue
            while is_full or not self._start(sequence, match):
                # Choices share their prompt, so only a tenant gains pages by displacing others.
                if not ((is_full or sequence.tenant) and is_owed(sequence, shares)):
                    return
                choices[self._preempt_one(shares).request] -= 1
                is_full = False
                match = self.pool.match(sequence.salt, sequence.token_ids, sequence.first_output)
            choices[sequence.request] += 1
            shares[sequence.party] += 1
            self._waiting.remove(sequence)
            insort(self._running, sequence, key=_ARRIVAL)

    def _start(self, sequence: Sequence, match: Match) -> bool:
        """From as much of the match as can be used, if there are pages for the rest."""
        ids = sequence.token_ids
        matched = match.tokens
        if not self._have_windows([*self._running, sequence]):
            return False
        if self.windows:
            match = self.windows.usable(match)
        state = None
        if self._snapshots:
            state = self._snapshots.latest(sequence, match)
            match = self.pool.match(sequence.salt, ids, state.position if state else 0)
        source_window = match.source.window if match.source else None  # which the claim may evict
        pages = self.pool.claim(match, _pages_for(len(ids)) + self._promised())
        if not pages:
            return False
        sequence.pages = pages
        sequence.page_ids = [page.index for page in pages]
        sequence.computed = match.tokens
        sequence.forks |= {sequence.first_output, *sequence.message_starts[-1:]}
        if matched - match.tokens >= _LEAST_FORK:  # others may part there too
            sequence.forks.add(matched)
        if self.windows:
            self.windows.start(sequence, source_window)
        if self._snapshots:
            self._snapshots.start(sequence, state)
        self._restore(sequence)
        self._count_cached(sequence)
        return True

    def _count_cached(self, sequence: Sequence) -> None:
        if sequence.cached is None and not sequence.is_restoring:
            sequence.cached = sequence.computed
            self.cached_tokens += sequence.computed

    def _restore(self, sequence: Sequence) -> None:
        """Has the disk take it further, if that is faster than computing."""
        if not self.disk or sequence.failed_restores >= _RESTORE_ATTEMPTS:
            return
        end = self.disk.worthwhile_end(sequence, self._pacer.seconds_for)
        if not end:
            return
        if self.windows:
            self.windows.slide(sequence, end)
        self._cover(sequence, end)
        state = self.states.take(end) if self._snapshots else None
        sequence.is_restoring = True
        self._restores[sequence] = self.disk.restore(sequence, end, state)

    def _finish_restores(self) -> None:
        """After a miss it starts again, and the entry is gone by then."""
        for sequence, restore in list(self._restores.items()):
            if restore.has_failed:
                sequence.failed_restores += 1
                self._send_back(sequence)
            elif restore.is_done:
                del self._restores[sequence]
                sequence.is_restoring = False
                sequence.forks.add(restore.end)
                sequence.saves = [restore.state] if restore.state else []
                self._record(sequence, restore.end)
                self._count_cached(sequence)

    def _follows(self, sequence: Sequence) -> bool:
        if sequence.leader:
            leader, common = sequence.leader
            if leader.pages and leader.computed < common:
                return True
            sequence.leader = None
        return False

    def _leader_for(self, sequence: Sequence, cached: int) -> tuple[Sequence, int] | None:
        """Waiting a step is worth it for another page of the prefix, or for all that is left."""
        ids = sequence.token_ids
        limit = sequence.first_output
        ahead = ids[cached : min(limit, cached + PAGE_TOKENS)]
        if not ahead:
            return None
        end = cached + len(ahead)
        for other in self._running:
            is_candidate = other.computed < end and other.salt == sequence.salt
            if is_candidate and other.token_ids[cached:end] == ahead:
                common = common_length(other.token_ids, ids)
                if common >= end:
                    return other, min(common, limit)
        return None

    def _cover(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) * PAGE_TOKENS < tokens:
            page = self.pool.take()
            sequence.pages.append(page)
            sequence.page_ids.append(page.index)
        if self.windows:
            self.windows.cover(sequence, tokens)

    def _release(self, sequence: Sequence) -> None:
        if restore := self._restores.pop(sequence, None):
            restore.cancel()
            sequence.is_restoring = False
            sequence.saves = [restore.state] if restore.state else []
        if self._snapshots:
            self._snapshots.stop(sequence)
        if self.disk:
            self.disk.stop(sequence)
        if self.windows:
            self.windows.stop(sequence)
        for image in sequence.images:
            image.release()
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.page_ids = []
        sequence.computed = 0
