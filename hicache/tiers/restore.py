"""Filling a request's own pages from what the lower tiers hold."""

from concurrent.futures import Future
from dataclasses import dataclass

from hicache.radix.tree import Node
from hicache.tiers.placement import Placement
from hicache.tiers.storage import Read
from hicache.tiers.tier import Pins, Slot


@dataclass
class Hits:
    """Prompt tokens that were not computed, by the tier that held them."""

    device: int = 0
    host: int = 0
    storage: int = 0

    @property
    def total(self) -> int:
        return self.device + self.host + self.storage

    def __add__(self, other: "Hits") -> "Hits":
        return Hits(self.device + other.device, self.host + other.host, self.storage + other.storage)


class Restore:
    """In prompt order: whole pages from the host, then pages from storage or else part of a page.

    Storage is asked first, since its answer decides whether the part of a page is needed.
    """

    def __init__(
        self,
        placement: Placement,
        hits: Hits,
        targets: list[int],
        host_nodes: list[Node],
        stored_keys: list[bytes],
        partial: tuple[Node, int] | None,
    ) -> None:
        device, storage = placement.device, placement.storage
        self.hits = hits
        self._placement = placement
        self._targets = targets
        self._sources = [placement.locate(node) for node in host_nodes]
        self._partial: tuple[Slot, int] | None = None
        if partial and not placement.is_in_transit(node := partial[0]):
            self._partial = device.slot(node) if node in device else placement.locate(node), partial[1]
        self._pins = Pins([*self._sources, *(self._partial or ())[:1], *(Slot(device, page) for page in targets)])
        self._read: Read | None = None
        self._load: Future[None] | None = None
        if storage and stored_keys:
            self._read = storage.start_read(stored_keys, targets[len(host_nodes) :])
        else:
            self._copy_from_memory()

    @property
    def usable(self) -> bool:
        """Whether `hits` is final and a step may be launched on the pages."""
        loaded = not self._load or self._load.done() or self._placement.device.memory.steps_await_loads
        return loaded and not self._read

    def poll(self) -> bool:
        """Move on as far as possible; returns whether the restore has ended."""
        if self._read and (storage := self._placement.storage):
            if (restored := storage.poll_read(self._read)) is None:
                return False
            self._read = None
            self.hits.storage = restored * self._placement.tree.page_size
            self._copy_from_memory()
        if self._load:
            if not self._load.done():
                return False
            self._load.result()
        self._pins.release()
        return True

    def cancel(self) -> None:
        """It must still be polled until it ends."""
        if self._read:
            self._read.end()
            self._read = None

    def _copy_from_memory(self) -> None:
        device, host = self._placement.device, self._placement.host
        host_pages = [slot.page for slot in self._sources]
        self.hits.host = len(host_pages) * self._placement.tree.page_size
        if self._partial and not self.hits.storage:
            (tier, page), tokens = self._partial
            if tier is device:
                device.memory.copy(page, self._targets[len(host_pages)])
                self.hits.device += tokens
            else:
                host_pages.append(page)
                self.hits.host += tokens
        if host and host_pages:
            self._load = device.memory.load(host.memory, host_pages, self._targets[: len(host_pages)])
            self._load.add_done_callback(lambda _: self._placement.wake())
