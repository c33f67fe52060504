"""The prefix tree over the pages in memory, one node for each page."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import islice

from hicache.radix.keys import Namespace, page_key

Tokens = tuple[int, ...]


class Node:
    """A page of tokens. Only a leaf may hold less than a whole page, and a root holds none."""

    __slots__ = (
        "branches",
        "children",
        "depth",
        "key",
        "kind",
        "last_use",
        "namespace",
        "parent",
        "storable",
        "stored",
        "tick",
        "tokens",
        "users",
        "uses",
    )

    def __init__(self, namespace: Namespace, parent: "Node | None" = None, tokens: Tokens = ()) -> None:
        self.namespace = namespace
        self.parent = parent
        self.tokens = tokens
        self.key: bytes = page_key(parent.key, tokens) if parent else namespace.root
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[Tokens, Node] = {}
        self.branches: list[Tokens] = []  # the children's tokens, sorted, to match part of a page
        self.users = 0  # running sequences that read the page
        self.uses = 0
        self.last_use = 0
        self.kind = self.tick = 0  # a learned policy's class for it, and that policy's clock at its last use
        self.storable = False  # some request that allows storage has used it
        self.stored = False  # believed to be in storage, or on its way there

    def lineage(self) -> Iterator["Node"]:
        """This page, then those before it."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def doubt_ancestors(self) -> None:
        """Stop believing that they are stored, so that the next write checks."""
        for ancestor in islice(self.lineage(), 1, None):
            if not ancestor.stored:
                return
            ancestor.stored = False

    def subtree(self) -> list["Node"]:
        """This node and its descendants, parents first."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def closest_child(self, tokens: Sequence[int]) -> "tuple[Node, int] | None":
        """The child that starts with the most of `tokens`, and how many."""
        wanted = tuple(tokens)
        place = bisect_left(self.branches, wanted)
        neighbours = self.branches[max(place - 1, 0) : place + 1]
        shared, branch = max(((_shared_length(wanted, other), other) for other in neighbours), default=(0, ()))
        return (self.children[branch], shared) if shared else None

    def shorter_sibling(self) -> "Node | None":
        """A part of a page that this node starts with, and so makes redundant."""
        assert self.parent is not None
        place = bisect_left(self.parent.branches, self.tokens)
        before = self.parent.branches[place - 1]
        return self.parent.children[before] if place and before == self.tokens[: len(before)] else None


class RadixTree:
    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.roots: dict[Namespace, Node] = {}
        self._clock = 0

    def match(self, namespace: Namespace, tokens: Sequence[int]) -> list[Node]:
        """The longest run of whole pages that `tokens` starts with."""
        path: list[Node] = []
        node = self.roots.get(namespace)
        for end in range(self.page_size, len(tokens) + 1, self.page_size):
            node = node and node.children.get(tuple(tokens[end - self.page_size : end]))
            if node is None:
                break
            path.append(node)
        return path

    def end_of(self, namespace: Namespace, path: Sequence[Node]) -> Node | None:
        """The node whose children continue a path; for an empty one the root, if it exists."""
        return path[-1] if path else self.roots.get(namespace)

    def insert(self, namespace: Namespace, parent: Node | None, tokens: Tokens) -> Node:
        """The child with these tokens, made if it is new. A first page has no parent."""
        parent = parent or self.roots.setdefault(namespace, Node(namespace))
        if tokens not in parent.children:
            parent.children[tokens] = Node(namespace, parent, tokens)
            insort(parent.branches, tokens)
        return parent.children[tokens]

    def remove(self, node: Node) -> None:
        """Cut off a node with its descendants."""
        parent = node.parent
        assert parent is not None
        del parent.children[node.tokens]
        del parent.branches[bisect_left(parent.branches, node.tokens)]
        if parent.parent is None and not parent.children:
            del self.roots[parent.namespace]

    def nodes(self) -> list[Node]:
        """Every page, parents first."""
        return [node for root in self.roots.values() for node in root.subtree()[1:]]

    def touch(self, nodes: Sequence[Node], uses: int = 1, tick: int = 0) -> None:
        self._clock += 1
        for node in nodes:
            node.last_use, node.tick = self._clock, tick
            node.uses += uses


def _shared_length(left: Tokens, right: Tokens) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(left), len(right)))
