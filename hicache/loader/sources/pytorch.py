"""PyTorch's .bin files. Only tensors are unpickled, never code."""

import pickle
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from hicache.errors import ConfigError
from hicache.loader.folder import reading
from hicache.loader.source import Reader, Source, by_layer


def open_pytorch(paths: Sequence[Path]) -> Source:
    return Source({name: reader for path in paths for name, reader in _open_file(path).items()}, paths)


def _open_file(path: Path) -> dict[str, Reader]:
    def read(names: Collection[str]) -> dict[str, torch.Tensor]:
        """Mapping the file afresh lets go of the pages of the layers before."""
        tensors = _load(path)
        return {name: tensors[name] for name in names}

    # The format before PyTorch 1.6 can only be read whole.
    return by_layer(list(_load(path)), read) if zipfile.is_zipfile(path) else Source.of(_load(path)).readers


def _load(path: Path) -> dict[str, torch.Tensor]:
    with reading(path, "PyTorch"):
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            if zipfile.is_zipfile(path):
                raise ConfigError(f"{path} holds more than tensors, and loading it could run code") from error
            raise ValueError("it is not a pickle of tensors alone") from error
        return {name: tensor.detach() for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}
