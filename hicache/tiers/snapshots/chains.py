"""Finding snapshots in the tree and in stores. A depth is the number of pages of KV before one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hicache.radix.keys import page_keys
from hicache.radix.tree import Node
from hicache.tiers.restore import Hits
from hicache.tiers.stores.protocol import Run, Store

STATE_TOKEN = 0xFFFFFFFF


@dataclass(frozen=True)
class Chains:
    page_size: int
    pages: int  # in one snapshot

    @property
    def page_tokens(self) -> tuple[int, ...]:
        return (STATE_TOKEN,) * self.page_size

    def tokens(self, tokens: Sequence[int], depth: int, pages: int | None = None) -> list[int]:
        """The prompt whose last pages are a snapshot."""
        return [*tokens[: depth * self.page_size], *self.page_tokens * (pages or self.pages)]

    def nodes(self, parent: Node) -> list[Node]:
        """As much of a snapshot as is in memory."""
        nodes, tokens = [parent], self.page_tokens
        while node := nodes[-1].children.get(tokens):
            nodes.append(node)
        return nodes[1:]

    def keys(self, prompt: Run, depth: int, pages: int | None = None) -> Run:
        keys = page_keys(prompt[depth - 1], self.page_tokens * (pages or self.pages), self.page_size)
        return Run(keys, prompt[depth - 1], depth, prompt.tenant)

    def in_memory(self, path: Sequence[Node], pages: int | None = None) -> Iterator[int]:
        """The depths of the snapshots along a path, deepest first. With `pages`, that much of one is enough."""
        return (node.depth for node in reversed(path) if len(self.nodes(node)) >= (pages or self.pages))

    def in_store(self, store: Store, prompt: Run, above: int = 0, pages: int | None = None) -> Iterator[int]:
        """The same in a store."""
        for depth in range(store.count_present(prompt) if len(prompt) > above else 0, above, -1):
            if all(store.count_present(keys := self.keys(prompt, depth, count)) == len(keys) for count in (1, pages)):
                yield depth


def first_pages(hits: Hits, pages: int, page_size: int) -> Hits:
    """Of a prompt's hits, those in its first pages."""
    device = min(hits.device // page_size, pages)
    host = min(hits.host // page_size, pages - device)
    return Hits(device * page_size, host * page_size, (pages - device - host) * page_size)
