"""Bringing the deepest snapshot of a prompt into a sequence's own pages."""

from collections.abc import Callable, Generator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from hicache.tiers.cache import Match
from hicache.tiers.placement import Placement
from hicache.tiers.restore import Hits, Restore
from hicache.tiers.snapshots.chains import Chains
from hicache.tiers.storage import StorageTier
from hicache.tiers.storage.reads import READ_STALL_S
from hicache.tiers.stores.protocol import Run, Store

_STORAGE_ATTEMPTS = 2  # after which a search makes do with memory


@dataclass(frozen=True)
class Resumption:
    depth: int
    kv_depth: int  # how far the KV matched
    was_on_device: bool


class Probe:
    """Asks the stores for their deepest snapshot, off the step loop."""

    def __init__(self, storage: StorageTier, threads: Executor, chains: Chains, prompt: Run, above: int) -> None:
        def deepest(store: Store) -> int:
            return next(chains.in_store(store, prompt, above), 0)

        self._link = link = storage.link
        self._started_s = link.clock_s()
        self._patience_s = min(storage.reader.policy.patience_s(len(prompt) - above, 0), READ_STALL_S)
        self._future = link.submit(threads, lambda: max(link.attempt(deepest, store) or 0 for store in link.stores))

    def depth(self) -> Generator[None, None, int]:
        while not self._future.done():
            if self._link.clock_s() - self._started_s > self._patience_s:
                if self._patience_s == READ_STALL_S:
                    self._link.fault(f"a search for snapshots took over {READ_STALL_S:g} s")
                self._future.cancel()
                return 0
            yield
        return self._future.result() or 0


class Search:
    """Its generators yield while they wait for a transfer."""

    def __init__(
        self,
        placement: Placement,
        threads: Executor,
        chains: Chains,
        match: Match,
        keep_polling: Callable[[Restore], None],
    ) -> None:
        self._placement, self._chains, self._match, self._keep_polling = placement, chains, match, keep_polling
        self._prompt = Run.of_tokens(match.namespace, match.tokens, chains.page_size)
        self._probe = placement.storage and partial(Probe, placement.storage, threads, chains)

    def run(self, kv: Restore, pages: list[int]) -> Generator[None, None, Resumption]:
        probe = self._start_probe(len(self._prompt))  # while the KV is on its way
        while not kv.usable:
            yield
        kv.cancel()  # state cannot skip pages, so those that come later are of no use
        limit = kv_depth = kv.hits.total // self._chains.page_size
        for attempts_left in reversed(range(_STORAGE_ATTEMPTS + 1)):
            stored = (yield from probe.depth()) if probe else 0
            if stored <= limit:  # or else the KV before it did not all come
                if not (depth := max(stored, self._deepest_in_memory(limit))):
                    break
                if hits := (yield from self._load(depth, pages)):
                    return Resumption(depth, kv_depth, was_on_device=not hits.host and not hits.storage)
                limit = depth - 1
            probe = self._start_probe(limit) if attempts_left > 1 else None
        return Resumption(0, kv_depth, was_on_device=True)

    def _deepest_in_memory(self, limit: int) -> int:
        path = self._placement.tree.match(self._match.namespace, self._match.tokens)
        return next(self._chains.in_memory(path[:limit]), 0)

    def _start_probe(self, limit: int) -> Probe | None:
        above = self._deepest_in_memory(limit)
        return self._probe(self._prompt[:limit], above) if self._probe and above < limit else None

    def _load(self, depth: int, pages: list[int]) -> Generator[None, None, Hits | None]:
        """None unless all of it came."""
        placement, device, chains = self._placement, self._placement.device, self._chains
        prompt = chains.tokens(self._match.tokens, depth)
        while any(map(placement.is_in_transit, nodes := placement.tree.match(self._match.namespace, prompt)[depth:])):
            yield
        placement.tree.touch(nodes, tick=placement.policy.now)
        on_device = list(takewhile(device.__contains__, nodes))
        for node, page in zip(on_device, pages, strict=False):
            device.memory.copy(device.pages[node], page)
        keys = chains.keys(self._prompt, depth)[len(nodes) :]
        hits = Hits(len(on_device) * chains.page_size)
        restore = Restore(placement, hits, pages[len(on_device) :], nodes[len(on_device) :], keys, None)
        if not restore.poll():
            self._keep_polling(restore)
        try:
            while not restore.usable:
                yield
        finally:
            restore.cancel()
        return hits if hits.total == chains.pages * chains.page_size else None
