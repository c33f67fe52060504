"""The tokens of recent turns, so that a long history is not tokenised again for each reply."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

_CAPACITY_TOKENS = 8 << 20
_ENTRY_TOKENS = 64  # what an entry costs beside its tokens


class TurnCache:
    def __init__(self, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._lock = threading.Lock()
        self._entries: OrderedDict[bytes, Sequence[int]] = OrderedDict()  # the least recently used first
        self._size_tokens = 0

    def encode(self, texts: list[str], owner: bytes) -> list[Sequence[int]]:
        """Owners share nothing, since a quick answer would tell one what another has sent."""
        keys = [hashlib.sha256(owner + text.encode()).digest() for text in texts]
        found = {key: self._entries.get(key) for key in keys}
        missing = {key: text for key, text in zip(keys, texts, strict=True) if found[key] is None}
        encoded = dict(zip(missing, self._encode(list(missing.values())) if missing else (), strict=True))
        turns = {key: array("I", encoded[key]) if tokens is None else tokens for key, tokens in found.items()}
        with self._lock:
            for key, tokens in turns.items():
                self._size_tokens += 0 if key in self._entries else len(tokens) + _ENTRY_TOKENS
                self._entries[key] = tokens
                self._entries.move_to_end(key)
            while self._size_tokens > _CAPACITY_TOKENS:
                self._size_tokens -= len(self._entries.popitem(last=False)[1]) + _ENTRY_TOKENS
        return [turns[key] for key in keys]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._size_tokens = 0
