"""Kernels that treat each row on its own: norms, and RoPE with the KV write."""

import math

import numpy as np

from hicache.kernels.cpu.pointers import Pointer, as_floats, is_int8, stack_floats, subroutine
from hicache.kernels.cpu.simd import LANES, fma, keep_first, lane_sum, load, load_tile, store, store_tile, zeros
from hicache.layout import BLOCK_TOKENS

MAX_HEAD_DIM = 512
_FLOAT16_OVERFLOW = 65520.0
_TINY = np.float32(1e-30)
_LOG2_E = math.log2(math.e)


@subroutine
def _normalise(x: Pointer, width: int, norm: Pointer, out: Pointer) -> None:
    """`norm` is the weight followed by epsilon."""
    squares = zeros(1, LANES)
    for k in range(0, width, LANES):
        values = keep_first(load(x + k), width - k, 0.0)
        squares = fma(values, values, squares)
    scale = np.float32(1.0 / math.sqrt(lane_sum(squares) / width + norm[width]))
    for k in range(width):
        out[k] = x[k] * scale * norm[k]


def rms_norm(
    first_row: int, end_row: int, _rows: int, x: Pointer, stride: int, width: int, norm: Pointer, out: Pointer
) -> None:
    for row in range(first_row, end_row):
        _normalise(x + row * stride, width, norm, out + row * stride)


def gather_rows(
    first_row: int, end_row: int, _rows: int, x: Pointer, stride: int, sources: Pointer, out: Pointer
) -> None:
    for row in range(first_row, end_row):
        for k in range(0, stride, LANES):
            store(out + (row * stride + k), load(x + (sources[row] * stride + k)))


@subroutine
def _rotate(head: Pointer, head_dim: int, norm: Pointer, has_norm: int, rotation: Pointer, out: Pointer) -> None:
    if has_norm:
        normalised = stack_floats(MAX_HEAD_DIM)
        _normalise(head, head_dim, norm, normalised)
        head = normalised
    half = head_dim // 2
    for k in range(half):
        low, high, cos, sin = head[k], head[half + k], rotation[k], rotation[half + k]
        out[k] = low * cos - high * sin
        out[half + k] = high * cos + low * sin


@subroutine
def _write(values: Pointer, count: int, target: Pointer, target_stride: int, scale: Pointer) -> bool:
    """Round one head's key or value into its page; returns whether it is finite there."""
    finite, peak = True, np.float32(0)
    for k in range(count):
        finite &= abs(values[k]) < (np.inf if is_int8(target) else _FLOAT16_OVERFLOW)
        peak = max(peak, abs(values[k]))
    if is_int8(target):
        scale[0] = peak / np.float32(127)
    for k in range(count):
        value = load_tile(values + k, 0, 1, 1)
        store_tile(target + k * target_stride, 0, value / max(scale[0], _TINY) if is_int8(target) else value)
    return finite


def rope(
    first_row: int,
    end_row: int,
    rows: int,
    qkv: Pointer,
    qkv_stride: int,
    positions: Pointer,
    rotations: Pointer,
    query_norm: Pointer,
    has_query_norm: int,
    key_norm: Pointer,
    has_key_norm: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    queries: Pointer,
    kv: Pointer,
    head_stride: int,
    row_blocks: Pointer,
    overflowed: Pointer,
) -> None:
    """Write K and V to their pages, and queries to [kv_heads, rows, group, head_dim].

    Queries are scaled so that attention's scores are exponents of 2.
    """
    key = stack_floats(MAX_HEAD_DIM)
    scale = np.float32(_LOG2_E / math.sqrt(head_dim))
    for row in range(first_row, end_row):
        heads = qkv + row * qkv_stride
        rotation, token = rotations + positions[row] * head_dim, positions[row] % BLOCK_TOKENS
        for kv_head in range(kv_heads):
            for member in range(group):
                query = queries + ((kv_head * rows + row) * group + member) * head_dim
                _rotate(
                    heads + (kv_head * group + member) * head_dim, head_dim, query_norm, has_query_norm, rotation, query
                )
                for k in range(head_dim):
                    query[k] *= scale
            raw_key = heads + (kv_heads * group + kv_head) * head_dim
            _rotate(raw_key, head_dim, key_norm, has_key_norm, rotation, key)
            block = kv + (row_blocks[row] + kv_head * head_stride)
            raw_value, scales = raw_key + kv_heads * head_dim, as_floats(block + 2 * BLOCK_TOKENS * head_dim) + token
            finite = _write(key, head_dim, block + token, BLOCK_TOKENS, scales)
            finite &= _write(raw_value, head_dim, block + (BLOCK_TOKENS + token) * head_dim, 1, scales + BLOCK_TOKENS)
            if not finite:
                overflowed[row] = 1
