"""What the cache asks of a store. A store sees keys and bytes, never tokens or text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, overload

import numpy as np
import xxhash

from hicache.radix.keys import Namespace, page_keys
from hicache.radix.policies import Policy
from hicache.radix.tree import Node
from hicache.tiers.observer import Observer

Checksums = tuple[int, ...]  # one for each equal slice of a page


def checksums(key: bytes, page: np.ndarray, slices: int) -> Checksums:
    """Seeded by key and place, so that the right bytes under the wrong key fail too."""
    seed, parts = int.from_bytes(key[:8], "little"), page.reshape(slices, -1)
    return tuple(xxhash.xxh3_64_intdigest(part.data, seed ^ place) for place, part in enumerate(parts))


@dataclass(frozen=True)
class Run(Sequence[bytes]):
    """The keys of pages of which each continues the one before. A slice of a run is a run."""

    keys: Sequence[bytes]
    parent: bytes  # the key before the first
    depth: int  # how many pages come before the first; with none, `parent` is a root
    tenant: bytes
    reuse_kinds: Sequence[int] = ()  # the eviction policy's class for each page

    @staticmethod
    def of_nodes(nodes: Sequence[Node]) -> "Run":
        parent = nodes[0].parent
        assert parent is not None
        keys, kinds = [node.key for node in nodes], [node.kind for node in nodes]
        return Run(keys, parent.key, parent.depth, parent.namespace.tenant, kinds)

    @staticmethod
    def of_tokens(namespace: Namespace, tokens: Sequence[int], page_size: int) -> "Run":
        return Run(page_keys(namespace.root, tokens, page_size), namespace.root, 0, namespace.tenant)

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.keys)

    @overload
    def __getitem__(self, place: int) -> bytes: ...

    @overload
    def __getitem__(self, place: slice) -> "Run": ...

    def __getitem__(self, place: int | slice) -> "bytes | Run":
        if isinstance(place, int):
            return self.keys[place]
        start = place.indices(len(self))[0]
        parent = self.keys[start - 1] if start else self.parent
        return Run(self.keys[place], parent, self.depth + start, self.tenant, self.reuse_kinds[place])

    def links(self) -> Iterator[tuple[bytes, bytes]]:
        """Each page's parent and key."""
        return pairwise([self.parent, *self.keys])


@dataclass(frozen=True)
class StoreLimits:
    capacity_bytes: int | None = None  # None: what the directory was last given, or a default
    ttl_s: float | None = None  # since a page's last use
    daily_write_bytes: int | None = None


@dataclass(frozen=True)
class Usage:
    pages: int
    used_bytes: int
    capacity_bytes: int  # 0 where a server decides what to keep
    evicted_pages: int  # by this process
    written_today_bytes: int


class Store(Protocol):
    """Called from several threads. Any method may raise, which the cache counts as a fault.

    Data is [pages, page_bytes], aligned to 4 KiB. The deleting methods return how many pages went.
    """

    limits: StoreLimits
    policy: Policy  # its `stored_worth` orders eviction
    observer: Observer  # is told of the pages that this process removes one by one

    def count_present(self, run: Run) -> int:
        """How many of the leading pages are stored."""

    def has_children(self, key: bytes) -> bool:
        """Whether a page is known to continue this one."""

    def read(self, run: Run, out: np.ndarray) -> list[Checksums | None]:
        """Read the leading pages that are stored. None stands for a page whose bytes are lost."""

    def write(self, run: Run, data: np.ndarray, checksums: Sequence[Checksums]) -> int:
        """Returns how many of the leading pages are now stored. It may refuse pages whose parent it lacks."""

    def touch(self, key: bytes, reuse_kind: int = 0) -> None:
        """Note a use of the page and those before it, which are of at least that kind. Does no I/O."""

    def pin(self, key: bytes, seconds: float) -> bool:
        """Keep the page and those before it, unless pins would then take over half of the store."""

    def discard(self, run: Run) -> None:
        """The first page is damaged: delete it, so that it can be stored afresh."""

    def delete_prefix(self, run: Run) -> int:
        """Delete all that continues a run from a root, and as much of the run as nothing else needs."""

    def delete_tenant(self, tenant: bytes) -> int: ...

    def clear(self) -> int: ...

    def maintain(self) -> None:
        """Called every few seconds."""

    def usage(self) -> Usage: ...

    def close(self) -> None: ...
