"""Transfers to and from a store, on background threads, with checksums and deadlines.

A store never touches a pool. Each thread moves runs of pages through a buffer of its own, so
a damaged page never reaches the pool, and a transfer that hangs can be given up at once.
"""

from concurrent.futures import Executor

from hicache.tiers.storage.link import StoreLink
from hicache.tiers.storage.prefetch import PrefetchPolicy
from hicache.tiers.storage.reads import Reader
from hicache.tiers.storage.writes import Writer
from hicache.tiers.stores.shared import SharedStore


class StorageTier:
    def __init__(self, link: StoreLink, readers: Executor, writer: Executor, policy: PrefetchPolicy) -> None:
        """`writer` must run its jobs in order, which is what puts parents before their children."""
        self.link = link
        self.writer = Writer(link, writer)
        self.reader = Reader(link, readers, policy, discard=self.writer.discard)

    def stats(self) -> dict[str, float]:
        usage, layout = self.writer.usage, self.link.device.layout
        last = self.link.stores[-1]
        return {
            "capacity_bytes": usage.capacity_bytes,
            "capacity_tokens": usage.capacity_bytes // layout.page_bytes * layout.page_size,
            "used_bytes": usage.used_bytes,
            "cached_pages": usage.pages,
            "evicted_pages": usage.evicted_pages,
            "written_today_bytes": usage.written_today_bytes,
            "pending_writes": sum(len(write.nodes) for write in list(self.writer.pending)),
            **self.link.counters.stats(layout.page_bytes),
            **(last.stats() if isinstance(last, SharedStore) else {}),
        }
