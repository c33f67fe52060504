"""The GPU's pool, and the kernel that converts pages to and from the host's layout as it moves them.

The kernel addresses pinned host memory directly. One launch moves any number of scattered
pages, where the copy engine would need a call for each piece of each.
"""

import torch
import triton
import triton.language as tl

from hicache.layout import BLOCK_TOKENS, PageLayout

_PROGRAMS = 48  # enough requests in flight to fill PCIe, and few enough to leave room for the step


def allocate_pool(layout: PageLayout, capacity: int, device: torch.device) -> torch.Tensor:
    """[layers, pages, kv_heads, K or V, page_size, head_dim]"""
    shape = (layout.layers, capacity, layout.kv_heads, 2, layout.page_size, layout.head_dim)
    return torch.empty(shape, dtype=layout.dtype, device=device)


def move(pool: torch.Tensor, host: torch.Tensor, pairs: torch.Tensor, layers: range, to_device: bool) -> None:
    """`host` is [pages, page_bytes]; `pairs` is [count, 2]: a device page and a host page."""
    _, capacity, kv_heads, _, page_size, head_dim = pool.shape
    block_count = len(pairs) * kv_heads * len(layers) * page_size // BLOCK_TOKENS
    _move[(min(block_count, _PROGRAMS),)](
        *(pool.view(torch.int16), host.view(torch.int16), pairs, block_count, capacity, layers.start, len(layers)),
        slice_elements=host.shape[1] // kv_heads // 2,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAGE_SIZE=page_size,
        TOKENS=BLOCK_TOKENS,
        BLOCK_DIM=triton.next_power_of_2(head_dim),
        TO_DEVICE=to_device,
    )


@triton.jit(do_not_specialize=["block_count", "capacity", "first_layer", "layer_count"])
def _move(
    pool: tl.tensor,
    host: tl.tensor,
    pairs: tl.tensor,
    block_count: tl.tensor,
    capacity: tl.tensor,
    first_layer: tl.tensor,
    layer_count: tl.tensor,
    slice_elements: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TO_DEVICE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = PAGE_SIZE // TOKENS
    tokens, dims = tl.arange(0, TOKENS), tl.arange(0, BLOCK_DIM)
    by_token, by_token_inside = tokens[:, None] * HEAD_DIM + dims[None, :], dims[None, :] < HEAD_DIM
    by_dim, by_dim_inside = dims[:, None] * TOKENS + tokens[None, :], dims[:, None] < HEAD_DIM
    for index in range(tl.program_id(0), block_count, tl.num_programs(0)):  # in the host's order
        block, layer = index % BLOCKS, first_layer + index // BLOCKS % layer_count
        head, pair = index // BLOCKS // layer_count % KV_HEADS, index // BLOCKS // layer_count // KV_HEADS
        page = layer.to(tl.int64) * capacity + tl.load(pairs + 2 * pair)
        device_keys = pool + ((page * KV_HEADS + head) * 2 * PAGE_SIZE + block * TOKENS) * HEAD_DIM + by_token
        device_values = device_keys + PAGE_SIZE * HEAD_DIM
        host_slice = host + (tl.load(pairs + 2 * pair + 1).to(tl.int64) * KV_HEADS + head) * slice_elements
        host_block = host_slice + (layer * BLOCKS + block) * 2 * TOKENS * HEAD_DIM
        host_keys, host_values = host_block + by_dim, host_block + TOKENS * HEAD_DIM + by_token
        if TO_DEVICE:
            keys, values = tl.load(host_keys, by_dim_inside), tl.load(host_values, by_token_inside)
            tl.store(device_keys, tl.trans(keys), by_token_inside)
            tl.store(device_values, values, by_token_inside)
        else:
            keys, values = tl.load(device_keys, by_token_inside), tl.load(device_values, by_token_inside)
            tl.store(host_keys, tl.trans(keys), by_dim_inside)
            tl.store(host_values, values, by_token_inside)
