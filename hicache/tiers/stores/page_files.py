"""The numbered files that hold a file store's pages."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

_SUFFIX = ".kv"


class PageFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._marks = folder.with_name("untrimmed")
        folder.mkdir(mode=0o700, exist_ok=True)
        # Direct I/O is faster, and keeps a second copy of the cache out of RAM.
        self._direct = getattr(os, "O_DIRECT", 0)
        try:
            with self._open(0, os.O_WRONLY | os.O_CREAT):  # no record names file 0
                pass
        except OSError:
            self._direct = 0
        self._truncate(0, 0)

    def read(self, file: int, offset_bytes: int, out: np.ndarray) -> int:
        """Returns how many whole rows were there to read."""
        try:
            with self._open(file, os.O_RDONLY) as descriptor:
                return os.preadv(descriptor, [out.data], offset_bytes) // out[0].nbytes
        except FileNotFoundError:
            return 0

    def append(self, file: int, offset_bytes: int, data: np.ndarray) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)  # someone may have deleted it
        self.mark(file)
        with self._open(file, os.O_WRONLY | os.O_CREAT) as descriptor:
            if os.pwrite(descriptor, data.data, offset_bytes) < data.nbytes:
                raise OSError(f"a write to {self._folder} was cut short; the disk may be full")

    def mark(self, file: int) -> None:
        """Note that the file may be longer than the index says. An empty file does it, even on a full disk."""
        self._marks.mkdir(mode=0o700, exist_ok=True)
        (self._marks / str(file)).touch()

    def trim_marked(self, indexed_bytes: Callable[[int], int]) -> None:
        for file in _numbers(self._marks, ""):
            self._truncate(file, indexed_bytes(file))
            (self._marks / str(file)).unlink()

    def trim_all(self, indexed_bytes: Callable[[int], int]) -> None:
        for file in _numbers(self._folder, _SUFFIX):
            self._truncate(file, indexed_bytes(file))

    def _truncate(self, file: int, size_bytes: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not size_bytes:
                self._path(file).unlink()
            elif self._path(file).stat().st_size > size_bytes:
                os.truncate(self._path(file), size_bytes)

    def _path(self, file: int) -> Path:
        return self._folder / f"{file}{_SUFFIX}"

    @contextlib.contextmanager
    def _open(self, file: int, flags: int) -> Iterator[int]:
        descriptor = os.open(self._path(file), flags | self._direct, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _numbers(folder: Path, suffix: str) -> list[int]:
    stems = (name.removesuffix(suffix) for name in (os.listdir(folder) if folder.exists() else ()))
    return [int(stem) for stem in stems if stem.isdecimal()]
