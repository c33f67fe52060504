"""The order in which waiting sequences are admitted."""

from collections.abc import Callable, Iterator
from itertools import filterfalse, islice

from hicache.engine.sequence import Sequence

_WINDOW = 64  # bounds the matching that one step spends on sequences that must wait
_PATIENCE = 8  # a sequence may be overtaken for this many times its own work


class WaitingLine:
    """Those with the least to compute go first, so requests on a cached prefix run together before it is evicted.

    Time is counted in the tokens that the engine has computed. Each sequence is due at its arrival plus
    its patience, so none starves.
    """

    def __init__(self) -> None:
        self._arrivals: dict[Sequence, int] = {}
        self._parked: dict[Sequence, Callable[[], bool]] = {}
        self._front: list[Sequence] | None = None

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(list(self._arrivals))  # a copy, since other threads may look

    def add(self, sequence: Sequence, now_tokens: int) -> None:
        self._arrivals[sequence] = now_tokens
        self._front = None

    def add_first(self, sequence: Sequence) -> None:
        self._arrivals = {sequence: -(1 << 62), **self._arrivals}
        self._front = None

    def discard(self, sequence: Sequence) -> None:
        """Also call it when a running sequence ends, since what it cached changes the order."""
        self._arrivals.pop(sequence, None)
        self._parked.pop(sequence, None)
        self._front = None

    def park(self, sequence: Sequence, until: Callable[[], bool]) -> None:
        """It keeps its place, but neither is tried nor stands in the way."""
        self._parked[sequence] = until
        self._front = None

    def front(self, uncached_tokens: Callable[[Sequence], int]) -> list[Sequence]:
        for sequence in [sequence for sequence, is_due in self._parked.items() if is_due()]:
            del self._parked[sequence]
            self._front = None
        if self._front is None:
            self._front = list(islice(filterfalse(self._parked.__contains__, self._arrivals), _WINDOW))
            if len(self._front) > 1:
                self._front.sort(key=lambda sequence: self._arrivals[sequence] + _PATIENCE * uncached_tokens(sequence))
        return self._front
