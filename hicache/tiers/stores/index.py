"""The LMDB index of a local store: records, the links between them, and the order of eviction.

docs/storage-format.md specifies every byte.
"""

import struct
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lmdb

from hicache.radix.keys import KEY_BYTES, TENANT_BYTES
from hicache.tiers.stores.protocol import Checksums

KV_PAGE = 1  # the only kind of record so far

_FIELDS = struct.Struct(f"<B{KEY_BYTES}s{TENANT_BYTES}sIQQIQQQ")
_NUMBER = struct.Struct(">Q")  # big-endian, so that keys sort by it
_TABLES = ("records", "links", "leaves", "files", "totals")


@dataclass(frozen=True)
class Record:
    kind: int
    parent: bytes
    tenant: bytes
    depth: int
    pinned_until_us: int
    last_use_us: int
    uses: int
    file: int
    offset_bytes: int
    size_bytes: int
    checksums: Checksums

    def pack(self) -> bytes:
        *fields, checksums = vars(self).values()
        return _FIELDS.pack(*fields) + struct.pack(f"<{len(checksums)}Q", *checksums)

    @staticmethod
    def unpack(data: bytes) -> "Record":
        checksums = struct.unpack_from(f"<{(len(data) - _FIELDS.size) // 8}Q", data, _FIELDS.size)
        fields: list[Any] = [*_FIELDS.unpack_from(data), checksums]
        return Record(*fields)


class Transaction:
    def __init__(self, transaction: "lmdb.Transaction[bytes]", tables: list["lmdb._Database"]) -> None:
        self._lmdb = transaction
        self._records, self._links, self._leaves, self._files, self._totals = tables

    def __len__(self) -> int:
        return self._lmdb.stat(self._records)["entries"]

    def get(self, key: bytes) -> Record | None:
        data = self._lmdb.get(key, db=self._records)
        return None if data is None else Record.unpack(data)

    def add(self, key: bytes, record: Record) -> None:
        if parent := self.get(record.parent):
            self._lmdb.delete(_leaf_key(record.parent, parent), db=self._leaves)
        self._lmdb.put(record.parent + key, b"", db=self._links)
        self._put(key, record)

    def touch(self, key: bytes, when_us: int, uses: int = 1) -> None:
        if record := self.get(key):
            self._lmdb.delete(_leaf_key(key, record), db=self._leaves)
            self._put(key, replace(record, last_use_us=max(record.last_use_us, when_us), uses=record.uses + uses))

    def remove_leaf(self, key: bytes, record: Record) -> None:
        self._lmdb.delete(key, db=self._records)
        self._lmdb.delete(record.parent + key, db=self._links)
        self._lmdb.delete(_leaf_key(key, record), db=self._leaves)
        # Using a page uses those before it, so only the last page of a prompt is ever touched.
        self.touch(record.parent, record.last_use_us, uses=0)

    def children(self, key: bytes) -> Iterator[bytes]:
        cursor = self._lmdb.cursor(self._links)
        found = cursor.set_range(key)
        while found and cursor.key()[:KEY_BYTES] == key:
            yield cursor.key()[KEY_BYTES:]
            found = cursor.next()

    def oldest_leaf(self, other_than: bytes) -> bytes | None:
        keys = (entry[_NUMBER.size :] for entry, _ in self._lmdb.cursor(self._leaves))
        return next((key for key in keys if key != other_than), None)

    def file_sizes(self) -> dict[int, int]:
        return {_number(file): _number(size) for file, size in self._lmdb.cursor(self._files)}

    def file_size(self, file: int) -> int:
        return _number(self._lmdb.get(_NUMBER.pack(file), db=self._files))

    def resize_file(self, file: int, size_bytes: int) -> None:
        self._increase(b"data_bytes", size_bytes - self.file_size(file))
        if size_bytes:
            self._lmdb.put(_NUMBER.pack(file), _NUMBER.pack(size_bytes), db=self._files)
        else:
            self._lmdb.delete(_NUMBER.pack(file), db=self._files)

    def new_file(self) -> int:
        return self._increase(b"last_file", 1)

    @property
    def data_bytes(self) -> int:
        return _number(self._lmdb.get(b"data_bytes", db=self._totals))

    def _put(self, key: bytes, record: Record) -> None:
        self._lmdb.put(key, record.pack(), db=self._records)
        if not any(self.children(key)):
            self._lmdb.put(_leaf_key(key, record), b"", db=self._leaves)

    def _increase(self, name: bytes, amount: int) -> int:
        total = _number(self._lmdb.get(name, db=self._totals)) + amount
        self._lmdb.put(name, _NUMBER.pack(total), db=self._totals)
        return total


class Index:
    # LMDB allows one environment for a file in a process, so engines in one process share it.
    _environments: dict[Path, lmdb.Environment] = {}
    _openers: Counter[Path] = Counter()
    _registry_lock = threading.Lock()

    def __init__(self, path: Path, map_bytes: int) -> None:
        self._path = path.resolve()
        with self._registry_lock:
            # Without metasync a power cut may undo the last commit, but cannot break the file.
            self._environment = self._environments.get(self._path) or lmdb.open(
                str(self._path), map_bytes, subdir=False, mode=0o600, max_dbs=len(_TABLES), metasync=False
            )
            self._environments[self._path] = self._environment
            self._openers[self._path] += 1
        try:
            self._environment.reader_check()  # frees the slots of killed processes
            self._tables = [self._environment.open_db(name.encode()) for name in _TABLES]
        except lmdb.Error:
            self.close()
            raise

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Transaction]:
        """Writers take turns, across processes too."""
        with self._environment.begin(write=write) as transaction:
            yield Transaction(transaction, self._tables)

    @property
    def size_bytes(self) -> int:
        return (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]

    def close(self) -> None:
        with self._registry_lock:
            self._openers[self._path] -= 1
            if not self._openers[self._path]:
                self._environments.pop(self._path).close()


def _leaf_key(key: bytes, record: Record) -> bytes:
    return _NUMBER.pack(record.last_use_us) + key


def _number(data: bytes | None) -> int:
    return int.from_bytes(data or b"")
