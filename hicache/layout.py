"""The bytes of a KV page, shared by the CPU kernels, the host pool and the stores.

    page  = [kv_heads] slices, each padded to 4 KiB
    slice = [layers, page_size / 16] blocks
    block = keys [head_dim, 16 tokens], then values [16 tokens, head_dim]

A head's slice is contiguous, so it can be read and verified on its own.
"""

from dataclasses import dataclass

import torch

BLOCK_TOKENS = 16
ALIGNMENT_BYTES = 4096


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class PageLayout:
    layers: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: torch.dtype

    @property
    def block_elements(self) -> int:
        return 2 * BLOCK_TOKENS * self.head_dim

    @property
    def layer_elements(self) -> int:
        return 2 * self.page_size * self.head_dim

    @property
    def slice_bytes(self) -> int:
        return round_up(self.layers * self.layer_elements * self.dtype.itemsize, ALIGNMENT_BYTES)

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * self.slice_bytes

    def blocks(self, memory: torch.Tensor) -> torch.Tensor:
        """View [pages, page_bytes] as [pages, kv_heads, layers, blocks, block_elements]."""
        slices = memory.view(self.dtype).unflatten(1, (self.kv_heads, -1))
        unpadded = slices[..., : self.layers * self.layer_elements]
        return unpadded.unflatten(2, (self.layers, -1, self.block_elements))
