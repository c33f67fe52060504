"""What the cache asks of a store. A store sees keys and bytes, never tokens or text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Checksums = tuple[int, ...]  # one for each equal slice of a page


@dataclass(frozen=True)
class Run:
    """Pages of which each continues the one before."""

    keys: Sequence[bytes]
    parent: bytes  # the key before the first
    depth: int  # how many pages come before the first; with none, `parent` is a root
    tenant: bytes

    def after(self, count: int) -> "Run":
        return Run(self.keys[count:], self.keys[count - 1], self.depth + count, self.tenant) if count else self


@dataclass(frozen=True)
class Usage:
    pages: int
    used_bytes: int
    capacity_bytes: int
    evicted_pages: int  # by this process


class Store(Protocol):
    """Called from several threads. Any method may raise, which the cache counts as a fault.

    Data is [pages, page_bytes], aligned to 4 KiB.
    """

    def count_present(self, keys: Sequence[bytes]) -> int:
        """How many of the leading keys are stored."""

    def read(self, keys: Sequence[bytes], out: np.ndarray) -> list[Checksums | None]:
        """Read the leading keys that are stored. None stands for a page whose bytes are lost."""

    def write(self, run: Run, data: np.ndarray, checksums: Sequence[Checksums]) -> int:
        """Returns how many of the leading pages are now stored. None is stored without its parent."""

    def touch(self, key: bytes) -> None:
        """Note a use of the page. Does no I/O."""

    def delete(self, key: bytes) -> None:
        """Delete the page and all that continue it."""

    def usage(self) -> Usage: ...

    def close(self) -> None: ...
