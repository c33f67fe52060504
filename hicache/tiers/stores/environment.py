"""One LMDB file, kept safe to use: checked before it is mapped, and replaced if it is lost or damaged."""

import contextlib
import fcntl
import json
import logging
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import lmdb
from lmdb import verify

from hicache.errors import DamagedStoreError

logger = logging.getLogger(__name__)

_DAMAGE = (lmdb.CorruptedError, lmdb.InvalidError, lmdb.PageNotFoundError, lmdb.PanicError, lmdb.BadTxnError)
_ALWAYS_CHECKED_RECORDS = 20_000  # checking more takes long enough to skip it for a file that nothing has touched
_CLOSE_PATIENCE_S = 5.0

Tables = dict[str, "lmdb._Database"]


class Environment:
    # LMDB allows one environment for a file in a process, so engines in one process share it.
    _shared: dict[Path, "Environment"] = {}
    _shared_lock = threading.Lock()

    @classmethod
    def acquire(cls, path: Path, tables: Sequence[str], map_bytes: int, repair: bool) -> "Environment":
        """Without `repair`, a damaged file raises DamagedStoreError and is left as it is."""
        path = path.resolve()
        with cls._shared_lock:
            if path not in cls._shared:
                cls._shared[path] = cls(path, tables, map_bytes, repair)
            cls._shared[path]._holders += 1
            return cls._shared[path]

    def __init__(self, path: Path, tables: Sequence[str], map_bytes: int, repair: bool) -> None:
        self.path = path
        self.map_bytes = map_bytes  # the file cannot grow past it; a change applies from the next transaction
        self.generation = 0  # rises when the file is replaced
        self._table_names = tables
        self._repair = repair
        self._stamp_path = path.with_suffix(".closed")
        self._holders = self._active = self._mapped_bytes = 0
        self._idle = threading.Condition()
        self._broken = False
        self._open()

    @property
    def size_bytes(self) -> int:
        return self.path.stat().st_size

    @contextlib.contextmanager
    def begin(self, write: bool) -> Iterator[tuple["lmdb.Transaction[memoryview]", Tables]]:
        """Writers take turns, across processes too. Transactions must not nest."""
        with self._idle:
            # The map must not change under a reader.
            while self._is_lost() or self._mapped_bytes != self.map_bytes:
                if self._active:
                    self._idle.wait()
                elif self._is_lost():
                    self._replace()
                else:
                    self._lmdb.set_mapsize(self.map_bytes)
                    self._mapped_bytes = self.map_bytes
            self._active += 1
        try:
            with self._lmdb.begin(write=write, buffers=True) as transaction:
                yield transaction, self._tables
        except _DAMAGE:
            self._broken = True
            raise
        except lmdb.MapResizedError:  # another process has grown the file
            self._mapped_bytes = 0
            raise
        except (lmdb.MapFullError, lmdb.ReadersFullError):
            self.release_dead_readers()
            raise
        finally:
            with self._idle:
                self._active -= 1
                if write:
                    self._is_lost()  # notes the file's new size
                self._idle.notify_all()

    def release_dead_readers(self) -> None:
        """A killed reader holds its slot, and keeps freed pages from being reused."""
        with self._idle:
            self._lmdb.reader_check()

    def compact(self) -> None:
        """Shrink the file to its contents, unless someone else has it open."""
        with self._shared_lock, self._turn_to_open():
            if self._holders > 1 or not self._is_alone():
                return
            copy = self.path.with_suffix(".compact")
            copy.unlink(missing_ok=True)
            self._lmdb.copy(str(copy), compact=True)
            self._close()
            self._remove_files()
            copy.rename(self.path)
        self._open()

    def release(self) -> None:
        with self._shared_lock, self._idle:
            self._holders -= 1
            # A read that was given up may still be inside the map. If it is stuck there, the file stays open.
            if self._holders or not self._idle.wait_for(lambda: not self._active, _CLOSE_PATIENCE_S):
                return
            del self._shared[self.path]
            with contextlib.suppress(OSError, lmdb.Error), self._turn_to_open():
                if not self._is_lost() and self._is_alone() and self._record_count() > _ALWAYS_CHECKED_RECORDS:
                    self._stamp_path.write_text(self._stamp())
            self._close()

    def _open(self) -> None:
        for folder in (self.path.parents[1], self.path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._turn_to_open():
            self._presence = self.path.with_suffix(".users").open("a")
            # A file that others have open has been checked, and is not at rest.
            if self._is_alone() and (problem := self._find_damage()):
                if not self._repair:
                    self._presence.close()
                    raise DamagedStoreError(f"{self.path} is damaged: {problem}")
                logger.warning("%s is damaged, so the store starts empty: %s", self.path, problem)
                self._remove_files()
            # Without metasync a power cut may undo the last commit, but cannot break the file.
            # Without writemap a full disk is an error, not a crash.
            self._lmdb = lmdb.open(
                str(self.path), self.map_bytes, subdir=False, mode=0o600, max_dbs=len(self._table_names), metasync=False
            )
            self._lmdb.reader_check()
            self._tables: Tables = {name: self._lmdb.open_db(name.encode()) for name in self._table_names}
            stat = self.path.stat()
            self._inode, self._least_bytes, self._mapped_bytes = stat.st_ino, stat.st_size, self.map_bytes
            self._broken = False

    def _close(self) -> None:
        self._lmdb.close()
        self._presence.close()

    def _is_lost(self) -> bool:
        """Touching the map beyond the end of a file that was cut short would kill the process."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return True
        self._broken |= stat.st_ino != self._inode or stat.st_size < self._least_bytes
        self._least_bytes = stat.st_size
        return self._broken

    def _replace(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._turn_to_open():
            if not self.path.exists() or self.path.stat().st_ino == self._inode:  # else another process was first
                self._remove_files()
        self._close()
        self._broken = True
        self._open()
        self.generation += 1
        raise DamagedStoreError(f"{self.path} was lost or damaged, so the store starts empty")

    def _find_damage(self) -> str | None:
        """Reads the file without mapping it."""
        if not self.path.exists() or not self.size_bytes:
            return None
        if self._repair and self._stamp_path.exists() and self._stamp_path.read_text() == self._stamp():
            return None
        try:
            return next(iter(verify.verify(str(self.path), subdir=False)), None)
        except verify.VerifyError as error:
            return str(error)

    def _remove_files(self) -> None:
        for path in (self.path, Path(f"{self.path}-lock")):
            path.unlink(missing_ok=True)

    def _record_count(self) -> int:
        with self._lmdb.begin() as transaction:
            return transaction.stat(self._tables[self._table_names[0]])["entries"]

    def _stamp(self) -> str:
        stat = self.path.stat()
        return json.dumps([stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])

    def _is_alone(self) -> bool:
        """Every process that has the file open holds a shared lock. Call this in a turn to open."""
        try:
            fcntl.flock(self._presence, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            return False
        finally:
            fcntl.flock(self._presence, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def _turn_to_open(self) -> Iterator[None]:
        with self.path.with_suffix(".opening").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
