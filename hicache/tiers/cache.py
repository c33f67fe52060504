"""The prefix cache as a scheduler sees it: leases on device pages, filled from wherever a prefix is.

One thread calls every method, and none of them waits for a transfer.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from hicache.layout import ceil_div
from hicache.radix.keys import Namespace, page_keys
from hicache.radix.tree import Node
from hicache.tiers.placement import Placement
from hicache.tiers.restore import Hits, Restore
from hicache.tiers.storage import Write


@dataclass(frozen=True)
class Match:
    """The whole pages in memory that a prompt starts with. Valid until the cache next changes."""

    namespace: Namespace
    tokens: Sequence[int]  # all but the last, whose logits are needed
    on_device: list[Node]
    on_host: list[Node]


@dataclass(eq=False)
class Lease:
    """A sequence's page table: first the tree's pages along `path`, then pages of its own."""

    namespace: Namespace
    path: list[Node]
    pages: list[int]
    hits: Hits = field(default_factory=Hits)
    restore: Restore | None = None

    @property
    def usable(self) -> bool:
        return not self.restore or self.restore.usable


class TieredCache:
    def __init__(self, placement: Placement, reuse: bool = True) -> None:
        self.placement = placement
        self.page_size = placement.tree.page_size
        self.reuse = reuse
        self.pages_in_use = 0  # device pages that leases hold
        self._tree = placement.tree
        self._device = placement.device
        self._restoring: list[Lease] = []
        self._flushes: list[tuple[Write, Future[None]]] = []

    @property
    def spare_pages(self) -> int:
        """Device pages that are free, or can be made so."""
        return self._device.pool.capacity - self.pages_in_use

    @property
    def busy(self) -> bool:
        """Whether `poll` has transfers to look after."""
        return bool(self._restoring or self._flushes) or self.placement.busy

    def match(self, namespace: Namespace, tokens: Sequence[int]) -> Match:
        reusable = tokens[:-1] if self.reuse else []
        nodes = self._tree.match(namespace, reusable)
        on_device = list(takewhile(self._device.__contains__, nodes))
        return Match(namespace, reusable, on_device, nodes[len(on_device) :])

    def acquire(self, match: Match, token_count: int, headroom_pages: int = 0) -> Lease | None:
        """Pages for a whole prompt, with its cached part on the way. None means not yet."""
        own_count = ceil_div(token_count, self.page_size) - len(match.on_device)
        newly_held = sum(not node.users for node in match.on_device)
        if own_count + newly_held + headroom_pages > self.spare_pages:
            return None
        if any(map(self.placement.is_in_transit, match.on_host)):
            return None
        matched = match.on_device + match.on_host
        if partial := self._match_part_of_page(match):
            self._tree.touch([partial[0]])  # so that it is the last to be evicted below
        if (own_pages := self._allocate(own_count, keep=set(matched), ahead=headroom_pages)) is None:
            return None

        self._tree.touch(match.on_device)
        for node in match.on_device:
            self._hold(node)
        pages = [self._device.pages[node] for node in match.on_device] + own_pages
        lease = Lease(match.namespace, list(match.on_device), pages, Hits(len(match.on_device) * self.page_size))
        last_key = matched[-1].key if matched else match.namespace.root
        keys = []
        if storage := self.placement.storage:
            storage.touch(last_key)
            keys = page_keys(last_key, match.tokens[len(matched) * self.page_size :], self.page_size)
        restore = Restore(self.placement, lease.hits, own_pages, match.on_host, keys, self._match_part_of_page(match))
        if not restore.poll():
            lease.restore = restore
            self._restoring.append(lease)
        return lease

    def grow(self, lease: Lease, headroom_pages: int = 0) -> bool:
        """Add a page, if one is free now. With `spare_pages` at zero, none will be."""
        pages = self._allocate(1, ahead=headroom_pages)
        lease.pages += pages or []
        return pages is not None

    def publish(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Share the whole pages among the first `computed` tokens."""
        first = len(lease.path)
        for place in range(first, computed // self.page_size if self.reuse else 0):
            node = self._insert(lease, tuple(tokens[place * self.page_size : (place + 1) * self.page_size]))
            node.stored |= lease.hits.total - lease.hits.storage <= place * self.page_size < lease.hits.total
            self._hold(node)
            lease.pages[place] = self._device.pages[node]
            lease.path.append(node)
        if published := lease.path[first:]:
            self._tree.touch(published)
            self.placement.on_publish(published)

    def release(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """End a lease, leaving the first `computed` tokens in the cache."""
        if lease.restore:
            lease.restore.cancel()
        self.publish(lease, tokens, computed)
        own_pages = lease.pages[len(lease.path) :]
        tail = tuple(tokens[len(lease.path) * self.page_size : computed]) if self.reuse else ()
        closest = self._closest(lease.namespace, lease.path, tail)
        if tail and not (closest and closest[1] == len(tail)):
            self._tree.touch([self._insert(lease, tail)])
            del own_pages[0]
        self._device.pool.free(own_pages)
        self.pages_in_use -= len(own_pages)
        self._tree.touch(lease.path, uses=0)
        for node in lease.path:
            node.users -= 1
            self.pages_in_use -= not node.users
        self.placement.on_release(lease.path)

    def poll(self) -> None:
        """Take in the transfers that have ended."""
        self.placement.poll()
        for lease in list(self._restoring):
            if lease.restore and lease.restore.poll():
                lease.restore = None
                self._restoring.remove(lease)
        while self._flushes and self._flushes[0][0].ended:
            self._flushes.pop(0)[1].set_result(None)

    def flush(self, done: Future[None]) -> None:
        """Empty the memory tiers of all that is not in use. `done` follows the pending writes."""
        self.placement.drop_unused()
        if (storage := self.placement.storage) and storage.writes:
            self._flushes.append((storage.writes[-1], done))
        else:
            done.set_result(None)

    def stats(self) -> dict[str, Any]:
        host, storage = self.placement.host, self.placement.storage
        return {
            "device": self._device.stats() | {"pages_in_use": self.pages_in_use},
            "host": host and host.stats(),
            "storage": storage and storage.stats(),
        }

    def _allocate(self, count: int, keep: Collection[Node] = (), ahead: int = 0) -> list[int] | None:
        """Evicting `ahead` pages early gives their write-backs time to end before they are needed."""
        pool = self._device.pool
        if pool.free_pages < count + ahead:
            self.placement.evict_from_device(count + ahead, keep)
        if pool.free_pages < count and self.placement.storage:
            self.placement.storage.give_way()
        if pool.free_pages < count:
            return None
        self.pages_in_use += count
        return pool.allocate(count)

    def _insert(self, lease: Lease, tokens: tuple[int, ...]) -> Node:
        """Hand the lease's first own page to the tree, or free it if the tree has the same."""
        page = lease.pages[len(lease.path)]
        node = self._tree.insert(lease.namespace, lease.path[-1] if lease.path else None, tokens)
        if node in self._device:
            self._device.pool.free([page])
        else:
            self._device.add(node, page)
        self.pages_in_use -= 1
        if superseded := node.shorter_sibling():
            self.placement.drop(superseded)
        return node

    def _hold(self, node: Node) -> None:
        self.pages_in_use += not node.users
        node.users += 1

    def _match_part_of_page(self, match: Match) -> tuple[Node, int] | None:
        path = match.on_device + match.on_host
        start = len(path) * self.page_size
        return self._closest(match.namespace, path, match.tokens[start : start + self.page_size])

    def _closest(self, namespace: Namespace, path: list[Node], tokens: Sequence[int]) -> tuple[Node, int] | None:
        parent = path[-1] if path else self._tree.roots.get(namespace)
        return parent.closest_child(tokens) if parent else None
