"""How long a request waits for storage, and what it does when it stops waiting."""

import math
import statistics
from collections import deque
from typing import Literal

PolicyName = Literal["auto", "best_effort", "wait_complete", "timeout"]

READER_THREADS = 4

_BEST_EFFORT_S = 0.05
_TIMEOUT_S, _TIMEOUT_PER_TOKEN_S = 1.0, 0.25 / 1024
_SURPRISE_S = 0.25  # how long a store that has been quick gets, however short the prompt
_NEGLIGIBLE_S = 0.05  # a load this short is never worth racing
_SLACK = 0.05  # of the time that a miss would take


class PrefetchPolicy:
    def __init__(self, name: PolicyName, page_size: int, run_pages: int) -> None:
        self.name = name
        self._page_size = page_size
        self._run_pages = run_pages
        # Recent seconds for a page and for a run. Medians shrug off one slow step or read.
        self._prefill_times_s: deque[float] = deque([0.0], maxlen=5)
        self._read_times_s: deque[float] = deque([0.0], maxlen=5)

    @property
    def races(self) -> bool:
        """Whether reading goes on after the wait, from the far end, while the near end is computed."""
        return self.name == "auto"

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if not self._prefill_times_s[0]:
            self._prefill_times_s.clear()
        self._prefill_times_s.append(seconds / tokens * self._page_size)

    def note_read(self, seconds: float) -> None:
        """One thread's read of a run. A short run counts as a whole one, since its time is mostly overhead."""
        self._read_times_s.append(seconds)

    def patience_s(self, wanted_pages: int, arrived_pages: int) -> float:
        """How long after its start a read is still worth waiting for."""
        if self.name == "wait_complete":
            return math.inf
        if self.name == "best_effort":
            return _BEST_EFFORT_S
        if self.name == "timeout":
            return _TIMEOUT_S + _TIMEOUT_PER_TOKEN_S * wanted_pages * self._page_size
        compute_s = statistics.median(self._prefill_times_s)
        rounds = math.ceil(wanted_pages / (self._run_pages * READER_THREADS))
        load_s = statistics.median(self._read_times_s.copy()) * rounds
        if load_s > max(compute_s * wanted_pages / 2, _NEGLIGIBLE_S):
            return 0.0
        # The wait is paid for by the computing that it has already saved.
        return max(_SLACK * compute_s * wanted_pages, _SURPRISE_S) + compute_s * arrived_pages
