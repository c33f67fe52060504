"""Kernels that treat each row on its own: norms, activations, and RoPE with the KV write."""

import math

import numpy as np

from hicache.kernels.cpu.pointers import Pointer, as_floats, inlined, is_int8, stack_floats, subroutine
from hicache.kernels.cpu.simd import (
    LANES,
    Floats,
    exp2,
    fma,
    keep_first,
    lane_sum,
    load,
    load_tile,
    maximum,
    minimum,
    store,
    store_tile,
    zeros,
)
from hicache.layout import BLOCK_TOKENS

MAX_HEAD_DIM = 512
_FLOAT16_OVERFLOW = 65520.0
_TINY = np.float32(1e-30)
_LOG2_E = math.log2(math.e)


@inlined
def sum_of_squares(x: Pointer, width: int) -> float:
    squares = zeros(1, LANES)
    for k in range(0, width, LANES):
        values = keep_first(load(x + k), width - k, 0.0)
        squares = fma(values, values, squares)
    return lane_sum(squares)


@subroutine
def normalise(x: Pointer, width: int, weight: Pointer, epsilon: float, out: Pointer) -> None:
    scale = np.float32(1.0 / math.sqrt(sum_of_squares(x, width) / width + epsilon))
    for k in range(width):
        out[k] = x[k] * scale * weight[k]


def rms_norm(
    first_row: int,
    end_row: int,
    _rows: int,
    x: Pointer,
    stride: int,
    width: int,
    weight: Pointer,
    epsilon: Pointer,
    out: Pointer,
) -> None:
    for row in range(first_row, end_row):
        normalise(x + row * stride, width, weight, epsilon[0], out + row * stride)


def layer_norm(
    first_row: int,
    end_row: int,
    _rows: int,
    x: Pointer,
    stride: int,
    width: int,
    weight: Pointer,
    epsilon: Pointer,
    out: Pointer,
    bias: Pointer,
) -> None:
    for row in range(first_row, end_row):
        source, target, totals = x + row * stride, out + row * stride, zeros(1, LANES)
        for k in range(0, width, LANES):
            totals = totals + keep_first(load(source + k), width - k, 0.0)
        mean = lane_sum(totals) / width
        for k in range(0, width, LANES):
            store(target + k, load(source + k) - mean)
        normalise(target, width, weight, epsilon[0], target)
        for k in range(width):
            target[k] += bias[k]


@inlined
def times_sigmoid(factors: Floats, x: Floats) -> Floats:
    return factors / (1.0 + exp2(maximum(x, -80.0) * -_LOG2_E))


def activate(
    first_row: int,
    end_row: int,
    _rows: int,
    x: Pointer,
    stride: int,
    coefficients: Pointer,
    width: int,
    factor_column: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """`coefficients` is an `Activation`'s, then its limit and shift. `factor_column` is 0 unless it is gated."""
    p, q, a, b, r = coefficients[0], coefficients[1], coefficients[2], coefficients[3], coefficients[4]
    limit, shift = coefficients[5], coefficients[6]
    for row in range(first_row, end_row):
        for k in range(0, width, LANES):
            values = minimum(limit, load(x + (row * stride + k)))
            values = times_sigmoid(fma(values, q, p), values * fma(values * b, values, a)) + r
            if factor_column:
                factors = load(x + (row * stride + factor_column + k))
                values = values * (maximum(-limit, minimum(limit, factors)) + shift)
            store(out + (row * out_stride + k), values)


def scale_rows(first_row: int, end_row: int, _rows: int, x: Pointer, stride: int, factor: Pointer) -> None:
    for k in range(first_row * stride, end_row * stride, LANES):
        store(x + k, load(x + k) * factor[0])


def multiply_rows(
    first_row: int,
    end_row: int,
    _rows: int,
    x: Pointer,
    stride: int,
    factors: Pointer,
    factor_stride: int,
    broadcasts: int,
) -> None:
    for row in range(first_row, end_row):
        own = factors + row * factor_stride
        for k in range(0, stride, LANES):
            target = x + (row * stride + k)
            store(target, load(target) * own[0] if broadcasts else load(target) * load(own + k))


def add_rows(first_row: int, end_row: int, _rows: int, x: Pointer, stride: int, residual: Pointer) -> None:
    for k in range(first_row * stride, end_row * stride, LANES):
        store(residual + k, load(residual + k) + load(x + k))


def gather_columns(
    first_row: int,
    end_row: int,
    _rows: int,
    x: Pointer,
    stride: int,
    width: int,
    sources: Pointer,
    out: Pointer,
    out_stride: int,
) -> None:
    for row in range(first_row, end_row):
        for k in range(width):
            out[row * out_stride + k] = x[row * stride + sources[k]]


def gather_rows(
    first_row: int, end_row: int, _rows: int, x: Pointer, stride: int, sources: Pointer, out: Pointer
) -> None:
    for row in range(first_row, end_row):
        for k in range(0, stride, LANES):
            store(out + (row * stride + k), load(x + (sources[row] * stride + k)))


@inlined
def _normalised_if(wanted: bool, x: Pointer, width: int, weight: Pointer, epsilon: float, out: Pointer) -> Pointer:
    if not wanted:
        return x
    normalise(x, width, weight, epsilon, out)
    return out


@subroutine
def _rotate(head: Pointer, head_dim: int, rotation: Pointer, pairs: int, out: Pointer) -> None:
    for k in range(pairs):
        low, high, cos, sin = head[k], head[pairs + k], rotation[k], rotation[pairs + k]
        out[k] = low * cos - high * sin
        out[pairs + k] = high * cos + low * sin
    for k in range(2 * pairs, head_dim):
        out[k] = head[k]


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
    pairs: int,
    constants: Pointer,
    norm_count: int,
    query_norm: Pointer,
    key_norm: Pointer,
    value_norm: Pointer,
    writes: int,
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

    `constants` is the queries' scale, which makes attention's scores exponents of 2, the norms' epsilon,
    and the scores' growth with its period.
    """
    key, scratch, epsilon = stack_floats(MAX_HEAD_DIM), stack_floats(MAX_HEAD_DIM), constants[1]
    for row in range(first_row, end_row):
        heads = qkv + row * qkv_stride
        rotation, token = rotations + positions[row] * 2 * pairs, positions[row] % BLOCK_TOKENS
        scale = np.float32(constants[0] * (1 + constants[2] * math.log1p(positions[row] // int(constants[3]))))
        for kv_head in range(kv_heads):
            for member in range(group):
                query = queries + ((kv_head * rows + row) * group + member) * head_dim
                raw = heads + (kv_head * group + member) * head_dim
                raw = _normalised_if(norm_count > 0, raw, head_dim, query_norm, epsilon, scratch)
                _rotate(raw, head_dim, rotation, pairs, query)
                for k in range(head_dim):
                    query[k] *= scale
            if not writes or row_blocks[row] < 0:
                continue
            raw = heads + (kv_heads * group + kv_head) * head_dim
            _rotate(
                _normalised_if(norm_count > 1, raw, head_dim, key_norm, epsilon, scratch),
                head_dim,
                rotation,
                pairs,
                key,
            )
            value = _normalised_if(norm_count > 2, raw + kv_heads * head_dim, head_dim, value_norm, epsilon, scratch)
            block = kv + (row_blocks[row] + kv_head * head_stride)
            scales = as_floats(block + 2 * BLOCK_TOKENS * head_dim) + token
            finite = _write(key, head_dim, block + token, BLOCK_TOKENS, scales)
            finite &= _write(value, head_dim, block + (BLOCK_TOKENS + token) * head_dim, 1, scales + BLOCK_TOKENS)
            if not finite:
                overflowed[row] = 1
