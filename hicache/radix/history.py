"""A bounded memory of pages that the cache once had."""

from collections import OrderedDict
from typing import Literal

Fate = Literal["evicted", "unreadable"]

_MAX_KEYS = 1 << 17


class History:
    """It explains misses, and lets a page's second use count after the first was evicted."""

    def __init__(self) -> None:
        self._fates: OrderedDict[bytes, Fate] = OrderedDict()

    def note(self, key: bytes, fate: Fate) -> None:
        self._fates[key] = fate
        if len(self._fates) > _MAX_KEYS:
            self._fates.popitem(last=False)

    def fate(self, key: bytes) -> Fate | None:
        return self._fates.get(key)

    def take(self, key: bytes) -> Fate | None:
        return self._fates.pop(key, None)
