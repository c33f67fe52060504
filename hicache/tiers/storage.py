"""Transfers to and from a store, on background threads, with checksums and deadlines.

A store never touches a pool. Each thread moves runs of pages through a buffer of its own, so
a damaged page never reaches the pool, and a transfer that hangs can be given up at once.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import xxhash

from hicache.radix.tree import Node
from hicache.tiers.memory import DeviceMemory
from hicache.tiers.stores.protocol import Checksums, Run, Store, Usage
from hicache.tiers.tier import Pins, Slot

logger = logging.getLogger(__name__)

READER_THREADS = 4
READ_STALL_S = 2.0  # a read that makes no progress for this long is recomputed instead
WRITE_STALL_S = 10.0
WRITE_PATIENCE_S = 1.0  # how long a write may keep a page that a request needs

_RUN_BYTES = 4 << 20
_MAX_RUN_PAGES = 64


def checksums(key: bytes, page: np.ndarray, slices: int) -> Checksums:
    """Seeded by key and place, so that the right bytes under the wrong key fail too."""
    seed = int.from_bytes(key[:8], "little")
    return tuple(
        xxhash.xxh3_64_intdigest(part.data, seed ^ place) for place, part in enumerate(page.reshape(slices, -1))
    )


class _Gate:
    """Lets threads at a transfer's pages until it is closed."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._inside = 0
        self.closed = False

    def attempt(self, copy: Callable[[], None]) -> bool:
        with self._condition:
            if self.closed:
                return False
            self._inside += 1
        try:
            copy()
        finally:
            with self._condition:
                self._inside -= 1
                self._condition.notify_all()
        return True

    def close(self) -> None:
        """Waits for copies in memory at most, never for the store."""
        with self._condition:
            self.closed = True
            self._condition.wait_for(lambda: not self._inside)


@dataclass(eq=False)
class Read:
    """Fills `pages` with as many of the leading `keys` as the store has."""

    keys: list[bytes]
    pages: list[int]
    fence: Callable[[], None]  # a step that was under way may still use the pages
    run_starts: Iterator[int]  # shared by the threads
    progress_s: float
    found_end: int = field(default=1 << 62)  # no run from here on is worth reading
    arrived: set[int] = field(default_factory=set)
    futures: list[Future[None]] = field(default_factory=list)
    gate: _Gate = field(default_factory=_Gate)

    def end(self) -> int:
        """Stop touching the pages; returns how many of the leading ones are filled."""
        self.gate.close()
        for future in self.futures:
            future.cancel()
        return next(place for place in range(len(self.keys) + 1) if place not in self.arrived)


@dataclass(eq=False)
class Write:
    nodes: list[Node]
    sources: list[Slot]
    pins: Pins
    queued_s: float
    gate: _Gate = field(default_factory=_Gate)
    future: Future[int] = field(init=False)  # how many of the pages are stored

    @property
    def ended(self) -> bool:
        return self.gate.closed


@dataclass
class _Counters:
    read_pages: int = 0
    written_pages: int = 0
    dropped_writes: int = 0
    faults: int = 0


class StorageTier:
    def __init__(
        self,
        store: Store,
        device: DeviceMemory,
        readers: Executor,
        writer: Executor,
        wake: Callable[[], None],
        clock_s: Callable[[], float] = time.monotonic,
    ) -> None:
        """`writer` must run its jobs in order, which is what puts parents before their children."""
        self.run_pages = min(max(_RUN_BYTES // device.layout.page_bytes, 1), _MAX_RUN_PAGES)
        self.counters = _Counters()
        self.writes: deque[Write] = deque()
        self._store = store
        self._device = device
        self._layout = device.layout
        self._readers = readers
        self._writer = writer
        self._wake = wake
        self._clock_s = clock_s
        self._buffers = threading.local()
        self._counter_lock = threading.Lock()
        self._stuck_reads: list[Future[Any]] = []
        self._stuck_write: Future[Any] | None = None
        self._write_progress_s = clock_s()
        self._usage: Usage = store.usage()

    def touch(self, key: bytes) -> None:
        self._store.touch(key)

    def start_read(self, keys: list[bytes], pages: list[int]) -> Read:
        starts = range(0, len(keys), self.run_pages)
        read = Read(keys, pages, self._device.fence(), iter(starts), self._clock_s())
        self._stuck_reads = [future for future in self._stuck_reads if not future.done()]
        if len(self._stuck_reads) >= READER_THREADS:
            self._fault("every reader is stuck")
        else:
            threads = min(READER_THREADS - len(self._stuck_reads), len(starts))
            read.futures = [self._submit(self._readers, self._read, read) for _ in range(threads)]
        return read

    def poll_read(self, read: Read) -> int | None:
        """How many pages were restored, or None while the read goes on."""
        if unfinished := [future for future in read.futures if not future.done()]:
            if self._clock_s() - read.progress_s < READ_STALL_S:
                return None
            self._fault(f"a read made no progress for {READ_STALL_S:g} s")
            self._stuck_reads += unfinished
        restored = read.end()
        self.counters.read_pages += restored
        return restored

    def start_write(self, chain: list[Node], sources: list[Slot]) -> None:
        """Store pages of which each continues the one before."""
        if self._stuck_write and not self._stuck_write.done():
            self.counters.dropped_writes += len(chain)
            return
        if not self.writes:
            self._write_progress_s = self._clock_s()
        for node in chain:
            node.stored = True
        for start in range(0, len(chain), self.run_pages):
            part = slice(start, start + self.run_pages)
            write = Write(chain[part], sources[part], Pins(sources[part]), self._clock_s())
            write.future = self._submit(self._writer, self._write, write)
            self.writes.append(write)

    def poll_writes(self) -> None:
        while self.writes and self.writes[0].future.done():
            write = self.writes.popleft()
            self._end_write(write, write.future.result() or 0)
            self._write_progress_s = self._clock_s()
        if self.writes and self._clock_s() - self._write_progress_s > WRITE_STALL_S:
            self._fault(f"a write made no progress for {WRITE_STALL_S:g} s")
            self._stuck_write = self._writer.submit(lambda: None)
            self._drop_writes()

    def give_way(self) -> None:
        """A request needs pages that writes keep pinned: drop the writes if they are behind."""
        if self.writes and self._clock_s() - self.writes[0].queued_s > WRITE_PATIENCE_S:
            self._drop_writes()

    def stats(self) -> dict[str, int]:
        usage, layout = self._usage, self._layout
        return {
            "capacity_bytes": usage.capacity_bytes,
            "capacity_tokens": usage.capacity_bytes // layout.page_bytes * layout.page_size,
            "used_bytes": usage.used_bytes,
            "cached_pages": usage.pages,
            "evicted_pages": usage.evicted_pages,
            "pending_writes": sum(len(write.nodes) for write in self.writes),
            **vars(self.counters),
        }

    def _drop_writes(self) -> None:
        while self.writes:
            write = self.writes.pop()
            write.future.cancel()
            self._end_write(write, 0)

    def _end_write(self, write: Write, stored: int) -> None:
        write.gate.close()
        write.pins.release()
        if stored < len(write.nodes):
            self.counters.dropped_writes += len(write.nodes) - stored
            # The store may have lost an ancestor. The next attempt checks them all.
            for node in write.nodes[-1].lineage():
                if not node.stored and node.depth < write.nodes[0].depth:
                    break
                node.stored = False

    # The methods below run on the background threads.

    def _read(self, read: Read) -> None:
        for start in read.run_starts:
            if start >= read.found_end or read.gate.closed:
                return
            keys = read.keys[start : start + self.run_pages]
            buffer = self._buffer()
            good = self._count_intact(keys, buffer, self._store.read(keys, buffer))
            if good < len(keys):
                read.found_end = min(read.found_end, start + good)
            if good:
                read.fence()
                if read.gate.attempt(partial(self._device.write, read.pages[start : start + good], buffer[:good])):
                    read.arrived.update(range(start, start + good))
                self._store.touch(keys[good - 1])
            read.progress_s = self._clock_s()

    def _count_intact(self, keys: list[bytes], data: np.ndarray, expected: Sequence[Checksums | None]) -> int:
        for place, (key, page, sums) in enumerate(zip(keys, data, expected, strict=False)):
            if sums != checksums(key, page, self._layout.kv_heads):
                self._fault("a stored page is missing or damaged")
                self._submit(self._writer, self._store.delete, key)  # so that it can be stored afresh
                return place
        return len(expected)

    def _write(self, write: Write) -> int:
        first = write.nodes[0]
        assert first.parent is not None
        run = Run([node.key for node in write.nodes], first.parent.key, first.parent.depth, first.namespace.tenant)
        present = self._store.count_present(run.keys)
        run = run.after(present)
        if not run.keys or (run.depth and not self._store.count_present([run.parent])):
            return present
        data = self._buffer()[: len(run.keys)]
        if not write.gate.attempt(partial(_gather, write.sources[present:], data)):
            return present
        sums = [checksums(key, page, self._layout.kv_heads) for key, page in zip(run.keys, data, strict=True)]
        written = self._store.write(run, data, sums)
        self.counters.written_pages += written
        self._usage = self._store.usage()
        return present + written

    def _buffer(self) -> np.ndarray:
        if not hasattr(self._buffers, "rows"):
            self._buffers.rows = self._device.new_buffer(self.run_pages)
        rows: np.ndarray = self._buffers.rows
        return rows

    def _submit(self, executor: Executor, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """A job that raises is counted as a fault and yields None."""

        def guarded() -> Any:
            try:
                return job(*arguments)
            except Exception as error:
                self._fault(repr(error))
                return None

        future = executor.submit(guarded)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _fault(self, reason: str) -> None:
        with self._counter_lock:
            self.counters.faults += 1
            if self.counters.faults.bit_count() == 1:  # ever more rarely, so that a dead disk cannot flood the log
                logger.warning("Storage fault %d, treated as a miss: %s", self.counters.faults, reason)


def _gather(sources: list[Slot], out: np.ndarray) -> None:
    for tier, slots in groupby(sources, lambda slot: slot.tier):
        pages = [slot.page for slot in slots]
        tier.memory.read(pages, out[: len(pages)])
        out = out[len(pages) :]
