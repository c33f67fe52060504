"""The bytes behind a pool, and copies between them."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from hicache.system import aligned_rows

if TYPE_CHECKING:  # `hicache plan` runs the tiers without waiting for torch
    import torch

    from hicache.layout import PageLayout

_PREFAULT_BYTES = 128 << 20


class PageMemory(Protocol):
    """Pages go in and out as rows of [pages, page_bytes], in the layout of `hicache.layout`."""

    layout: PageLayout
    capacity: int

    def read(self, pages: Sequence[int], out: np.ndarray) -> None: ...


class DeviceMemory(PageMemory, Protocol):
    """Copies return at once; a future says when the pages may be reused."""

    steps_await_loads: bool  # whether a step may be launched on pages that are still being loaded

    def fence(self) -> Callable[[], None]:
        """The result blocks until the device has finished all that it has been given so far."""

    def new_buffer(self, page_count: int) -> np.ndarray:
        """Rows that `read`, `write` and direct I/O can all use."""

    def write(self, pages: Sequence[int], data: np.ndarray) -> None: ...

    def copy(self, source: int, target: int) -> None:
        """Within the device, ahead of the next step."""

    def load(self, host: RamPages, host_pages: list[int], pages: list[int]) -> Future[None]: ...

    def offload(self, pages: list[int], host: RamPages, host_pages: list[int]) -> Future[None]: ...


class RamPages:
    def __init__(self, layout: PageLayout, capacity: int, rows: np.ndarray | None = None) -> None:
        self.layout = layout
        self.capacity = capacity
        # A spare page at the end lets vector loads run past the last value.
        self.rows = aligned_rows(capacity + 1, layout.page_bytes)[:capacity] if rows is None else rows

    @cached_property
    def tensor(self) -> torch.Tensor:
        import torch

        return torch.from_numpy(self.rows)

    def read(self, pages: Sequence[int], out: np.ndarray) -> None:
        for row, page in zip(out, pages, strict=True):
            row[:] = self.rows[page]

    def usable_pages(self, wanted: int) -> int:
        """How many of the first pages the device can copy to now, given a hint of what is needed."""
        return self.capacity


class CpuDevicePages(RamPages):
    """On a CPU the device pool is RAM too, and a thread stands in for the copy engine."""

    steps_await_loads = False

    def __init__(self, layout: PageLayout, capacity: int, copier: Executor) -> None:
        super().__init__(layout, capacity)
        self._copier = copier
        # In a virtual machine, touching new memory can take longer than reading it from disk.
        self.rows.reshape(-1)[: _PREFAULT_BYTES : mmap.PAGESIZE] = 0

    def fence(self) -> Callable[[], None]:
        return lambda: None  # a step has ended by the time it returns

    def new_buffer(self, page_count: int) -> np.ndarray:
        return aligned_rows(page_count, self.layout.page_bytes)

    def write(self, pages: Sequence[int], data: np.ndarray) -> None:
        self.rows[list(pages)] = data

    def copy(self, source: int, target: int) -> None:
        _copy(self, [source], self, [target])

    def load(self, host: RamPages, host_pages: list[int], pages: list[int]) -> Future[None]:
        return self._copier.submit(_copy, host, host_pages, self, pages)

    def offload(self, pages: list[int], host: RamPages, host_pages: list[int]) -> Future[None]:
        return self._copier.submit(_copy, self, pages, host, host_pages)


def _copy(source: RamPages, source_pages: list[int], target: RamPages, target_pages: list[int]) -> None:
    for source_page, target_page in zip(source_pages, target_pages, strict=True):
        target.rows[target_page] = source.rows[source_page]
