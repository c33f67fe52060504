"""Safetensors files. Tensors are read into memory of their own, so that no mapped page counts against the process."""

import functools
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch
from safetensors import safe_open

from hicache import system
from hicache.loader.folder import reading
from hicache.loader.source import Source

Strategy = Literal["lazy", "eager", "prefetch"]

_PREFETCH_SHARE = 0.9  # of the available RAM
_PREFETCH_THREADS = 8
_PREFETCH_BYTES = 16 << 20

logger = logging.getLogger("hicache")


def open_safetensors(paths: Sequence[Path], chosen: Strategy | None = None) -> Source:
    files = [_File(path) for path in paths]
    strategy = chosen or default_strategy(paths)
    if strategy == "prefetch":
        logger.info("Prefetching the weights into the page cache")
        for index in range(_PREFETCH_THREADS):
            threading.Thread(target=_prefetch, args=(paths, index), name="hicache-prefetch", daemon=True).start()
    read = _File.read_ahead if strategy == "eager" else _File.read
    return Source({name: functools.partial(read, file, name) for file in files for name in file.names}, paths)


def default_strategy(paths: Sequence[Path]) -> Strategy:
    on_nfs = any((system.network_file_system(path) or "").startswith("nfs") for path in paths)
    fits = sum(path.stat().st_size for path in paths) <= _PREFETCH_SHARE * system.available_memory_bytes()
    return "prefetch" if on_nfs and fits else "lazy"


def _prefetch(paths: Sequence[Path], index: int) -> None:
    """Read this thread's share of each file in turn, and drop it."""
    buffer = bytearray(_PREFETCH_BYTES)
    for path in paths:
        with suppress(OSError), path.open("rb", buffering=0) as file:  # the load itself reports any fault
            for start in range(index * len(buffer), path.stat().st_size, _PREFETCH_THREADS * len(buffer)):
                file.seek(start)
                file.readinto(buffer)


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._unread: dict[str, torch.Tensor] | None = None
        with reading(path, "safetensors"):
            self._file = safe_open(path, framework="pt", backend="pread")
        self.names: list[str] = self._file.offset_keys()

    def read(self, name: str) -> torch.Tensor:
        with reading(self._path, "safetensors"):
            return self._file.get_tensor(name)

    def read_ahead(self, name: str) -> torch.Tensor:
        """The first call reads the whole file, front to back."""
        if self._unread is None:
            self._unread = {name: self.read(name) for name in self.names}
        return self._unread.pop(name) if name in self._unread else self.read(name)
