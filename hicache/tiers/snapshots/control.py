"""Looking up, pinning and purging where a hit ends at a snapshot."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from hicache.radix.keys import Namespace
from hicache.tiers.cache import TieredCache
from hicache.tiers.control import CacheControl, Found, Scope, Task
from hicache.tiers.restore import Hits
from hicache.tiers.snapshots.cache import SnapshotCache
from hicache.tiers.snapshots.chains import first_pages
from hicache.tiers.stores.protocol import Run

_PINNED_SNAPSHOTS = 3


def control_of(cache: TieredCache) -> CacheControl:
    return SnapshotControl(cache) if isinstance(cache, SnapshotCache) else CacheControl(cache)


class SnapshotControl(CacheControl):
    def __init__(self, cache: SnapshotCache) -> None:
        super().__init__(cache)
        self._chains = cache.chains

    def lookup(self, namespace: Namespace, tokens: Sequence[int]) -> Task[Found]:
        kv = yield from super().lookup(namespace, tokens)
        [depth, *_] = [*(yield from self._depths(namespace, tokens[: kv.hits.total], most=1)), 0]
        reason = kv.reason or (None if depth == kv.hits.total // self._page_size else "unknown")
        return Found(first_pages(kv.hits, depth, self._page_size), reason)

    def pin(self, namespace: Namespace, tokens: Sequence[int], seconds: float, in_storage: bool) -> Task[int]:
        for depth in (yield from self._depths(namespace, tokens, _PINNED_SNAPSHOTS)):
            yield from super().pin(namespace, self._chains.tokens(tokens, depth), seconds, in_storage)
        return (yield from super().pin(namespace, tokens, seconds, in_storage))

    def purge(self, scope: Scope) -> Task[Hits]:
        """Snapshots along a prefix go too, or they would keep its pages as another prompt does."""
        removed = yield from super().purge(scope)
        for depth in (yield from self._depths(scope.namespace, scope.prefix, pages=1)):
            removed += yield from super().purge(
                replace(scope, prefix=self._chains.tokens(scope.prefix, depth, pages=1))
            )
        return removed

    def _depths(
        self, namespace: Namespace, tokens: Sequence[int], most: int | None = None, pages: int | None = None
    ) -> Task[list[int]]:
        """Of the deepest snapshots in any tier."""
        chains, prompt = self._chains, Run.of_tokens(namespace, tokens, self._page_size)
        depths = set(chains.in_memory(self._placement.tree.match(namespace, tokens), pages))
        if self._storage:
            answers = yield from self._ask_stores(
                lambda store: list(islice(chains.in_store(store, prompt, 0, pages), most))
            )
            depths.update(*filter(None, answers))
        return sorted(depths, reverse=True)[:most]
