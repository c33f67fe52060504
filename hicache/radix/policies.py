"""What each eviction policy thinks a page is worth."""

import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from hicache.radix.reuse import ReuseModel, Visit
from hicache.radix.tree import Node

# Where each class after the first starts.
_USES = (3, 5, 17)
_TURNS = (1, 2, 4)

# Kinds rise with use, so a store can merge two opinions of a page by taking the higher.
_UNCLASSED, _FIRST_USE = range(2)
_REUSED = _FIRST_USE + (len(_TURNS) + 1) * 2
_KINDS = _REUSED + (len(_USES) + 1) * 2

_REMEMBERED_PAGES = 1 << 18
_REMEMBERED_CAPACITIES = 4
_USUAL_REQUESTS = 1000
_MOST_VISITS_IN_A_TICK = 256
_MAX_MARKS = 4096


class Policy:
    """Least recently used. The other policies refine it."""

    now = 0  # in ticks

    def rank(self, node: Node) -> tuple[int, ...]:
        """The order among pages of one kind. A use never lowers it."""
        return (node.last_use,)

    def worth(self, kind: int, tick: int) -> float:
        """Of a page last used at that tick. The lowest goes first, and among equals the lowest in rank."""
        return 0.0

    def stored_worth(self, kind: int, last_use_us: int) -> float:
        """The same by the wall clock, which stores share with other processes. Any thread may call it."""
        return 0.0

    def observe(self, path: Sequence[Node], added_pages: bool) -> list[Node]:
        """A request that used these pages has ended. Returns the last of each run that it put in one kind."""
        return []


class LeastFrequent(Policy):
    def rank(self, node: Node) -> tuple[int, ...]:
        return (node.uses, node.last_use)


class Learned(Policy):
    """Keeps the pages that promise the most hits for the time that they would stay.

    Pages are classed by their uses so far, by how many turns led up to their request, and by its size.
    """

    def __init__(self, capacity_pages: int) -> None:
        """`capacity_pages` is that of the largest tier."""
        self._model = ReuseModel(_KINDS)
        # Neighbours share their fate, so for a large cache it is enough to remember every few pages.
        self._stride = 1 + _REMEMBERED_CAPACITIES * capacity_pages // _REMEMBERED_PAGES
        self._visits: OrderedDict[bytes, Visit] = OrderedDict()
        self._usual_new_pages = 0.0
        self._marks: list[tuple[int, int]] = [(0, 0)]  # microseconds and ticks, sparser with age

    def worth(self, kind: int, tick: int) -> float:
        return self._model.worth(kind if kind < _KINDS else _UNCLASSED, max(self.now - tick, 0))

    def stored_worth(self, kind: int, last_use_us: int) -> float:
        marks = self._marks
        return self.worth(kind, marks[bisect_right(marks, last_use_us, key=lambda mark: mark[0]) - 1][1])

    def observe(self, path: Sequence[Node], added_pages: bool) -> list[Node]:
        # Time passes only while pages compete for room.
        if added_pages or self._model.visits_this_tick > _MOST_VISITS_IN_A_TICK:
            self._tick()
        stride, start, ends = self._stride, 0, []
        keys = [node.key for node in path[stride - 1 :: stride]]
        runs = [(visit, len(list(run))) for visit, run in groupby(self._visits.pop(key, None) for key in keys)]
        first_visit = self._first_visit(runs)
        for before, count in runs:
            visit = self._next_visit(before, count, first_visit.turn) if before else replace(first_visit)
            self._model.begin(visit, count)
            self._visits.update(dict.fromkeys(keys[start : start + count], visit))
            ends.append(self._stamp(path[start * stride : (start + count) * stride], visit.kind))
            start += count
        if rest := path[start * stride :]:
            ends.append(self._stamp(rest, first_visit.kind))
        while len(self._visits) > _REMEMBERED_PAGES:
            self._model.end(self._visits.popitem(last=False)[1], 1, is_hit=False)
        return [list(run)[-1] for _, run in groupby(ends, lambda node: node.kind)]

    def _first_visit(self, runs: list[tuple[Visit | None, int]]) -> Visit:
        """For the pages that are new in a request, given the last visits to all of its pages."""
        # A turn goes on from pages that only the turn before has used. A question on a known document does not.
        deepest = next((visit for visit, _ in reversed(runs) if visit), None)
        turn = deepest.turn + 1 if deepest and deepest.uses == 1 else 0
        if new_pages := sum(count for visit, count in runs if not visit):
            self._usual_new_pages += (new_pages - self._usual_new_pages) / min(max(self.now, 1), _USUAL_REQUESTS)
        is_large = new_pages >= self._usual_new_pages
        return Visit(_FIRST_USE + 2 * bisect_right(_TURNS, turn) + is_large, 1, turn, self.now)

    def _next_visit(self, before: Visit, pages: int, turn: int) -> Visit:
        self._model.end(before, pages, is_hit=True)
        uses = before.uses + (before.tick < self.now)
        return Visit(_REUSED + 2 * bisect_right(_USES, uses) + (turn > 1), uses, turn, self.now)

    def _stamp(self, nodes: Sequence[Node], kind: int) -> Node:
        for node in nodes:
            node.kind, node.tick = kind, self.now
        return nodes[-1]

    def _tick(self) -> None:
        self._model.tick()
        self.now = self._model.now
        self._marks.append((max(time.time_ns() // 1000, self._marks[-1][0]), self.now))
        if len(self._marks) > _MAX_MARKS:
            kept = self._marks[:1]
            for mark in self._marks:  # one for each 2% of age is finer than the model can tell
                if mark[1] - kept[-1][1] > (self.now - mark[1]) // 50:
                    kept.append(mark)
            self._marks = kept
