"""Weights as the CPU kernels read them: panels of TILE_WIDTH outputs, front to back."""

import math

import torch
from torch.nn import functional

from hicache.kernels.cpu.simd import TILE_WIDTH
from hicache.kernels.packed import Packer
from hicache.layout import ceil_div, round_up
from hicache.system import reserve_memory

_ARENA_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64


class CpuPacker(Packer):
    """Packs matrices one after another into huge pages. Floats are [panels, inputs, TILE_WIDTH]."""

    panel_width = TILE_WIDTH
    adapter_dtype = torch.float32

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._arena = torch.empty(0, dtype=torch.uint8)

    def _float_form(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _float_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        return ceil_div(outputs, TILE_WIDTH), inputs, TILE_WIDTH

    def _allocate(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > len(self._arena):
            self._arena = torch.frombuffer(reserve_memory(max(size_bytes, _ARENA_BYTES)), dtype=torch.uint8)
        taken, self._arena = self._arena[:size_bytes], self._arena[round_up(size_bytes, _CACHE_LINE_BYTES) :]
        return taken.view(dtype).view(shape)

    def _write_floats(self, target: torch.Tensor, weight: torch.Tensor) -> None:
        whole = len(weight) // TILE_WIDTH
        rest = functional.pad(weight[whole * TILE_WIDTH :], (0, 0, 0, -len(weight) % TILE_WIDTH))
        for panels, rows in ((target[:whole], weight[: whole * TILE_WIDTH]), (target[whole:], rest)):
            _by_output(panels).copy_(rows.unflatten(0, (len(panels), 2, TILE_WIDTH // 2)))

    def _read_floats(self, weights: torch.Tensor) -> torch.Tensor:
        return _by_output(weights).clone(memory_format=torch.contiguous_format).flatten(0, 2)

    def _new_bias(self, outputs: int) -> torch.Tensor:
        return torch.zeros(round_up(outputs, TILE_WIDTH))


def _by_output(panels: torch.Tensor) -> torch.Tensor:
    """A view as [panels, 2, TILE_WIDTH / 2, inputs]. bfloat16 is interleaved for `load_pairs`."""
    halves = panels.unflatten(2, (-1, 2)).mT if panels.dtype == torch.bfloat16 else panels.unflatten(2, (2, -1))
    return halves.permute(0, 2, 3, 1)
