"""Random weights from a config alone, for tests and benchmarks."""

import functools
import zlib

import torch

from hicache.loader.checkpoint import Checkpoint, Record
from hicache.loader.encodings.module import Shape
from hicache.loader.source import Source

DUMMY_DIGEST = "dummy"  # starts the digest of a tensor that was made up, and so never hashed


class DummyCheckpoint(Checkpoint):
    """Anything can be read, but nothing optional is there."""

    def __init__(self, dtype: torch.dtype, device: torch.device, device_name: str) -> None:
        super().__init__(Source({}), None)
        self._dtype = dtype
        self._device = device
        self._digest = f"{DUMMY_DIGEST} {dtype} {device_name} {torch.__version__}"  # all that the values depend on

    def _read(self, module: str, key: str, wanted: Shape | None) -> torch.Tensor:
        name, shape = f"{module}.{key}", tuple(size or 1 for size in wanted or ())
        make = functools.partial(_random_tensor, name, shape, self._dtype, self._device)
        self.records[module][name] = Record(self._digest, self._dtype, shape, make)
        return make()


def _random_tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    # These sizes keep activations near 1 at any depth.
    centre, reach = (1.0, 0.2) if len(shape) == 1 and name.endswith("weight") else (0.0, (3 / shape[-1]) ** 0.5)
    return torch.empty(shape, dtype=dtype, device=device).uniform_(centre - reach, centre + reach, generator=generator)
