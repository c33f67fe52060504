"""A hook for whoever follows what a tier holds."""

from hicache.radix.tree import Node


class Observer:
    """Ignores everything. A subclass must return at once, on whichever thread made the change."""

    def stored(self, node: Node) -> None: ...

    def removed(self, key: bytes, node: Node | None = None) -> None:
        """Stores know only the key."""

    def cleared(self) -> None:
        """To forget every tier's pages. Those that remain are then reported again."""
