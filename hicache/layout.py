"""The bytes of a KV page, shared by the CPU kernels, the host pool and the stores.

    page  = [kv_heads] slices, each padded to 4 KiB
    slice = [layers, page_size / 16] blocks
    block = keys [head_dim, 16 tokens], then values [16 tokens, head_dim]
            and, for int8, float32 scales: [16] for the keys, then [16] for the values

A head's slice is contiguous, so it can be read and verified on its own. Where a model has heads of two
shapes, the slices of the second follow those of the first.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

BLOCK_TOKENS = 16
ALIGNMENT_BYTES = 4096
LINE_FLOATS = 32  # recurrent state lies in ordinary pages, as lines of float32


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class StateUse(NamedTuple):
    """What a span does with its sequence's recurrent state."""

    pages: list[int]  # they hold the state before the span, which at position 0 is zero instead
    saves: list[tuple[int, list[int]]]  # rising positions, and pages for the state there; only the last may be `pages`
    first_written: int = 0  # the state may lag behind the KV, which before this position is left as it is


class PagePart(NamedTuple):
    """The layers of one shape."""

    number: int
    layout: "PageLayout"
    first_layer: int
    start_bytes: int


@dataclass(frozen=True)
class PageLayout:
    layers: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: torch.dtype
    tail: "PageLayout | None" = None  # the last of the layers, if their heads have another shape
    state_lines: int = 0  # of one sequence's recurrent state

    @functools.cached_property
    def parts(self) -> list[PagePart]:
        if not self.tail:
            return [PagePart(0, self, 0, 0)]
        first = replace(self, layers=self.layers - self.tail.layers, tail=None)
        return [PagePart(0, first, 0, 0), PagePart(1, self.tail, first.layers, first.page_bytes)]

    def part_of(self, layer: int) -> PagePart:
        return self.parts[-1] if layer >= self.parts[-1].first_layer else self.parts[0]

    @property
    def is_quantised(self) -> bool:
        return self.dtype == torch.int8

    @property
    def token_elements(self) -> int:
        """For one head in one layer."""
        return 2 * (self.head_dim + torch.float32.itemsize * self.is_quantised)

    @property
    def block_elements(self) -> int:
        return BLOCK_TOKENS * self.token_elements

    @property
    def layer_elements(self) -> int:
        return self.page_size * self.token_elements

    @property
    def slice_bytes(self) -> int:
        return round_up(self.layers * self.layer_elements * self.dtype.itemsize, ALIGNMENT_BYTES)

    @property
    def page_bytes(self) -> int:
        if self.tail:  # stores cut a page into `kv_heads` equal pieces
            return round_up(sum(part.layout.page_bytes for part in self.parts), self.kv_heads * ALIGNMENT_BYTES)
        return self.kv_heads * self.slice_bytes

    @property
    def page_lines(self) -> int:
        """No line straddles two layers, which lie apart on a GPU."""
        return self.layers * (self.kv_heads * self.layer_elements * self.dtype.itemsize // (4 * LINE_FLOATS))

    @property
    def state_pages(self) -> int:
        return ceil_div(self.state_lines, self.page_lines)

    def blocks(self, memory: torch.Tensor) -> torch.Tensor:
        """View [pages, page_bytes] of one shape as [pages, kv_heads, layers, blocks, block_elements]."""
        slices = memory.view(self.dtype).unflatten(1, (self.kv_heads, -1))
        unpadded = slices[..., : self.layers * self.layer_elements]
        return unpadded.unflatten(2, (self.layers, -1, self.block_elements))
