"""What the cache asks of a store. A store sees keys and bytes, never tokens or text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import xxhash

from hicache.radix.policies import Policy

Checksums = tuple[int, ...]  # one for each equal slice of a page


def checksums(key: bytes, page: np.ndarray, slices: int) -> Checksums:
    """Seeded by key and place, so that the right bytes under the wrong key fail too."""
    seed, parts = int.from_bytes(key[:8], "little"), page.reshape(slices, -1)
    return tuple(xxhash.xxh3_64_intdigest(part.data, seed ^ place) for place, part in enumerate(parts))


@dataclass(frozen=True)
class Run:
    """Pages of which each continues the one before."""

    keys: Sequence[bytes]
    parent: bytes  # the key before the first
    depth: int  # how many pages come before the first; with none, `parent` is a root
    tenant: bytes
    reuse_kinds: Sequence[int] = ()  # the eviction policy's class for each page

    def after(self, count: int) -> "Run":
        parent = self.keys[count - 1] if count else self.parent
        return Run(self.keys[count:], parent, self.depth + count, self.tenant, self.reuse_kinds[count:])


@dataclass(frozen=True)
class StoreLimits:
    capacity_bytes: int | None = None  # None: what the directory was last given, or a default
    ttl_s: float | None = None  # since a page's last use
    daily_write_bytes: int | None = None


@dataclass(frozen=True)
class Usage:
    pages: int
    used_bytes: int
    capacity_bytes: int
    evicted_pages: int  # by this process
    written_today_bytes: int


class Store(Protocol):
    """Called from several threads. Any method may raise, which the cache counts as a fault.

    Data is [pages, page_bytes], aligned to 4 KiB. The deleting methods return how many pages went.
    """

    limits: StoreLimits
    policy: Policy  # its `stored_worth` orders eviction

    def count_present(self, keys: Sequence[bytes]) -> int:
        """How many of the leading keys are stored."""

    def has_children(self, key: bytes) -> bool: ...

    def read(self, keys: Sequence[bytes], out: np.ndarray) -> list[Checksums | None]:
        """Read the leading keys that are stored. None stands for a page whose bytes are lost."""

    def write(self, run: Run, data: np.ndarray, checksums: Sequence[Checksums]) -> int:
        """Returns how many of the leading pages are now stored. No page is stored without its parent."""

    def touch(self, key: bytes, reuse_kind: int = 0) -> None:
        """Note a use of the page and those before it, which are of at least that kind. Does no I/O."""

    def pin(self, key: bytes, seconds: float) -> bool:
        """Keep the page and those before it, unless pins would then take over half of the store."""

    def delete(self, key: bytes) -> int:
        """Delete a page, or a root's pages, and all that continue them."""

    def delete_prefix(self, keys: Sequence[bytes]) -> int:
        """Delete all that continues a chain from its root, and as much of the chain as nothing else needs."""

    def delete_tenant(self, tenant: bytes) -> int: ...

    def clear(self) -> int: ...

    def maintain(self) -> None:
        """Called every few seconds."""

    def usage(self) -> Usage: ...

    def close(self) -> None: ...
