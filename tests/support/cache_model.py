"""A model of the cache that knows what every slot and every recurrent state holds."""

import time
from collections import Counter

import numpy as np

from attention_service.batch import Limits, SequenceMemory
from attention_service.scheduling.costs import Costs
from attention_service.scheduling.disk_prefixes import DiskPrefixes
from attention_service.scheduling.drafts import Drafter
from attention_service.scheduling.pages import PagePool
from attention_service.scheduling.scheduler import Scheduler
from attention_service.scheduling.sequence import Sequence
from attention_service.scheduling.snapshots import message_starts
from attention_service.scheduling.windows import WindowPool
from tests.support.models.backends import PAGE

COSTS = Costs(sparsity=0.25, expert_share=0.67)


class Digests:
    """Blocks of whole numbers, as a backend's are of bytes."""

    def __init__(self, count, size):
        self.rows = np.zeros((count, size), np.int64)
        self.nbytes = self.rows[0].nbytes if count else 0

    def copy(self, source, target):
        self.rows[target] = self.rows[source]

    def read(self, index):
        return self.rows[index].copy().data.cast("B")

    def write(self, index, data):
        self.rows[index] = np.frombuffer(data, np.int64)


class World:
    """A slot holds a digest of its salt and of every token up to its own, as real keys do."""

    def __init__(
        self,
        pages=40,
        step_tokens=200,
        sequences=4,
        step_s=1.0,
        states=0,
        window=0,
        window_pages=0,
        disk=None,
        weights=b"",
    ):
        self.limits = Limits(
            pages,
            step_tokens,
            sequences,
            outputs=20,
            states=states,
            window_pages=window_pages,
            window=window,
        )
        memory = SequenceMemory(
            "", Digests(pages, PAGE), Digests(window_pages, PAGE), Digests(states, 1)
        )
        self.slots = memory.pages.rows
        self.window_slots = memory.windows.rows
        self.states = memory.states.rows[:, 0]
        self.live, self.ended = [], []
        self.pool = PagePool(pages, memory.pages.copy)
        self.windows = WindowPool(self.limits, memory.windows.copy) if window_pages else None
        self.disk = disk
        prefixes = disk and DiskPrefixes(disk, memory, self.windows, lambda: weights)
        self.scheduler = Scheduler(self.limits, self.pool, COSTS, step_s, self.windows, prefixes)
        self.computed, self.scored = 0, {}

    def add(self, prompt, wanted=1, salt="", scoring=False, drafting=False, controls=()):
        drafter = Drafter(15) if drafting else None
        sequence = Sequence(
            list(prompt), len(prompt) + wanted, salt, 0 if scoring else None, drafter
        )
        sequence.message_starts = message_starts(sequence.token_ids, controls)
        self.scored[sequence] = 0 if scoring else len(prompt) - 1
        self.live.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)
        self.ended.append(sequence.token_ids)

    def holders(self):
        return Counter(page for sequence in self.live for page in sequence.page_ids)

    def await_disk(self):
        while not self.disk.is_idle():
            time.sleep(0.0005)

    def step(self, tokens_per_s=1e9, meanwhile=lambda: None, dropped=False):
        step = self.scheduler.next_step()
        while not step and any(sequence.is_restoring for sequence in self.live):
            self.await_disk()
            step = self.scheduler.next_step()
        holders, sizes = self.holders(), [len(chunk.token_ids) for _, chunk in step]
        assert bool(step) == bool(self.live)
        if self.windows:
            own = [
                c.window_pages[at // PAGE]
                for _, c in step
                for at in range(c.start, c.start + len(c.token_ids))
            ]
            held = Counter(s.window_ids[index] for s in self.live for index in s.windows)
            assert all(held[page] == 1 for page in own), "a shared window page was written"
        assert len(step) <= self.limits.sequences
        assert sum(sizes) <= self.limits.step_tokens
        assert sum(chunk.outputs for _, chunk in step) <= self.limits.outputs
        written = [state for _, chunk in step for state in chunk.saves.values()]
        assert len({*written} - {chunk.state for _, chunk in step if chunk.start}) == len(written)
        for sequence, chunk in step:
            digest = sequence.salt
            assert not self.limits.states or len(chunk.token_ids) - 1 in chunk.saves
            for position, token in enumerate(
                [*sequence.token_ids[: chunk.start], *chunk.token_ids]
            ):
                if self.limits.states and position == chunk.start > 0:
                    assert self.states[chunk.state] == digest
                digest, page = hash((digest, token)), chunk.pages[position // PAGE]
                if position >= chunk.start:
                    assert holders[page] == 1, "a shared page was written"
                    self.slots[page][position % PAGE] = 0 if dropped else digest
                    if (state := chunk.saves.get(position - chunk.start)) is not None:
                        self.states[state] = 0 if dropped else digest
                else:
                    assert self.slots[page][position % PAGE] == digest
                if self.windows and position > chunk.start - self.limits.window:
                    slots = self.window_slots[chunk.window_pages[position // PAGE]]
                    if position >= chunk.start:
                        slots[position % PAGE] = 0 if dropped else ~digest
                    else:
                        assert slots[position % PAGE] == ~digest
        meanwhile()
        if not dropped:
            self.computed += sum(sizes)
            self.scheduler.observe(step, sum(sizes) / tokens_per_s)
            for sequence, chunk in step:
                if sequence in self.live:
                    self._advance(sequence, chunk)
        return sizes

    def _advance(self, sequence, chunk):
        ids, end = sequence.token_ids, chunk.start + len(chunk.token_ids)
        for position in range(end - chunk.outputs, end):
            assert position == self.scored[sequence], "logits were skipped or given twice"
            self.scored[sequence] += 1
            sequence.wants_from = position + 1 if position + 1 < len(ids) else None
            if position + 1 == len(ids):
                ids.append(len(ids) % 3 if len(ids) % 23 else 7)  # mostly as a draft would guess
                if ids[-1] not in chunk.token_ids[position + 1 - chunk.start :][:1]:
                    break
        assert len(ids) <= sequence.last_length
        self.scheduler.advance(sequence, chunk)
        if len(ids) == sequence.last_length:
            self.remove(sequence)

    def finish(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("a request never ended")

    def run(self, prompt, wanted=1, **options):
        sequence = self.add(prompt, wanted, **options)
        self.finish()
        return sequence
