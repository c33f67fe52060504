"""Paged attention: one kernel for prefill and decode, which differ in the height of a tile.

A program takes a tile of one span's rows and all the query heads of one KV head, so those heads
read K and V once. Where that leaves the GPU idle, the context is split among programs too. A prefix
that decoding rows share is attended to first, for all of them at once, and each row goes on from there.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hicache.kernels.cuda.pages import scales_view, shape_constants
from hicache.kernels.interface import Attention
from hicache.layout import PageLayout

MAX_SPLITS = 32

_PROGRAMS_PER_MULTIPROCESSOR = 2
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Tiling:
    """How many rows of a span go in one work item."""

    rows: int
    group: int  # query heads for each KV head

    @staticmethod
    def for_prefill(group: int, head_dim: int) -> "Tiling":
        return Tiling(max(_by_head_dim(head_dim, 128, 64, 16) // group, 1), group)

    @property
    def queries(self) -> int:
        return max(triton.next_power_of_2(self.rows * self.group), 16)  # the least that `tl.dot` takes


class SharedPrefixes(NamedTuple):
    """`prefixes.Sharing` has the columns."""

    parts: torch.Tensor
    uses: torch.Tensor


def _by_head_dim(head_dim: int, narrow: int, wide: int, widest: int) -> int:
    """Tiles shrink as heads grow, to fit in shared memory."""
    return narrow if head_dim <= 128 else wide if head_dim <= 256 else widest


def attend(
    qkv: torch.Tensor,
    kv: torch.Tensor,
    layout: PageLayout,
    items: torch.Tensor,
    tables: torch.Tensor,
    out: torch.Tensor,
    tiling: Tiling,
    attention: Attention,
    multiprocessors: int,
    shared: SharedPrefixes | None = None,
) -> None:
    """`items` is [items, 4]: first row, row count, first position, and where the page table starts.

    The launch depends on the number of items alone, so a CUDA graph serves every context length.
    """
    kv_heads, head_dim = layout.kv_heads, layout.head_dim
    splits = min(max(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // (len(items) * kv_heads), 1), MAX_SPLITS)
    block_dim = max(triton.next_power_of_2(head_dim), 16)
    shape = {"KV_HEADS": kv_heads, "GROUP": tiling.group, "HEAD_DIM": head_dim, "BLOCK_DIM": block_dim}

    def launch(count: int, splits: int, queries: int, *arguments: torch.Tensor | None) -> None:
        _attend[(kv_heads, count, splits)](
            *(qkv, kv, scales_view(kv), items, tables, out, *arguments),
            **shape | shape_constants(layout, kv),
            BLOCK_QUERIES=queries,
            PREFIX_QUERIES=prefix_queries,
            ROW_STRIDE=qkv.stride(0),
            SCALE=attention.exponent_scale(head_dim),
            WINDOW=attention.window or 0,
            BLOCK_TOKENS=_by_head_dim(head_dim, 64, 32, 16),
            num_warps=8 if queries >= 128 else 4,
            num_stages=3,
        )

    def new_results(count: int, splits: int, queries: int) -> tuple[torch.Tensor, torch.Tensor]:
        log_totals = qkv.new_empty(count, kv_heads, splits, queries, dtype=torch.float32)
        return log_totals.new_empty(*log_totals.shape, block_dim), log_totals

    prefix_queries = Tiling.for_prefill(tiling.group, head_dim).queries
    prefix: tuple[torch.Tensor | None, ...] = (None, None, None)
    if shared and not attention.window:  # a window leaves little of a prefix to share
        prefix = shared.uses, *new_results(len(shared.parts), 1, prefix_queries)
        launch(len(shared.parts), 1, prefix_queries, *prefix[1:], None, shared.parts, None, None, None)
    results = new_results(len(items), splits, tiling.queries) if splits > 1 else (None, None)
    launch(len(items), splits, tiling.queries, *results, attention.sinks, None, *prefix)
    if splits > 1:
        grid = (kv_heads, len(items), tiling.rows * tiling.group)
        _merge[grid](items, *results, out, splits, **shape, BLOCK_QUERIES=tiling.queries, BLOCK_SPLITS=MAX_SPLITS)


@triton.jit
def _attend(
    qkv: tl.tensor,
    kv: tl.tensor,
    scales: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    uses: tl.tensor,
    prefix_partials: tl.tensor,
    prefix_log_totals: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PREFIX_QUERIES: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    kv_head, item, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if parts is not None:  # noqa: SIM102 (the first is decided when compiling)
        if tl.load(parts + 4 * item + 1) == 0:
            return
    queries, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    if parts is None:
        first_row, row_count = tl.load(items + 4 * item), tl.load(items + 4 * item + 1)
        first_position, table = tl.load(items + 4 * item + 2), tables + tl.load(items + 4 * item + 3)
        rows, start, end = first_row + queries // GROUP, 0, first_position + row_count
        if uses is not None:
            start = tl.load(uses + 4 * item)
    else:  # a part of a prefix, for the rows of several items
        members, row_count = items + 4 * tl.load(parts + 4 * item), tl.load(parts + 4 * item + 1)
        start, end = tl.load(parts + 4 * item + 2), tl.load(parts + 4 * item + 3)
        first_position, table = end, tables + tl.load(members + 3)
        rows = tl.load(members + 4 * (queries // GROUP), queries < row_count * GROUP, 0)

    rows, heads = rows.to(tl.int64), kv_head * GROUP + queries % GROUP
    is_query = queries < row_count * GROUP
    inside = is_query[:, None] & (dims < HEAD_DIM)
    query = tl.load(qkv + (rows * ROW_STRIDE + heads * HEAD_DIM)[:, None] + dims, inside, 0.0)
    positions = first_position + queries // GROUP

    # This program's share of the context, in whole tiles.
    if WINDOW > 0:
        start = tl.maximum(first_position + 1 - WINDOW, 0) // BLOCK_TOKENS * BLOCK_TOKENS
    share = tl.cdiv(end - start, tl.num_programs(2) * BLOCK_TOKENS) * BLOCK_TOKENS
    start += split * share
    end = tl.minimum(start + share, end)
    masked_start = start
    if WINDOW == 0:  # every row sees the tiles before the first row, so they need no mask
        masked_start = tl.maximum(start, tl.minimum(first_position, end) // BLOCK_TOKENS * BLOCK_TOKENS)

    peak = tl.full([BLOCK_QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    mixed = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    if sinks is not None:  # the first split starts with the sink, which has a weight and no value
        peak = tl.where(split == 0, tl.load(sinks + heads) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    if uses is not None:  # the first split starts with what the parts of the prefix gave
        first_part, place = tl.load(uses + 4 * item + 1), tl.load(uses + 4 * item + 3)
        for part in range(first_part, first_part + tl.where(split == 0, tl.load(uses + 4 * item + 2), 0)):
            slots = (part * KV_HEADS + kv_head) * PREFIX_QUERIES + place * GROUP + queries
            log_total = tl.load(prefix_log_totals + slots, is_query, 0.0)
            new_peak = tl.maximum(peak, log_total)
            weight, decay = tl.exp2(log_total - new_peak), tl.exp2(peak - new_peak)
            mean = tl.load(prefix_partials + slots[:, None] * BLOCK_DIM + dims, is_query[:, None], 0.0)
            peak, total, mixed = new_peak, total * decay + weight, mixed * decay[:, None] + mean * weight[:, None]
    for MASKED in tl.static_range(2):
        for tile in range(masked_start if MASKED else start, end if MASKED else masked_start, BLOCK_TOKENS):
            tokens = tile + tl.arange(0, BLOCK_TOKENS)
            exists = tokens < end if MASKED else tl.full([BLOCK_TOKENS], True, tl.int1)
            pages = tl.load(table + tokens // PAGE_SIZE, exists, 0).to(tl.int64)
            head = pages * PAGE_STRIDE + kv_head * HEAD_STRIDE
            keys = kv + (head + tokens % PAGE_SIZE * HEAD_DIM)[:, None] + dims
            readable = exists[:, None] & (dims < HEAD_DIM)
            scores = tl.dot(query, tl.trans(tl.load(keys, readable, 0).to(query.dtype))) * SCALE
            if scales is not None:
                key_scales = scales + (head + 2 * PAGE_SIZE * HEAD_DIM) // 4 + tokens % PAGE_SIZE
                scores *= tl.load(key_scales, exists, 0.0)[None, :]
            if MASKED:
                distance = positions[:, None] - tokens[None, :]
                visible = exists[None, :] & (distance >= 0)
                if WINDOW > 0:
                    visible &= distance < WINDOW
                scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a row may have seen nothing yet
            weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
            values = tl.load(keys + PAGE_SIZE * HEAD_DIM, readable, 0)
            if scales is not None:
                values = values * tl.load(key_scales + PAGE_SIZE, exists, 0.0)[:, None]
            mixed = tl.dot(weights.to(query.dtype), values.to(query.dtype), mixed * decay[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)
    mixed /= total[:, None]
    if partials is None:
        tl.store(out + ((rows * GROUP * KV_HEADS + heads) * HEAD_DIM)[:, None] + dims, mixed, inside)
    else:
        slots = ((item * KV_HEADS + kv_head) * tl.num_programs(2) + split) * BLOCK_QUERIES + queries
        tl.store(partials + slots[:, None] * BLOCK_DIM + dims, mixed, is_query[:, None])
        tl.store(log_totals + slots, peak + tl.log2(total), is_query)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    items: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    kv_head, item, query = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if query >= tl.load(items + 4 * item + 1) * GROUP:
        return
    each_split, dims = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    slots = ((item * KV_HEADS + kv_head) * splits + each_split) * BLOCK_QUERIES + query
    logs = tl.load(log_totals + slots, each_split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    parts = tl.load(partials + slots[:, None] * BLOCK_DIM + dims[None, :], (each_split < splits)[:, None], 0.0)
    row = (tl.load(items + 4 * item) + query // GROUP).to(tl.int64)
    target = out + ((row * KV_HEADS + kv_head) * GROUP + query % GROUP) * HEAD_DIM + dims
    tl.store(target, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), dims < HEAD_DIM)
