"""What the stores on a local disk share: an index, one budget, eviction, expiry and pins.

They differ only in where a page's bytes go.
"""

import logging
import math
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import lmdb
import numpy as np

from hicache import system
from hicache.errors import ConfigError, DamagedStoreError
from hicache.radix.policies import Policy
from hicache.tiers.observer import Observer
from hicache.tiers.stores.environment import Environment
from hicache.tiers.stores.header import Header
from hicache.tiers.stores.index import KV_PAGE, TABLES, Index, Leaf, Record
from hicache.tiers.stores.protocol import Checksums, Run, StoreLimits, Usage, checksums

logger = logging.getLogger(__name__)

_MAX_DEFAULT_BYTES = 50 * 10**9
_MAX_UNSAVED_TOUCHES = 65536
_DAY_US = 86400 * 10**6
_VERIFY_BATCH = 1024


class LocalStore(ABC):
    folder_name: str

    def __init__(self, directory: Path, limits: StoreLimits | None = None, repair: bool = True) -> None:
        """Without `repair`, opening deletes nothing, and a damaged index raises DamagedStoreError."""
        self.limits = limits or StoreLimits()
        self.policy = Policy()
        self.observer = Observer()
        self.folder = directory / self.folder_name
        self._touches: dict[bytes, tuple[int, int]] = {}  # when, and the reuse kind
        self._evicted_pages = 0
        try:
            self._open(repair)
        except (OSError, lmdb.Error) as error:
            raise ConfigError(f"cannot use {directory} for storage: {error}") from error
        if kind := system.network_file_system(directory):
            logger.warning("%s is on a network file system (%s): only one machine may use it", directory, kind)

    def count_present(self, keys: Sequence[bytes]) -> int:
        with self._transaction() as index:
            return len(index.leading(keys))

    def has_children(self, key: bytes) -> bool:
        with self._transaction() as index:
            return any(index.children(key))

    def read(self, keys: Sequence[bytes], out: np.ndarray) -> list[Checksums | None]:
        if self._has_expired_pages():
            self.maintain()
        with self._transaction() as index:
            records = index.leading(keys)
        whole = self._load(keys[: len(records)], records, out)
        found = [record.checksums if is_whole else None for record, is_whole in zip(records, whole, strict=True)]
        return found[: self.count_present(keys[: len(found)])]  # a page that was evicted meanwhile is not damaged

    def write(self, run: Run, data: np.ndarray, checksums: Sequence[Checksums]) -> int:
        with self._transaction(write=True) as index:
            present, wanted_bytes = self._plan_write(index, run, data[0].nbytes)
            if not wanted_bytes:
                return present
            self._evict(index, self._data_budget_bytes(index) - wanted_bytes, keep=run[present:].parent)
        # Evictions are committed before their bytes go, so the index never names bytes that are not there.
        # New bytes are written under the index's lock, which keeps the budget exact across processes.
        with self._transaction(write=True) as index:
            present, wanted_bytes = self._plan_write(index, run, data[0].nbytes)
            room_bytes = max(self._data_budget_bytes(index) - index.data_bytes, 0)
            end = present + min(wanted_bytes, room_bytes) // data[0].nbytes
            if end > present:
                self._add(index, run[present:], data[present:end], checksums[present:end])
            return end

    def touch(self, key: bytes, reuse_kind: int = 0) -> None:
        if key in self._touches or len(self._touches) < _MAX_UNSAVED_TOUCHES:
            self._touches[key] = _now_us(), max(reuse_kind, self._touches.get(key, (0, 0))[1])

    def pin(self, key: bytes, seconds: float) -> bool:
        with self._transaction(write=True) as index:
            record = index.get(key)
            if not record or 2 * index.pinned_bytes(_now_us(), also=key) > self._capacity_bytes:
                return False
            index.pin(key, record, _now_us() + int(seconds * 1e6))
            return True

    def discard(self, run: Run) -> None:
        with self._transaction(write=True) as index:
            self._delete_subtrees(index, run[:1])

    def delete_prefix(self, run: Run) -> int:
        with self._transaction(write=True) as index:
            removed = self._delete_subtrees(index, run[-1:] or [run.parent])
            for key, record in reversed(list(zip(run, index.leading(run), strict=False))):
                if any(index.children(key)) or record.pinned_until_us > _now_us():
                    break
                self._remove_leaf(index, key)
                removed += 1
            return removed

    def delete_tenant(self, tenant: bytes) -> int:
        with self._transaction(write=True) as index:
            return self._delete_subtrees(index, index.roots(tenant))

    def clear(self) -> int:
        with self._transaction(write=True) as index:
            count = len(index.records)
            index.clear()
        with self._transaction(write=True) as index:
            self._discard_unindexed(index)
        return count

    def maintain(self) -> None:
        if self._touches or self._has_expired_pages():
            with self._transaction(write=True) as index:
                while expired := self._expired_leaf(index):
                    self._remove_leaf(index, expired)

    def usage(self) -> Usage:
        with self._transaction() as index:
            written_bytes = index.written_bytes(_now_us() // _DAY_US)
            return Usage(
                len(index.records), self._disk_bytes(index), self._capacity_bytes, self._evicted_pages, written_bytes
            )

    def count_damaged_pages(self) -> int:
        """Reads every page. Others may go on using the store."""
        damaged, start, buffers = 0, b"", {}
        while True:
            with self._transaction() as index:
                keys = list(islice(index.records.scan(start), _VERIFY_BATCH))
                records = index.leading(keys)
            if not keys:
                return damaged
            for key, record in zip(keys, records, strict=True):
                if record.size_bytes not in buffers:
                    buffers[record.size_bytes] = system.aligned_rows(1, record.size_bytes)
                page = buffers[record.size_bytes]
                found = self.read([key], page)  # nothing, if it has been evicted since
                damaged += any(sums != checksums(key, page, len(record.checksums)) for sums in found)
            start = keys[-1] + b"\0"

    def close(self) -> None:
        try:
            self.maintain()
        finally:
            self._environment.release()

    @abstractmethod
    def _save(self, index: Index, run: Run, data: np.ndarray) -> tuple[int, int]:
        """Store the bytes of the run's first pages; returns their file and offset."""

    @abstractmethod
    def _load(self, keys: Sequence[bytes], records: list[Record], out: np.ndarray) -> list[bool]:
        """Returns, for each page, whether all its bytes were there."""

    @abstractmethod
    def _discard(self, index: Index, key: bytes, record: Record) -> None:
        """Free a leaf's bytes."""

    @abstractmethod
    def _settle(self, index: Index) -> None:
        """Bring the bytes that the last writer touched in line with the committed index."""

    @abstractmethod
    def _discard_unindexed(self, index: Index) -> None: ...

    @abstractmethod
    def _disk_bytes(self, index: Index) -> int: ...

    @abstractmethod
    def _data_budget_bytes(self, index: Index) -> int:
        """The share of the budget that pages may take."""

    @abstractmethod
    def _map_bytes(self) -> int: ...

    def _open(self, repair: bool) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        self._header = Header(self.folder)
        self._header.write(self.limits.capacity_bytes)
        self._capacity_bytes = self._header.capacity_bytes() or _MAX_DEFAULT_BYTES
        self._environment = Environment.acquire(self.folder / "index.lmdb", TABLES, self._map_bytes(), repair)
        self._generation = -1 if repair else self._environment.generation
        if not self._header.capacity_bytes():
            # Counting the store itself as free space keeps the default steady as it fills.
            free_bytes = shutil.disk_usage(self.folder).free + self.usage().used_bytes
            self._capacity_bytes = min(free_bytes // 5, _MAX_DEFAULT_BYTES)
        if repair:
            self._fit_budget()
            self.maintain()

    def _fit_budget(self) -> None:
        with self._transaction(write=True) as index:
            self._evict(index, self._data_budget_bytes(index), pinned_too=True)

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[Index]:
        if not write:
            with self._environment.begin(write=False) as opened:
                yield Index(*opened)
            return
        self._capacity_bytes = self._header.capacity_bytes() or self._capacity_bytes  # another server may change it
        self._environment.map_bytes = self._map_bytes()
        self._environment.release_dead_readers()
        with self._environment.begin(write=True) as opened:
            index = Index(*opened)
            if self._generation != self._environment.generation:
                self._header.write(self._header.capacity_bytes() or self.limits.capacity_bytes)
                self._discard_unindexed(index)
                self._generation = self._environment.generation
            self._settle(index)  # after a writer that was killed
            while self._touches:
                key, (when_us, reuse_kind) = self._touches.popitem()
                index.touch(key, when_us, reuse_kind)
            yield index
        with self._environment.begin(write=True) as opened:
            self._settle(Index(*opened))

    def _plan_write(self, index: Index, run: Run, page_bytes: int) -> tuple[int, int]:
        """How many of the run's pages are there already, and how many bytes of the rest may be written."""
        present = len(index.leading(run.keys))
        rest = run[present:]
        count = len(rest.keys) if not rest.depth or index.get(rest.parent) else 0
        if (daily_bytes := self.limits.daily_write_bytes) is not None:
            count = min(count, max(daily_bytes - index.written_bytes(_now_us() // _DAY_US), 0) // page_bytes)
        return present, count * page_bytes

    def _add(self, index: Index, run: Run, data: np.ndarray, checksums: Sequence[Checksums]) -> None:
        (file, offset_bytes), page_bytes, now_us = self._save(index, run, data), data[0].nbytes, _now_us()
        for place, (sums, (parent, key)) in enumerate(zip(checksums, run.links(), strict=False)):
            record = Record(
                kind=KV_PAGE,
                parent=parent,
                tenant=run.tenant,
                depth=run.depth + place,
                pinned_until_us=0,
                last_use_us=now_us,
                uses=1,
                reuse_kind=run.reuse_kinds[place] if run.reuse_kinds else 0,
                file=file,
                offset_bytes=file and offset_bytes + place * page_bytes,
                size_bytes=page_bytes,
                checksums=sums,
            )
            index.add(key, record)
        index.note_written(now_us // _DAY_US, data.nbytes)

    def _evict(self, index: Index, most_bytes: int, keep: bytes = b"", pinned_too: bool = False) -> None:
        """Remove the leaves that are worth least until pages take at most that much."""
        now_us = _now_us()

        def order(leaf: Leaf) -> tuple[float, int]:
            worth = math.inf if leaf.rank_us > now_us else self.policy.stored_worth(leaf.reuse_kind, leaf.rank_us)
            return worth, leaf.rank_us

        while index.data_bytes > most_bytes and (
            leaf := min(index.outer_leaves(now_us, keep), key=order, default=None)
        ):
            key, record = leaf.key, index.get(leaf.key)
            if not record or (record.reuse_kind, record.rank_us) != (leaf.reuse_kind, leaf.rank_us):
                raise DamagedStoreError(f"the index of {self.folder} lists a leaf that is not there; clear the store")
            if record.pinned_until_us > now_us and not pinned_too:
                return
            # The pages before a leaf are mostly just like it, and follow it without another search.
            while record and (record.reuse_kind, record.rank_us) == (leaf.reuse_kind, leaf.rank_us):
                self._remove_leaf(index, key)
                self._evicted_pages += 1
                key = record.parent
                goes_on = index.data_bytes > most_bytes and key != keep and not any(index.children(key))
                record = index.get(key) if goes_on else None

    def _has_expired_pages(self) -> bool:
        if self.limits.ttl_s is None:
            return False
        with self._transaction() as index:
            return bool(self._expired_leaf(index))

    def _expired_leaf(self, index: Index) -> bytes | None:
        now_us, ttl_s = _now_us(), self.limits.ttl_s
        leaves = index.outer_leaves(now_us) if ttl_s else ()
        return next((leaf.key for leaf in leaves if now_us - leaf.rank_us > (ttl_s or 0) * 1e6), None)

    def _delete_subtrees(self, index: Index, keys: Iterable[bytes]) -> int:
        members, removed = list(keys), 0
        for member in members:
            members.extend(index.children(member))
        for member in reversed(members):
            if index.get(member):
                self._remove_leaf(index, member)
                removed += 1
        return removed

    def _remove_leaf(self, index: Index, key: bytes) -> None:
        self._discard(index, key, index.remove_leaf(key))
        self.observer.removed(key)


def _now_us() -> int:
    return time.time_ns() // 1000
