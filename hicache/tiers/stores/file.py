"""The file store: chains of pages in large files, under an LMDB index.

Within a file each page continues the one before. A leaf is therefore always the end of its
file, and eviction is truncation: there is no free list and nothing to compact.
"""

import itertools
import json
import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import lmdb
import numpy as np

from hicache.errors import ConfigError
from hicache.tiers.stores.index import KV_PAGE, Index, Record, Transaction
from hicache.tiers.stores.page_files import PageFiles
from hicache.tiers.stores.protocol import Checksums, Run, Usage

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

_FILE_BYTES = 256 << 20
_MAX_DEFAULT_BYTES = 50 * 10**9
_MAX_UNSAVED_TOUCHES = 65536


class FileStore:
    def __init__(self, directory: Path, capacity_bytes: int | None = None) -> None:
        self._folder = directory / "file-store"
        self._touches: dict[bytes, int] = {}
        self._evicted_pages = 0
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True, mode=0o700)
            self._folder.chmod(0o700)
            self._check_header()
            self._files = PageFiles(self._folder / "pages")
            self._open(capacity_bytes)
        except (OSError, lmdb.Error) as error:
            raise ConfigError(f"cannot use {directory} for storage: {error}") from error

    def count_present(self, keys: Sequence[bytes]) -> int:
        with self._index.transaction() as index:
            return len(_leading_records(index, keys))

    def read(self, keys: Sequence[bytes], out: np.ndarray) -> list[Checksums | None]:
        with self._index.transaction() as index:
            records = _leading_records(index, keys)
        found: list[Checksums | None] = []
        for file, group in itertools.groupby(records, lambda record: record.file):
            neighbours = list(group)
            whole = self._files.read(file, neighbours[0].offset_bytes, out[len(found) : len(found) + len(neighbours)])
            found += [record.checksums if place < whole else None for place, record in enumerate(neighbours)]
        return found

    def write(self, run: Run, data: np.ndarray, checksums: Sequence[Checksums]) -> int:
        # Bytes are written under the index's lock, which keeps the budget exact across processes.
        with self._index.transaction(write=True) as index:
            self._save_touches(index)
            present = len(_leading_records(index, run.keys))
            run, page_bytes = run.after(present), data[0].nbytes
            if not run.keys or (run.depth and not index.get(run.parent)):
                return present
            room_bytes = self._make_room(index, len(run.keys) * page_bytes, keep=run.parent)
            end = present + min(len(run.keys), max(room_bytes, 0) // page_bytes)
            if end == present:
                return present
            try:
                self._append(index, run, data[present:end], checksums[present:end])
                return end
            except OSError as error:
                failure = error  # the evictions have happened on disk, so commit them first
        raise failure

    def touch(self, key: bytes) -> None:
        if key in self._touches or len(self._touches) < _MAX_UNSAVED_TOUCHES:
            self._touches[key] = _now_us()

    def delete(self, key: bytes) -> None:
        with self._index.transaction(write=True) as index:
            subtree = [key]
            for member in subtree:
                subtree.extend(index.children(member))
            sizes: dict[int, int] = {}
            for member in reversed(subtree):
                self._remove_leaf(index, member, sizes)
            self._truncate(sizes)

    def usage(self) -> Usage:
        with self._index.transaction() as index:
            used_bytes = index.data_bytes + self._index.size_bytes
            return Usage(len(index), used_bytes, self._capacity_bytes, self._evicted_pages)

    def close(self) -> None:
        try:
            with self._index.transaction(write=True) as index:
                self._save_touches(index)
        finally:
            self._index.close()

    def _check_header(self) -> None:
        header = self._folder / "header.json"
        try:
            version = json.loads(header.read_bytes())["format"]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            header.write_text(json.dumps({"format": FORMAT_VERSION}) + "\n")
            return
        if version != FORMAT_VERSION:
            raise ConfigError(
                f"{self._folder} holds a store of format {version}, and this release reads format "
                f"{FORMAT_VERSION}: upgrade hicache or choose another --storage-dir"
            )

    def _open(self, capacity_bytes: int | None) -> None:
        path, map_bytes = self._folder / "index.lmdb", max(1 << 30, (capacity_bytes or 0) // 64)
        try:
            self._index = Index(path, map_bytes)
        except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.PageNotFoundError, lmdb.VersionMismatchError) as error:
            logger.warning("The store's index is damaged, so the store starts empty: %s", error)
            path.unlink()
            self._index = Index(path, map_bytes)
        with self._index.transaction(write=True) as index:
            self._files.trim_to(index.file_sizes())
            # Counting our own pages as free space keeps the default steady as the store fills.
            free_bytes = shutil.disk_usage(self._folder).free + index.data_bytes
            self._capacity_bytes = (
                min(free_bytes // 5, _MAX_DEFAULT_BYTES) if capacity_bytes is None else capacity_bytes
            )
            self._make_room(index, 0)

    def _make_room(self, index: Transaction, wanted_bytes: int, keep: bytes = b"") -> int:
        """Evict the least recently used leaves; returns the room that there then is."""
        # A commit copies the index pages that it changes, so leave the index room to grow.
        index_bytes = self._index.size_bytes + min(self._index.size_bytes, 1 << 20) + (64 << 10)
        data_budget_bytes = self._capacity_bytes - index_bytes
        sizes: dict[int, int] = {}
        while index.data_bytes + wanted_bytes > data_budget_bytes and (leaf := index.oldest_leaf(other_than=keep)):
            self._remove_leaf(index, leaf, sizes)
            self._evicted_pages += 1
        self._truncate(sizes)
        return data_budget_bytes - index.data_bytes

    def _append(self, index: Transaction, run: Run, data: np.ndarray, checksums: Sequence[Checksums]) -> None:
        previous, page_bytes = index.get(run.parent), data[0].nbytes
        if previous and previous.offset_bytes + page_bytes == index.file_size(previous.file) < _FILE_BYTES:
            file = previous.file
        else:
            file = index.new_file()
        offset_bytes, now_us = index.file_size(file), _now_us()
        self._files.append(file, offset_bytes, data)
        index.resize_file(file, offset_bytes + data.nbytes)
        for place, (key, parent, sums) in enumerate(zip(run.keys, [run.parent, *run.keys], checksums, strict=False)):
            record = Record(
                kind=KV_PAGE,
                parent=parent,
                tenant=run.tenant,
                depth=run.depth + place,
                pinned_until_us=0,
                last_use_us=now_us,
                uses=1,
                file=file,
                offset_bytes=offset_bytes + place * page_bytes,
                size_bytes=page_bytes,
                checksums=sums,
            )
            index.add(key, record)

    def _remove_leaf(self, index: Transaction, key: bytes, sizes: dict[int, int]) -> None:
        """Notes in `sizes` what the leaf's file must be cut to."""
        if record := index.get(key):
            index.remove_leaf(key, record)
            index.resize_file(record.file, record.offset_bytes)
            sizes[record.file] = record.offset_bytes

    def _truncate(self, sizes: dict[int, int]) -> None:
        for file, size_bytes in sizes.items():
            self._files.truncate(file, size_bytes)

    def _save_touches(self, index: Transaction) -> None:
        while self._touches:
            index.touch(*self._touches.popitem())


def _leading_records(index: Transaction, keys: Sequence[bytes]) -> list[Record]:
    records = []
    for key in keys:
        if not (record := index.get(key)):
            break
        records.append(record)
    return records


def _now_us() -> int:
    return time.time_ns() // 1000
