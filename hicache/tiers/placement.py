"""Where pages go: down the tiers as they are written or evicted, and out of the tree.

Two rules always hold. A page on the device has all its ancestors on the device, and a page
in the tree is on the device or the host.
"""

from collections.abc import Callable, Collection, Container
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile

from hicache.radix.tree import Node, RadixTree
from hicache.tiers.memory import DeviceMemory, RamPages
from hicache.tiers.storage import StorageTier
from hicache.tiers.tier import MemoryTier, Pins, Slot


@dataclass(eq=False)
class _Offload:
    """A copy from the device to the host."""

    sources: dict[Node, Slot]
    pins: Pins
    future: Future[None]


class Placement:
    def __init__(
        self,
        device: MemoryTier[DeviceMemory],
        host: MemoryTier[RamPages] | None,
        storage: StorageTier | None,
        write_through: bool,
        wake: Callable[[], None],
    ) -> None:
        self.tree = RadixTree(device.memory.layout.page_size)
        self.device = device
        self.host = host
        self.storage = storage
        self.wake = wake
        self._write_through = write_through
        self._offloads: list[_Offload] = []
        self._arriving: dict[Node, Slot] = {}  # where to read nodes whose host page is not filled yet

    @property
    def busy(self) -> bool:
        return bool(self._offloads or (self.storage and self.storage.writes))

    def is_in_transit(self, node: Node) -> bool:
        """Evicted from the device, and not yet readable on the host."""
        return node in self._arriving and node not in self.device

    def locate(self, node: Node) -> Slot:
        """Where to read a node for a lower tier: the host if possible, which spares the device."""
        if node in self._arriving:
            return self._arriving[node]
        return self.host.slot(node) if self.host and node in self.host else self.device.slot(node)

    def on_publish(self, nodes: list[Node]) -> None:
        if self._write_through and nodes:
            self._offload(nodes, keep=())
            self._store(nodes[-1], whole_runs_only=True)

    def on_release(self, path: list[Node]) -> None:
        for tier in filter(None, (self.device, self.host)):
            for node in path:
                tier.order.reconsider(node)
        if self._write_through and path:
            self._store(path[-1])

    def evict_from_device(self, wanted_pages: int, keep: Collection[Node] = ()) -> None:
        """Evict until that many pages are free, or will be when transfers end."""
        victims = self.device.choose_victims(wanted_pages, keep)
        # Parents first: if the host cannot take them all, it should keep the start of a prompt.
        self._offload(victims[::-1], keep={*keep, *victims})
        for node in victims:
            if self.host and node in self.host:
                if node not in self._arriving:
                    self._store(node)
                self.device.discard(node)
            else:
                self.drop(node)

    def drop(self, node: Node) -> None:
        """Take an unused node and its descendants out of memory, storing any that are not stored."""
        leaves_first = node.subtree()[::-1]
        for member in leaves_first:
            self._store(member)
        for member in leaves_first:
            self.device.discard(member)
            if self.host:
                self.host.discard(member)
        self.tree.remove(node)

    def drop_unused(self) -> None:
        nodes = [node for root in self.tree.roots.values() for node in root.subtree()]
        # The least recently used go first, so that a small store ends up with the most recent.
        for node in sorted(nodes, key=lambda node: (node.last_use, -node.depth)):
            self._store(node)
        for node in nodes:
            if node.parent and not node.users and (node.parent.users or not node.parent.depth):
                self.drop(node)

    def poll(self) -> None:
        for offload in [offload for offload in self._offloads if offload.future.done()]:
            offload.future.result()
            self._offloads.remove(offload)
            for node in offload.sources:
                del self._arriving[node]
            for node in reversed(offload.sources):
                # Storing now, from the host, means that the host can later evict without waiting.
                if self.host and node in self.host and node not in self.device:
                    self._store(node)
            offload.pins.release()
        if self.storage:
            self.storage.poll_writes()

    def _offload(self, nodes: list[Node], keep: Container[Node]) -> None:
        host = self.host
        if not host or not (nodes := [node for node in nodes if node not in host and node not in self._arriving]):
            return
        for victim in host.choose_victims(len(nodes), keep):
            if victim in self.device:
                host.discard(victim)
            else:
                self.drop(victim)
        if not (nodes := nodes[: host.pool.free_pages]):
            return
        for node, page in zip(nodes, host.pool.allocate(len(nodes)), strict=True):
            host.add(node, page)
        sources = {node: self.device.slot(node) for node in nodes}
        pins = Pins([*sources.values(), *map(host.slot, nodes)])
        device_pages, host_pages = ([tier.pages[node] for node in nodes] for tier in (self.device, host))
        future = self.device.memory.offload(device_pages, host.memory, host_pages)
        future.add_done_callback(lambda _: self.wake())
        self._offloads.append(_Offload(sources, pins, future))
        self._arriving |= sources

    def _store(self, node: Node, whole_runs_only: bool = False) -> None:
        """Write a whole page to storage, after those of its ancestors that are not there."""
        if not self.storage or node.stored or len(node.tokens) < self.tree.page_size:
            return
        chain = list(takewhile(lambda ancestor: not ancestor.stored, node.lineage()))[::-1]
        if not whole_runs_only or len(chain) >= self.storage.run_pages:
            self.storage.start_write(chain, [self.locate(member) for member in chain])
