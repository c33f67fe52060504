"""Content digests of tensors, remembered so that a large model is hashed once."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from hicache.errors import ConfigError
from hicache.system import user_cache_dir


def tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def combine(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


class FileDigests:
    """The digests of the tensors in some files. Any write to one makes them unknown again."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._stamp = self._current_stamp()
        identity = b"\0".join(os.fsencode(path.resolve()) for path in paths)
        self._memo = user_cache_dir() / "digests" / f"{hashlib.sha256(identity).hexdigest()}.json"
        self._digests: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            stamp, digests = json.loads(self._memo.read_bytes())
            if paths and stamp == self._stamp:
                self._digests = digests

    def of(self, name: str, read: Callable[[], torch.Tensor]) -> str:
        if name not in self._digests:
            self._digests[name] = tensor_digest(read())
        return self._digests[name]

    def remember(self) -> None:
        if self._stamp != self._current_stamp():
            raise ConfigError(f"the weights in {self._paths[0].parent} changed while they were being loaded")
        if self._paths:
            with contextlib.suppress(OSError):  # without the memo, the next start hashes again
                self._memo.parent.mkdir(parents=True, exist_ok=True)
                self._memo.write_text(json.dumps([self._stamp, self._digests]))

    def _current_stamp(self) -> list[list[int]]:
        stats = [path.stat() for path in self._paths if path.exists()]
        return [[stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in stats]
