"""Content digests of tensors, remembered so that a large model is hashed once."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch

from hicache.system import user_cache_dir


def tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def combine(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


class FileDigests:
    """The digests of one file's tensors. Any write to the file makes them unknown again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._current_stamp()
        self._memo = user_cache_dir() / "digests" / f"{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()}.json"
        self._digests: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            stamp, digests = json.loads(self._memo.read_bytes())
            if stamp == self._stamp:
                self._digests = digests

    def of(self, name: str, tensor: torch.Tensor) -> str:
        if name not in self._digests:
            self._digests[name] = tensor_digest(tensor)
        return self._digests[name]

    @property
    def file_changed(self) -> bool:
        return self._stamp != self._current_stamp()

    def remember(self) -> None:
        with contextlib.suppress(OSError):  # without the memo, the next start hashes again
            self._memo.parent.mkdir(parents=True, exist_ok=True)
            self._memo.write_text(json.dumps([self._stamp, self._digests]))

    def _current_stamp(self) -> list[int]:
        stat = self._path.stat()
        return [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
