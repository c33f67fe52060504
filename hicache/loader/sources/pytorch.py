"""PyTorch's .bin files. Only tensors are unpickled, never code."""

import functools
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from hicache.errors import ConfigError
from hicache.loader.folder import reading
from hicache.loader.source import Source

_MAPPINGS = 16  # a file is mapped afresh this often, which lets go of the pages that were read


def open_pytorch(paths: Sequence[Path]) -> Source:
    files = [_File(path) for path in paths]
    return Source({name: functools.partial(file.read, name) for file in files for name in file.names}, paths)


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._can_map = zipfile.is_zipfile(path)
        self._tensors = self._load()
        self._read_bytes = 0
        self.names = list(self._tensors)

    def read(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            self._tensors = self._load()
        tensor = self._tensors.pop(name).detach()
        self._read_bytes += tensor.nbytes
        if self._can_map and self._read_bytes * _MAPPINGS > self._path.stat().st_size:
            self._tensors, self._read_bytes = {}, 0
        return tensor

    def _load(self) -> dict[str, torch.Tensor]:
        with reading(self._path, "PyTorch"):
            try:
                content = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._can_map)
            except pickle.UnpicklingError as error:
                if self._can_map:
                    raise ConfigError(f"{self._path} holds more than tensors, and loading it could run code") from error
                raise
            return {name: tensor for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}
