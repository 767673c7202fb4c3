"""The two threads that move pages and states between a backend and the disk."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from os import close
from queue import Empty, Full, Queue
from typing import TypeAlias

from attention_service.batch import Blocks
from attention_service.scheduling.states import State
from moesplit.host import process
from moesplit.host.disk_cache import DiskCache

log = logging.getLogger(__name__)

_MOST_JOBS = 4096  # beyond which a disk that does not keep up is given no more
_SCAN_S = 60.0  # of idleness, after which other services' entries are looked for
_FLUSH_S = 10.0
_FIRST_BYTES_PER_S = 500e6
_LEAST_TIMED_BYTES = 4 << 20

_Job: TypeAlias = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Entry:
    """Some blocks, and their file."""

    name: str
    parts: Sequence[tuple[Blocks, int]]
    # Whether the blocks still hold what the name says. Once false, it stays so.
    is_intact: Callable[[], bool] = lambda: True

    @property
    def nbytes(self) -> int:
        return sum(blocks.nbytes for blocks, _ in self.parts)


class Restore:
    """Takes one sequence up to `end`."""

    def __init__(self, entries: Sequence[Entry], end: int, state: State | None) -> None:
        self.entries = entries
        self.end = end
        self.state = state
        self.is_done = False
        self.has_failed = False
        self._is_cancelled = False
        self._writing = threading.Lock()

    def cancel(self) -> None:
        """Once this returns, none of its blocks is written. It never waits for the disk."""
        self._is_cancelled = True
        with self._writing:
            pass

    def fill(self, entry: Entry, data: memoryview) -> bool:
        """Says whether it is still wanted."""
        with self._writing:
            for blocks, index in () if self._is_cancelled else entry.parts:
                blocks.write(index, data[: blocks.nbytes])
                data = data[blocks.nbytes :]
        return not self._is_cancelled


class DiskThreads:
    def __init__(self, cache: DiskCache) -> None:
        self.cache = cache
        self.bytes_per_s = _FIRST_BYTES_PER_S  # of a restore
        self.written_bytes = 0
        self.read_bytes = 0
        self.failures = 0
        self._problem = ""
        self._writes: Queue[_Job | None] = Queue(_MOST_JOBS)
        self._reads: Queue[Restore | None] = Queue()
        self._threads = [
            process.vital_thread("prefix writer", self._write_all),
            process.vital_thread("prefix reader", self._read_all),
        ]
        for thread in self._threads:
            thread.start()

    def save(self, entries: Sequence[Entry]) -> None:
        """In this order. Those that are there already count as just used."""
        with suppress(Full):
            self._writes.put_nowait(partial(self._save, entries))

    def restore(self, restore: Restore) -> None:
        self._reads.put(restore)

    def is_idle(self) -> bool:
        return not (self._writes.unfinished_tasks or self._reads.unfinished_tasks)

    def close(self) -> None:
        """Gives what is still to be written a few seconds."""
        with suppress(Full):
            self._writes.put_nowait(None)
        self._reads.put(None)
        deadline = time.monotonic() + _FLUSH_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _write_all(self) -> None:
        while True:
            try:
                job = self._writes.get(timeout=_SCAN_S)
            except Empty:
                self.cache.scan()
                continue
            if job is None:
                return
            try:
                job()
            except (OSError, MemoryError, RuntimeError) as error:  # torch's are the last kind
                self._report(f"cannot write to {self.cache.folder}", error)
            self._writes.task_done()

    def _save(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.name not in self.cache and entry.is_intact():
                parts = [blocks.read(index) for blocks, index in entry.parts]
                if entry.is_intact():  # so nothing was reused during the copy
                    close(self.cache.write(entry.name, parts))
                    self.written_bytes += entry.nbytes
            self.cache.touch(entry.name)

    def _read_all(self) -> None:
        while restore := self._reads.get():
            started_at = time.monotonic()
            read_before = self.read_bytes
            restore.is_done = all(self._read(restore, entry) for entry in restore.entries)
            restore.has_failed = not restore.is_done
            size = self.read_bytes - read_before
            if size >= _LEAST_TIMED_BYTES:
                self.bytes_per_s = (self.bytes_per_s + size / (time.monotonic() - started_at)) / 2
            self._reads.task_done()

    def _read(self, restore: Restore, entry: Entry) -> bool:
        try:
            data = self.cache.read(entry.name, entry.nbytes)
            if data is None:
                self.failures += 1
                return False
            self.read_bytes += entry.nbytes
            return restore.fill(entry, data)
        except (MemoryError, RuntimeError) as error:
            self._report("cannot restore a prefix", error)
            return False

    def _report(self, what: str, error: Exception) -> None:
        self.failures += 1
        problem = f"{what}: {getattr(error, 'strerror', None) or error}"
        if problem != self._problem:
            log.warning("%s; such prompts are computed again", problem)
        self._problem = problem
