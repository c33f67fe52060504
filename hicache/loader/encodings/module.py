"""What an encoding is given, and what it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from hicache.errors import ConfigError
from hicache.kernels.forms import Quantised

Shape = tuple[int | None, ...]  # None stands for any size

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Module:
    """The tensors of one projection, by the last part of their names."""

    name: str
    outputs: int
    inputs: int
    has: Callable[[str], bool]
    fetch: Callable[[str, Shape | None], torch.Tensor]

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    def read(self, key: str, dtypes: tuple[torch.dtype, ...], shape: Shape | None = None) -> torch.Tensor:
        """With no `dtypes`, any will do."""
        tensor = self.fetch(key, shape)
        if dtypes and tensor.dtype not in dtypes:
            raise self.error(key, f"is {tensor.dtype}, but the config implies {' or '.join(map(str, dtypes))}")
        if shape is not None and not _fits(tensor.shape, shape):
            raise self.error(key, f"has the shape {list(tensor.shape)}, but the config implies {list(shape)}")
        return tensor

    def error(self, key: str, fault: str) -> ConfigError:
        return ConfigError(f"{self.name}.{key} {fault}")


def _fits(found: torch.Size, wanted: Shape) -> bool:
    return len(found) == len(wanted) and all(size in (None, own) for own, size in zip(found, wanted, strict=True))


class Encoding(Protocol):
    """Its repr holds every setting that changes what the tensors mean, and is part of the weights' digest."""

    def decode(self, module: Module) -> Quantised | None:
        """None for a module that was left unquantised."""
