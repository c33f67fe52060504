"""Which of a tier's pages to give up next. Leaves go first: a page is useless without those before it."""

import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from hicache.radix.policies import Learned, LeastFrequent, Policy
from hicache.radix.tree import Node

POLICIES = {"lru": Policy(), "lfu": LeastFrequent()}  # those that keep no state


def make_policy(name: str, capacity_pages: int) -> Policy:
    """One serves all the tiers of a cache, the largest of which holds `capacity_pages`."""
    return Learned(capacity_pages) if name == "auto" else POLICIES[name]


class _Entry(NamedTuple):
    """A leaf as it was when it was queued."""

    rank: tuple[int, ...]
    tie: int
    kind: int
    tick: int
    node: Node


class EvictionOrder:
    """The idle leaves of each kind in order of rank, corrected lazily so that using a page costs nothing here."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._members: set[Node] = set()
        self._child_counts: dict[Node | None, int] = {}  # among the members
        self._queues: defaultdict[int, list[_Entry]] = defaultdict(list)
        self._entries: dict[Node, _Entry] = {}
        self._ties = itertools.count()

    def add(self, node: Node) -> None:
        self._members.add(node)
        self._child_counts[node.parent] = self._child_counts.get(node.parent, 0) + 1
        self._unqueue(node.parent)
        self.reconsider(node)

    def discard(self, node: Node) -> None:
        if node in self._members:
            self._remove(node)
            self.reconsider(node.parent)

    def reconsider(self, node: Node | None) -> None:
        """Call when a node loses its last user."""
        if node and self._is_idle_leaf(node):
            self._unqueue(node)
            self._entries[node] = entry = _Entry(self.policy.rank(node), next(self._ties), node.kind, node.tick, node)
            insort(self._queues[node.kind], entry)

    def pop(self, count: int, keep: Container[Node] = ()) -> list[Node]:
        """Remove and return up to `count` members, children before their parents."""
        victims: list[Node] = []
        kept = []
        while self._entries and len(victims) < count:
            # Worth falls with age, or first rises where pages come back after a delay: the least is at an end.
            ends = [entry for queue in self._queues.values() for entry in (queue[0], queue[-1])]
            rank, _, kind, _, node = min(ends, key=lambda entry: (self.policy.worth(entry.kind, entry.tick), entry))
            self._unqueue(node)
            # The pages before a leaf are mostly just like it, and follow it without another search.
            while self._is_idle_leaf(node) and (self.policy.rank(node), node.kind) == (rank, kind):
                if node in keep or len(victims) == count:
                    break
                self._remove(node)
                victims.append(node)
                assert node.parent is not None
                node = node.parent
            if node in keep:
                kept.append(node)
            else:
                self.reconsider(node)
        for node in kept:
            self.reconsider(node)
        return victims

    def _remove(self, node: Node) -> None:
        self._members.remove(node)
        self._unqueue(node)
        self._child_counts[node.parent] -= 1
        if not self._child_counts[node.parent]:
            del self._child_counts[node.parent]

    def _unqueue(self, node: Node | None) -> None:
        if node and (entry := self._entries.pop(node, None)):
            queue = self._queues[entry.kind]
            del queue[bisect_left(queue, entry)]
            if not queue:
                del self._queues[entry.kind]

    def _is_idle_leaf(self, node: Node) -> bool:
        return node in self._members and not node.users and node not in self._child_counts
