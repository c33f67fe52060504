"""Which of a tier's pages to give up next. Leaves go first: a page is useless without those before it."""

import heapq
import itertools
from collections.abc import Callable, Container

from hicache.radix.tree import Node

Rank = Callable[[Node], tuple[int, ...]]  # the lowest goes first; a use never lowers it

POLICIES: dict[str, Rank] = {
    "lru": lambda node: (node.last_use,),
    "lfu": lambda node: (node.uses, node.last_use),
}


class EvictionOrder:
    """A heap of leaves, corrected lazily so that using a page costs nothing here."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._members: set[Node] = set()
        self._child_counts: dict[Node | None, int] = {}  # among the members
        self._heap: list[tuple[tuple[int, ...], int, Node]] = []
        self._in_heap: set[Node] = set()
        self._ties = itertools.count()

    def add(self, node: Node) -> None:
        self._members.add(node)
        self._child_counts[node.parent] = self._child_counts.get(node.parent, 0) + 1
        self.reconsider(node)

    def discard(self, node: Node) -> None:
        if node not in self._members:
            return
        self._members.remove(node)
        self._child_counts[node.parent] -= 1
        if node.parent and not self._child_counts[node.parent]:
            del self._child_counts[node.parent]
            self.reconsider(node.parent)

    def reconsider(self, node: Node) -> None:
        """Call when a node loses its last user."""
        if node not in self._in_heap and self._is_idle_leaf(node):
            self._in_heap.add(node)
            heapq.heappush(self._heap, (self._rank(node), next(self._ties), node))

    def pop(self, count: int, keep: Container[Node] = ()) -> list[Node]:
        """Remove and return up to `count` members, children before their parents."""
        victims: list[Node] = []
        kept = []
        while self._heap and len(victims) < count:
            rank, _, node = heapq.heappop(self._heap)
            self._in_heap.remove(node)
            if node in keep:
                kept.append(node)
            elif rank != self._rank(node):
                self.reconsider(node)
            elif self._is_idle_leaf(node):
                self.discard(node)
                victims.append(node)
        for node in kept:
            self.reconsider(node)
        return victims

    def _is_idle_leaf(self, node: Node) -> bool:
        return node in self._members and not node.users and node not in self._child_counts
