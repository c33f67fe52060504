"""What every source of weights is: named tensors, read when asked for."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

Reader = Callable[[], torch.Tensor]


class Source(Mapping[str, torch.Tensor]):
    def __init__(self, readers: dict[str, Reader], files: Sequence[Path] = ()) -> None:
        self.readers = readers
        self.files = files  # if it has any, digests are remembered for as long as they stay unchanged

    @staticmethod
    def of(tensors: Mapping[str, torch.Tensor]) -> "Source":
        if isinstance(tensors, Source):
            return tensors
        return Source({name: functools.partial(tensors.__getitem__, name) for name in tensors})

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)
