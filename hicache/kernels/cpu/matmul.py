"""Matrix products on weights that stay as narrow as the checkpoint's and widen in registers.

Weights are packed into panels of TILE_WIDTH outputs, [panels, inputs, TILE_WIDTH], so that a
product reads memory front to back. Each output is one chain of fused multiply-adds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numba.extending import overload
from torch.nn import functional

from hicache.kernels.cpu.pointers import BFLOAT16, Pointer, prefetch, stack_floats, subroutine
from hicache.kernels.cpu.simd import (
    TILE_HEIGHT,
    TILE_WIDTH,
    Floats,
    add_outer,
    exp2,
    load_pairs,
    load_tile,
    maximum,
    store,
    store_tile,
    tiled,
)
from hicache.kernels.interface import Linear
from hicache.layout import ceil_div
from hicache.system import reserve_memory

OVERWRITE, ACCUMULATE, GATE = range(3)  # what a product does with its result

_HALF_WIDTH = TILE_WIDTH // 2
_MAX_GROUP_ROWS = 264
_SUMS_FLOATS = _MAX_GROUP_ROWS * TILE_WIDTH
_GROUP_BYTES = 640 << 10  # the activations that one task rereads should stay in L2
_PREFETCH_ELEMENTS = 2048
_ARENA_BYTES = 256 << 20
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Panels:
    weights: torch.Tensor  # [panels, inputs, TILE_WIDTH]
    bias: torch.Tensor  # [panels * TILE_WIDTH], float32
    outputs: int

    @property
    def inputs(self) -> int:
        return self.weights.shape[1]

    @property
    def group_rows(self) -> int:
        """How many rows one task multiplies by one panel."""
        tiles = max(4, _GROUP_BYTES // (4 * self.inputs * TILE_HEIGHT))
        return min(tiles * TILE_HEIGHT, _MAX_GROUP_ROWS)


class Packer:
    """Packs matrices one after another into huge pages, in the order that a step reads them."""

    def __init__(self) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, *parts: Linear) -> Panels:
        """With two parts, each panel holds the same outputs of both: the gate's, then the other's."""
        outputs, inputs = parts[0].weight.shape
        width = TILE_WIDTH // len(parts)
        dtype = parts[0].weight.dtype
        weights = self._allocate(dtype, ceil_div(outputs, width), inputs, TILE_WIDTH)
        bias = torch.zeros(len(weights), TILE_WIDTH)
        # [panels, inputs, 2, half]; bfloat16 is interleaved for `load_pairs`.
        halves = weights.unflatten(2, (-1, 2)).mT if dtype == torch.bfloat16 else weights.unflatten(2, (2, -1))
        for part, target, bias_target in zip(
            parts, halves.chunk(len(parts), 2), bias.chunk(len(parts), 1), strict=True
        ):
            padding = -outputs % width
            padded = functional.pad(part.weight, (0, 0, 0, padding)) if padding else part.weight
            target.copy_(padded.view(len(weights), -1, _HALF_WIDTH, inputs).permute(0, 3, 1, 2))
            if part.bias is not None:
                bias_target.copy_(functional.pad(part.bias, (0, padding)).view(-1, width))
        return Panels(weights, bias, outputs)

    def _allocate(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > len(self._arena):
            self._arena = torch.frombuffer(reserve_memory(max(size_bytes, _ARENA_BYTES)), dtype=torch.uint8)
        taken, self._arena = self._arena[:size_bytes], self._arena[size_bytes:]
        return taken.view(dtype).view(shape)


def _load_weights(pointer: Pointer) -> Floats:
    """One input's weights in a panel. Compiled code gets the version for its element type."""


@overload(_load_weights, strict=False)
def _load_weights_of_type(pointer: Any) -> Callable[[Pointer], Floats]:
    if pointer.dtype == BFLOAT16:
        return lambda pointer: load_pairs(pointer)
    return lambda pointer: load_tile(pointer, 0, 1, TILE_WIDTH)


@tiled
def _multiply(total: Floats, row: int, x: Pointer, x_stride: int, panel: Pointer, inputs: int, sums: Pointer) -> None:
    x = x + row * x_stride
    for k in range(inputs):
        weights = panel + k * TILE_WIDTH
        prefetch(weights + _PREFETCH_ELEMENTS)
        total = add_outer(total, x + k, x_stride, _load_weights(weights))
    store_tile(sums + row * TILE_WIDTH, TILE_WIDTH, total)


@subroutine
def _silu(x: Floats) -> Floats:
    return x / (1.0 + exp2(maximum(x, -80.0) * -_LOG2_E))


def matmul(
    first_task: int,
    end_task: int,
    rows: int,
    x: Pointer,
    x_stride: int,
    weights: Pointer,
    bias: Pointer,
    panels: int,
    inputs: int,
    group_rows: int,
    out: Pointer,
    out_stride: int,
    mode: int,
) -> None:
    """A task is one group of rows times one panel."""
    sums = stack_floats(_SUMS_FLOATS)
    for task in range(first_task, end_task):
        group, panel = divmod(task, panels)
        first_row, column = group * group_rows, panel * TILE_WIDTH
        height = min(group_rows, rows - first_row)
        _multiply(height, x + first_row * x_stride, x_stride, weights + column * inputs, inputs, sums)
        for row in range(height):
            result, target = sums + row * TILE_WIDTH, out + (first_row + row) * out_stride
            total = load_tile(result, 0, 1, TILE_WIDTH) + load_tile(bias + column, 0, 1, TILE_WIDTH)
            if mode == OVERWRITE:
                store(target + column, total)
            elif mode == ACCUMULATE:
                store(target + column, total + load_tile(target + column, 0, 1, TILE_WIDTH))
            else:
                store(result, total)
                gate, up = load_tile(result, 0, 1, _HALF_WIDTH), load_tile(result + _HALF_WIDTH, 0, 1, _HALF_WIDTH)
                store(target + column // 2, _silu(gate) * up)


def embed(
    first_row: int, end_row: int, _rows: int, tokens: Pointer, table: Pointer, width: int, out: Pointer, stride: int
) -> None:
    """Reads packed panels, so that tied embeddings are held once."""
    lanes = stack_floats(TILE_WIDTH)
    for row in range(first_row, end_row):
        panel, lane = divmod(tokens[row], TILE_WIDTH)
        for k in range(width):
            store(lanes, _load_weights(table + (panel * width + k) * TILE_WIDTH))
            out[row * stride + k] = lanes[lane]
