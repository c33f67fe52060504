"""The numbered files that hold a file store's pages."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_SUFFIX = ".kv"


class PageFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        # Direct I/O is faster, and keeps a second copy of the cache out of RAM.
        self._direct = getattr(os, "O_DIRECT", 0)
        try:
            with self._open(0, os.O_WRONLY | os.O_CREAT):  # no record names file 0
                pass
        except OSError:
            self._direct = 0
        self.truncate(0, 0)

    def read(self, file: int, offset_bytes: int, out: np.ndarray) -> int:
        """Returns how many whole rows were there to read."""
        try:
            with self._open(file, os.O_RDONLY) as descriptor:
                return os.preadv(descriptor, [out.data], offset_bytes) // out[0].nbytes
        except FileNotFoundError:
            return 0

    def append(self, file: int, offset_bytes: int, data: np.ndarray) -> None:
        """Leaves the file ending after `data`, or as it was."""
        for folder in (self._folder.parent, self._folder):  # someone may have emptied the cache folder
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with self._open(file, os.O_WRONLY | os.O_CREAT) as descriptor:
                os.ftruncate(descriptor, offset_bytes)
                if os.pwrite(descriptor, data.data, offset_bytes) < data.nbytes:
                    raise OSError(f"a write to {self._folder} was cut short; the disk may be full")
        except OSError:
            self.truncate(file, offset_bytes)
            raise

    def truncate(self, file: int, size_bytes: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not size_bytes:
                self._path(file).unlink()
            elif self._path(file).stat().st_size > size_bytes:
                os.truncate(self._path(file), size_bytes)

    def trim_to(self, sizes: dict[int, int]) -> None:
        """Remove whatever a killed process wrote and did not get to index."""
        for name in os.listdir(self._folder):
            if name.endswith(_SUFFIX) and (number := name.removesuffix(_SUFFIX)).isdecimal():
                self.truncate(int(number), sizes.get(int(number), 0))

    def _path(self, file: int) -> Path:
        return self._folder / f"{file}{_SUFFIX}"

    @contextlib.contextmanager
    def _open(self, file: int, flags: int) -> Iterator[int]:
        descriptor = os.open(self._path(file), flags | self._direct, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
