"""Kernels that treat each row on its own: norm, activation, and RoPE with the KV write."""

import torch
import triton
import triton.language as tl

from hicache.kernels.cuda.pages import scales_view, shape_constants
from hicache.kernels.interface import Activation, Attention, Norm
from hicache.layout import PageLayout

_ACTIVATION_BLOCK = 1024


def normalise(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    out, width = torch.empty_like(x), x.shape[1]
    block = triton.next_power_of_2(width)
    _normalise[(len(x),)](
        x, norm.weight, norm.bias, out, norm.epsilon, WIDTH=width, BLOCK=block, num_warps=8 if block > 2048 else 4
    )
    return out


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * tl.load(weight + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(out + at, values, inside)


def activate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    rows, width = len(x), x.shape[1] // (1 + activation.gated)
    out, grid = x.new_empty(rows, width), (rows, triton.cdiv(width, _ACTIVATION_BLOCK))
    constants = (*activation.coefficients, activation.limit, activation.shift, activation.gated)
    _activate[grid](x, out, *constants, WIDTH=width, BLOCK=_ACTIVATION_BLOCK)
    return out


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    P: tl.constexpr,
    Q: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    R: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x += row * (2 * WIDTH if GATED else WIDTH) + columns
    values = tl.load(x, inside, 0.0).to(tl.float32)
    if LIMIT is not None:
        values = tl.where(values > LIMIT, LIMIT, values)
    values = (P + Q * values) * tl.sigmoid(values * (A + B * values * values)) + R
    if GATED:
        factors = tl.load(x + WIDTH, inside, 0.0).to(tl.float32)
        if LIMIT is not None:
            factors = tl.clamp(factors, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        values *= factors + SHIFT
    tl.store(out + row * WIDTH + columns, values, inside)


def rope(
    qkv: torch.Tensor,
    kv: torch.Tensor,
    layout: PageLayout,
    rows: torch.Tensor,
    rotations: torch.Tensor,
    attention: Attention,
    overflowed: torch.Tensor,
) -> None:
    """Rotate the queries in place, and write K and V to one layer's pages.

    `rows` is [rows, 4]: token, position, page and span. The page is -1 for padding, and -2 if the KV is there already.
    """
    kv_heads, head_dim = layout.kv_heads, layout.head_dim
    heads, norms = attention.heads, attention.head_norms
    _rope[(len(qkv),)](
        *(qkv, kv, scales_view(kv), rows, rotations, overflowed),
        *[*(norm.weight for norm in norms), None, None, None][:3],
        *(norms[0].epsilon if norms else 0.0, *attention.growth, attention.writes),
        TURNING=rotations.shape[1] // 2,
        HEADS=heads,
        **shape_constants(layout, kv),
        BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_KV_HEADS=triton.next_power_of_2(kv_heads),
        BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
    )


@triton.jit
def _rope(
    qkv: tl.tensor,
    kv: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    rotations: tl.tensor,
    overflowed: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    epsilon: tl.tensor,
    GROWTH: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr,
    WRITES: tl.constexpr,
    TURNING: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(rows + 4 * row + 1).to(tl.int64)
    page = tl.load(rows + 4 * row + 2).to(tl.int64)
    if page == -1:
        return
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    rotation, turns = rotations + position * 2 * TURNING + pairs, pairs < TURNING
    cos, sin = tl.load(rotation, turns, 1.0), tl.load(rotation + TURNING, turns, 0.0)
    lows, highs = pairs, pairs + HALF
    if TURNING < HALF:  # the dimensions that stay still are paired too, and turned by no angle
        lows, highs = tl.where(turns, pairs, pairs + TURNING), tl.where(turns, pairs + TURNING, highs)
    qkv += row * (HEADS + 2 * KV_HEADS if WRITES else HEADS) * HEAD_DIM

    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    queries, inside = qkv + heads * HEAD_DIM, (heads < HEADS) & (pairs < HALF)
    low, high = _rotate(queries, inside, lows, highs, cos, sin, query_norm, epsilon, HEAD_DIM)
    if GROWTH != 0:
        factor = 1 + GROWTH * tl.log(1.0 + position // GROWTH_PERIOD)
        low, high = low * factor, high * factor
    tl.debug_barrier()  # several threads may hold a value: all must read it before any overwrites it
    tl.store(queries + lows, low, inside)
    tl.store(queries + highs, high, inside)
    if (page < 0) | (not WRITES):
        return

    kv_heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
    keys, kv_inside = qkv + (HEADS + kv_heads) * HEAD_DIM, (kv_heads < KV_HEADS) & (pairs < HALF)
    key_low, key_high = _rotate(keys, kv_inside, lows, highs, cos, sin, key_norm, epsilon, HEAD_DIM)
    values = keys + KV_HEADS * HEAD_DIM
    value_low, value_high = _load_head(values, kv_inside, lows, highs, value_norm, epsilon, HEAD_DIM)
    head, token = page * PAGE_STRIDE + kv_heads * HEAD_STRIDE, position % PAGE_SIZE
    if scales is not None:
        scales += (head + 2 * PAGE_SIZE * HEAD_DIM) // 4 + token
        key_low, key_high = _quantise(key_low, key_high, scales, kv_heads < KV_HEADS)
        value_low, value_high = _quantise(value_low, value_high, scales + PAGE_SIZE, kv_heads < KV_HEADS)
    target = kv + head + token * HEAD_DIM
    faults = _write(target + lows, key_low, kv_inside) + _write(target + highs, key_high, kv_inside)
    target += PAGE_SIZE * HEAD_DIM
    faults += _write(target + lows, value_low, kv_inside) + _write(target + highs, value_high, kv_inside)
    if tl.sum(faults) > 0:
        tl.store(overflowed + tl.load(rows + 4 * row + 3), 1)


@triton.jit
def _rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low, high = _load_head(heads, inside, lows, highs, norm, epsilon, HEAD_DIM)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _load_head(
    heads: tl.tensor,
    inside: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(heads + lows, inside, 0.0).to(tl.float32)
    high = tl.load(heads + highs, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_DIM + epsilon)[:, None]
        low *= scale * tl.load(norm + lows, highs < HEAD_DIM, 0.0)
        high *= scale * tl.load(norm + highs, highs < HEAD_DIM, 0.0)
    return low, high


@triton.jit
def _quantise(low: tl.tensor, high: tl.tensor, scales: tl.tensor, is_head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whole numbers within ±127. What is not finite comes out as NaN."""
    scale = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1)[:, None] / 127
    tl.store(scales, scale, is_head)
    scale = tl.maximum(scale, 1e-30)
    return tl.floor(low / scale + 0.5), tl.floor(high / scale + 0.5)


@triton.jit
def _write(target: tl.tensor, values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Returns 1 where a value is not finite, before or after rounding."""
    rounded = values.to(target.dtype.element_ty)
    tl.store(target, rounded, inside)
    return tl.where(tl.abs(rounded.to(tl.float32)) + 0.0 * values.to(tl.float32) < float("inf"), 0, 1)
