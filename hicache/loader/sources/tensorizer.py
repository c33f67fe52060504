"""CoreWeave's tensorizer files."""

from collections.abc import Collection
from pathlib import Path

import torch

from hicache.loader.folder import reading
from hicache.loader.source import Source, by_layer, needs_extra


def open_tensorizer(path: Path) -> Source:
    with needs_extra("tensorizer"):
        from tensorizer import TensorDeserializer  # type: ignore

    def read(names: Collection[str]) -> dict[str, torch.Tensor]:
        with reading(path, "tensorizer"), TensorDeserializer(str(path), "cpu", filter_func=names.__contains__) as file:
            return {name: file[name].detach() for name in names}

    with reading(path, "tensorizer"), TensorDeserializer(str(path), "cpu", lazy_load=True) as file:
        return Source(by_layer(list(file), read), [path])
