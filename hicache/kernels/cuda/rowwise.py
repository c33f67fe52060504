"""Kernels that treat each row on its own: norm, activation, and RoPE with the KV write."""

import torch
import triton
import triton.language as tl

from hicache.kernels.cuda.pages import scales_view, shape_constants
from hicache.kernels.interface import Norm
from hicache.layout import PageLayout

_ACTIVATION_BLOCK = 1024


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    out, width = torch.empty_like(x), x.shape[1]
    block = triton.next_power_of_2(width)
    _rms_norm[(len(x),)](x, weight, out, epsilon, WIDTH=width, BLOCK=block, num_warps=8 if block > 2048 else 4)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(out + at, values * scale * tl.load(weight + columns, inside), inside)


def silu_gate(gate_up: torch.Tensor) -> torch.Tensor:
    """[rows, 2 * width] to [rows, width]."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _silu_gate[(rows, triton.cdiv(width, _ACTIVATION_BLOCK))](gate_up, out, WIDTH=width, BLOCK=_ACTIVATION_BLOCK)
    return out


@triton.jit
def _silu_gate(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def rope(
    qkv: torch.Tensor,
    kv: torch.Tensor,
    layout: PageLayout,
    rows: torch.Tensor,
    rotations: torch.Tensor,
    query_norm: Norm | None,
    key_norm: Norm | None,
    overflowed: torch.Tensor,
) -> None:
    """Rotate the queries in place, and write K and V to one layer's pages.

    `rows` is [rows, 4]: token, position, page and span. A row whose page is negative is padding.
    """
    kv_heads, head_dim = layout.kv_heads, layout.head_dim
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    _rope[(len(qkv),)](
        *(qkv, kv, scales_view(kv), rows, rotations, overflowed),
        *((query_norm.weight, query_norm.epsilon) if query_norm else (None, 0.0)),
        *((key_norm.weight, key_norm.epsilon) if key_norm else (None, 0.0)),
        HEADS=heads,
        **shape_constants(layout),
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
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(rows + 4 * row + 1).to(tl.int64)
    page = tl.load(rows + 4 * row + 2).to(tl.int64)
    if page < 0:
        return
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    rotation = rotations + position * 2 * HALF
    qkv += row * (HEADS + 2 * KV_HEADS) * 2 * HALF

    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    queries, inside = qkv + heads * 2 * HALF + pairs, (heads < HEADS) & (pairs < HALF)
    low, high = _rotate(queries, inside, pairs, rotation, query_norm, query_epsilon, HALF)
    tl.debug_barrier()  # several threads may hold a value: all must read it before any overwrites it
    tl.store(queries, low, inside)
    tl.store(queries + HALF, high, inside)

    kv_heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
    keys, kv_inside = qkv + (HEADS + kv_heads) * 2 * HALF + pairs, (kv_heads < KV_HEADS) & (pairs < HALF)
    key_low, key_high = _rotate(keys, kv_inside, pairs, rotation, key_norm, key_epsilon, HALF)
    values = keys + KV_HEADS * HEAD_DIM
    value_low, value_high = tl.load(values, kv_inside, 0.0), tl.load(values + HALF, kv_inside, 0.0)
    head, token = (page * KV_HEADS + kv_heads) * HEAD_STRIDE, position % PAGE_SIZE
    if scales is not None:
        scales += (head + 2 * PAGE_SIZE * HEAD_DIM) // 4 + token
        key_low, key_high = _quantise(key_low, key_high, scales, kv_heads < KV_HEADS)
        value_low, value_high = _quantise(value_low, value_high, scales + PAGE_SIZE, kv_heads < KV_HEADS)
    target = kv + head + token * HEAD_DIM + pairs
    faults = _write(target, key_low, kv_inside) + _write(target + HALF, key_high, kv_inside)
    target += PAGE_SIZE * HEAD_DIM
    faults += _write(target, value_low, kv_inside) + _write(target + HALF, value_high, kv_inside)
    if tl.sum(faults) > 0:
        tl.store(overflowed + tl.load(rows + 4 * row + 3), 1)


@triton.jit
def _rotate(
    heads: tl.tensor,
    inside: tl.tensor,
    pairs: tl.tensor,
    rotation: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(heads, inside, 0.0).to(tl.float32)
    high = tl.load(heads + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= scale * tl.load(norm + pairs, pairs < HALF, 0.0)
        high *= scale * tl.load(norm + HALF + pairs, pairs < HALF, 0.0)
    cos = tl.load(rotation + pairs, pairs < HALF, 0.0)
    sin = tl.load(rotation + HALF + pairs, pairs < HALF, 0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _quantise(low: tl.tensor, high: tl.tensor, scales: tl.tensor, is_head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whole numbers within ±127. What is not finite comes out as NaN."""
    low, high = low.to(tl.float32), high.to(tl.float32)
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
