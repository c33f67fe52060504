"""Random weights from a config alone, for tests and benchmarks."""

import zlib

import torch


class DummySource:
    def __init__(self, dtype: torch.dtype, device: torch.device, device_name: str) -> None:
        self._dtype = dtype
        self._device = device
        self._device_name = device_name

    def __contains__(self, name: str) -> bool:
        """Anything can be read, but nothing optional is there."""
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        # These sizes keep activations near 1 at any depth.
        centre, reach = (1.0, 0.2) if name.endswith("norm.weight") else (0.0, (3 / shape[-1]) ** 0.5)
        return tensor.uniform_(centre - reach, centre + reach, generator=generator)

    def finish(self) -> str:
        """All that the values depend on, beside the model's spec."""
        return f"dummy {self._dtype} {self._device_name} {torch.__version__}"
