"""Matrix products on weights that stay as narrow as the checkpoint's and widen in registers.

With plain floats each output is one chain of fused multiply-adds; `coded.py` has the other forms.
"""

from collections.abc import Callable
from typing import Any

from numba.extending import overload

from hicache.kernels.cpu import coded
from hicache.kernels.cpu.pointers import BFLOAT16, Pointer, at_address, prefetch, stack_floats
from hicache.kernels.cpu.simd import (
    TILE_HEIGHT,
    TILE_WIDTH,
    Floats,
    add_outer,
    height_of,
    load_pairs,
    load_tile,
    store,
    store_tile,
    tiled,
)
from hicache.kernels.forms import BLOCK_INPUTS
from hicache.kernels.packed import BIAS_ADDRESS, INPUTS, OUTPUTS, TABLE_WORDS, WEIGHTS_ADDRESS

MAX_GROUP_ROWS = 264

# A run: consecutive rows, at most MAX_GROUP_ROWS, and which of a table's matrices multiplies them.
RUN_WORDS = 3
FIRST_ROW, ROW_COUNT, MATRIX = range(RUN_WORDS)

_SUMS_FLOATS = MAX_GROUP_ROWS * TILE_WIDTH
_BLOCK_FLOATS = BLOCK_INPUTS * TILE_WIDTH
_GROUP_BYTES = 640 << 10  # the activations that one task rereads should stay in L2
_PREFETCH_ELEMENTS = 2048
_PREFETCH_BYTES = 4096
_CACHE_LINE_BYTES = 64


def group_rows(row_bytes: int) -> int:
    """How many rows one task multiplies by one panel."""
    return min(max(4, _GROUP_BYTES // (row_bytes * TILE_HEIGHT)) * TILE_HEIGHT, MAX_GROUP_ROWS)


def _load_weights(pointer: Pointer) -> Floats:
    """One input's weights in a panel. Compiled code gets the version for its element type."""


@overload(_load_weights, strict=False)
def _load_weights_of_type(pointer: Any) -> Callable[[Pointer], Floats]:
    if pointer.dtype == BFLOAT16:
        return lambda pointer: load_pairs(pointer)
    return lambda pointer: load_tile(pointer, 0, 1, TILE_WIDTH)


@tiled
def _multiply_floats(
    total: Floats, row: int, x: Pointer, x_stride: int, panel: Pointer, inputs: int, sums: Pointer, passes: int
) -> None:
    x, pace = x + row * x_stride, -(-TILE_WIDTH // passes)
    # Where a panel is read more than once, each pass fetches its share of the next, so memory never stands idle.
    ahead = panel + (_PREFETCH_ELEMENTS if passes == 1 else inputs * (TILE_WIDTH + -(-row // TILE_HEIGHT) * pace))
    for k in range(inputs):
        prefetch(ahead + k * pace)
        total = add_outer(total, x + k, x_stride, _load_weights(panel + k * TILE_WIDTH))
    store_tile(sums + row * TILE_WIDTH, TILE_WIDTH, total)


@tiled
def _multiply_codes(
    zero: Floats, row: int, records: Pointer, block_stride: int, panel: Pointer, inputs: int, sums: Pointer
) -> None:
    block_bytes, record_words = _block_sizes(panel)
    records, sums = records + row * record_words, sums + row * TILE_WIDTH
    store_tile(sums, TILE_WIDTH, zero)
    for block in range(inputs // BLOCK_INPUTS):
        for line in range(0, block_bytes, _CACHE_LINE_BYTES):
            prefetch(panel + (block * block_bytes + line + _PREFETCH_BYTES))
        # Blocks of inputs lie too far apart for the processor to foresee them.
        for word in range(0, height_of(zero) * record_words, _CACHE_LINE_BYTES // 2):
            prefetch(records + ((block + 2) * block_stride + word))
        coded.add_block(zero, panel, block, records + block * block_stride, sums)


def _block_sizes(panel: Pointer) -> tuple[int, int]:
    """A block's share of its slab in bytes, and the words of a staged block."""
    raise NotImplementedError("only compiled code calls this")


@overload(_block_sizes, strict=False)
def _block_sizes_of_type(panel: Any) -> Callable[[Pointer], tuple[int, int]]:
    form = panel.dtype.code_format
    block_bytes, record_words = form.slab_bytes(TILE_WIDTH) * BLOCK_INPUTS // form.slab_inputs, coded.record_words(form)
    return lambda panel: (block_bytes, record_words)


def _multiply(
    x: Pointer, stride: int, first: int, rows: int, weights: Pointer, panel: int, inputs: int, sums: Pointer
) -> None:
    """Some rows times one panel."""


@overload(_multiply, strict=False, prefer_literal=True, jit_options={"forceinline": True, "_nrt": False})
def _multiply_of_type(
    x: Any, stride: Any, first: Any, rows: Any, weights: Any, panel: Any, inputs: Any, sums: Any
) -> Any:
    def floats(x: Any, stride: Any, first: Any, rows: Any, weights: Any, panel: Any, inputs: Any, sums: Any) -> None:
        weights, passes = weights + panel * TILE_WIDTH * inputs, -(-rows // TILE_HEIGHT)
        _multiply_floats(rows, x + first * stride, stride, weights, inputs, sums, passes)

    def codes(x: Any, stride: Any, first: Any, rows: Any, weights: Any, panel: Any, inputs: Any, sums: Any) -> None:
        block_bytes, record_words = _block_sizes(weights)
        weights = weights + panel * (inputs // BLOCK_INPUTS) * block_bytes
        _multiply_codes(rows, x + first * record_words, stride, weights, inputs, sums)

    return codes if isinstance(weights.dtype, coded.Coded) else floats


def matmul(
    first_task: int,
    end_task: int,
    rows: int,
    x: Pointer,
    x_stride: int,
    kind: Pointer,
    table: Pointer,
    panels: int,
    group_rows: int,
    runs: Pointer,
    out: Pointer,
    out_stride: int,
    accumulates: int,
) -> None:
    """A task is one panel times one of `runs`, or if `group_rows` is set, one group of all the rows.

    `kind` gives only the weights' type. For codes, `x` is staged and `x_stride` lies between its blocks.
    """
    sums = stack_floats(_SUMS_FLOATS)
    for task in range(first_task, end_task):
        group, panel = divmod(task, panels)
        first_row, height, matrix = group * group_rows, min(group_rows, rows - group * group_rows), table
        if not group_rows:
            run = runs + group * RUN_WORDS
            first_row, height, matrix = run[FIRST_ROW], run[ROW_COUNT], table + run[MATRIX] * TABLE_WORDS
        column = panel * TILE_WIDTH
        if column >= matrix[OUTPUTS]:
            continue
        _multiply(
            x, x_stride, first_row, height, at_address(kind, matrix[WEIGHTS_ADDRESS]), panel, matrix[INPUTS], sums
        )
        for row in range(height):
            total, target = load_tile(sums + row * TILE_WIDTH, 0, 1, TILE_WIDTH), out + (first_row + row) * out_stride
            if matrix[BIAS_ADDRESS]:
                total = total + load_tile(at_address(out, matrix[BIAS_ADDRESS]) + column, 0, 1, TILE_WIDTH)
            if accumulates:
                total = total + load_tile(target + column, 0, 1, TILE_WIDTH)
            store(target + column, total)


def _read_row(weights: Pointer, panel: int, lane: int, width: int, scratch: Pointer, out: Pointer) -> None:
    """One output's weights."""


@overload(_read_row, strict=False, jit_options={"_nrt": False})
def _read_row_of_type(weights: Any, panel: Any, lane: Any, width: Any, scratch: Any, out: Any) -> Any:
    def floats(weights: Any, panel: Any, lane: Any, width: Any, scratch: Any, out: Any) -> None:
        for k in range(width):
            store(scratch, _load_weights(weights + (panel * width + k) * TILE_WIDTH))
            out[k] = scratch[lane]

    def codes(weights: Any, panel: Any, lane: Any, width: Any, scratch: Any, out: Any) -> None:
        blocks = width // BLOCK_INPUTS
        for block in range(blocks):
            coded.decode_block(weights, panel * blocks + block, scratch)
            for k in range(BLOCK_INPUTS):
                out[block * BLOCK_INPUTS + k] = scratch[k * TILE_WIDTH + lane]

    return codes if isinstance(weights.dtype, coded.Coded) else floats


def embed(
    first_row: int, end_row: int, _rows: int, indices: Pointer, kind: Pointer, table: Pointer, out: Pointer, stride: int
) -> None:
    """Reads packed panels, so that tied embeddings are held once."""
    scratch = stack_floats(_BLOCK_FLOATS)
    for row in range(first_row, end_row):
        panel, lane = divmod(indices[row], TILE_WIDTH)
        _read_row(at_address(kind, table[WEIGHTS_ADDRESS]), panel, lane, table[INPUTS], scratch, out + row * stride)
