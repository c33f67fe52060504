"""Decides what each step computes. It holds no tensors and does no I/O.

There is no prefill or decode phase: each sequence's computed tokens catch up with its known
tokens, under one budget for the step. One step may be planned before the last is committed.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

from hicache.engine.plan import Outcome, Plan
from hicache.engine.sequence import Sequence
from hicache.errors import EngineError
from hicache.kernels.interface import Span, StepLimits
from hicache.tiers.cache import Caching, Lease, Match, TieredCache
from hicache.tiers.control import Scope
from hicache.tiers.restore import Hits

_MAX_PASSED_OVER = 64  # bounds the matching that one step spends on sequences that must wait


@dataclass(eq=False)
class Seat:
    """A sequence's progress since it was last admitted."""

    sequence: Sequence
    lease: Lease
    waiting_for_kv: bool = True
    computed: int = 0  # tokens whose KV is in the pages
    scheduled: int = 0  # the same, once the steps under way have ended
    pending_draws: int = 0  # tokens that those steps will add
    last_draw: int = 0  # the place of the last of them among its step's draws

    @property
    def known(self) -> int:
        return len(self.sequence.tokens) + self.pending_draws

    @property
    def remaining(self) -> int:
        """The token that ends a sequence is never computed."""
        return self.known - self.scheduled if self.known < self.sequence.sampling.max_length else 0

    def lacks_page(self, page_size: int) -> bool:
        return self.remaining > 0 and self.known > len(self.lease.pages) * page_size


@dataclass(frozen=True)
class ScheduledStep:
    plan: Plan
    seats: list[Seat]  # one for each span


@dataclass
class _Counters:
    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, cache: TieredCache, limits: StepLimits) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, Seat] = {}  # oldest first
        self.counters = _Counters()
        self.hits = Hits()
        self._limits = limits
        self._max_seats = min(limits.sequences, limits.tokens)  # each must be able to get a token in every step

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """What it computed stays in the cache."""
        if seat := self.running.pop(sequence, None):
            self.cache.release(seat.lease, sequence.tokens, seat.computed)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def stop_caching(self, scope: Scope) -> int:
        """Part the sequences in the scope from the cache: they start over, in pages of their own."""
        covered = [one for one in (*self.running, *self.waiting) if scope.covers(one.namespace, one.tokens)]
        for sequence in reversed(covered):
            sequence.caching = Caching.OFF
            if sequence in self.running and self.running[sequence].lease.caching:
                self._preempt(sequence)
        return len(covered)

    def plan(self) -> ScheduledStep | None:
        """None if nothing can run until a request, a transfer or a commit arrives."""
        self.cache.poll()
        for seat in self.running.values():
            self._start_if_restored(seat)
        if self._grow_running():
            self._admit_waiting()
        shares, plan = self._share_budget(list(filter(self._can_run, self.running.values()))), Plan([], [])
        for seat, count in shares.items():
            start, count = seat.lease.restore.trim(seat.scheduled, count, seat.known)
            seat.scheduled = start + count
            tokens = seat.sequence.tokens[start : seat.scheduled] or [~seat.last_draw]
            wants_logits = seat.scheduled == seat.known
            plan.spans.append(Span(tokens, start, list(seat.lease.pages), wants_logits))
            if wants_logits:
                seat.pending_draws += 1
                seat.last_draw = len(plan.draws)
                plan.draws.append(seat.sequence.sampling.draw(seat.scheduled))
        return ScheduledStep(plan, list(shares)) if shares else None

    def commit(self, step: ScheduledStep, outcomes: list[Outcome]) -> None:
        for seat, span, outcome in zip(step.seats, step.plan.spans, outcomes, strict=True):
            sequence = seat.sequence
            if not self._is_seated(seat):  # it ended, or was preempted, while the step ran
                continue
            if not outcome.finite:
                self.remove(sequence)
                sequence.listener.on_error(EngineError("the model produced values that are not finite"))
                continue
            seat.computed = span.end
            seat.pending_draws -= span.logit_rows
            self.counters.computed_tokens += len(span.tokens)
            self.counters.generated_tokens += len(outcome.samples)
            self.cache.publish(seat.lease, sequence.tokens, seat.computed)
            if outcome.samples and sequence.hits and not sequence.has_replied:
                self.hits += sequence.hits
                self.counters.requests += 1
                self.counters.prompt_tokens += len(sequence.tokens)
            if not all(map(sequence.append, outcome.samples)):
                self.remove(sequence)

    def stats(self) -> dict[str, Any]:
        return {
            "running_requests": len(self.running),
            "waiting_requests": len(self.waiting),
            **vars(self.counters),
            "cached_tokens": self.hits.total,
            "cached_tokens_by_tier": dict(vars(self.hits)),
            "tiers": self.cache.stats(),
        }

    def _start_if_restored(self, seat: Seat) -> None:
        if not seat.waiting_for_kv or not seat.lease.restore.usable:
            return
        sequence, hits = seat.sequence, seat.lease.restore.hits
        seat.waiting_for_kv = False
        seat.computed = seat.scheduled = hits.total
        self.cache.publish(seat.lease, sequence.tokens, seat.computed)
        sequence.hits = sequence.hits or hits

    def _grow_running(self) -> bool:
        """Give each sequence a page for its next token; returns whether there was enough for all."""
        enough = True
        for seat in [seat for seat in self.running.values() if seat.lacks_page(self.cache.page_size)]:
            while self._is_seated(seat) and not self.cache.spare_pages:
                self._preempt(next(reversed(self.running)))
                enough = False
            if self._is_seated(seat):
                enough &= self.cache.grow(seat.lease, headroom_pages=len(self.running) - 1)
        return enough

    def _preempt(self, sequence: Sequence) -> None:
        """Its pages become ordinary cache, which eviction moves down the tiers."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.counters.preemptions += 1

    def _admit_waiting(self) -> None:
        passed_over: list[Sequence] = []
        while self.waiting and len(self.running) < self._max_seats and len(passed_over) < _MAX_PASSED_OVER:
            sequence = self.waiting[0]
            match = self.cache.match(sequence.namespace, sequence.tokens, sequence.caching)
            if self._next_page_is_coming(match):
                passed_over.append(self.waiting.popleft())
                continue
            # A page of headroom for each running sequence keeps admission from causing preemption.
            lease = self.cache.acquire(match, len(sequence.tokens), headroom_pages=len(self.running))
            if not lease:
                break
            self.running[sequence] = Seat(self.waiting.popleft(), lease)
            self._start_if_restored(self.running[sequence])
        self.waiting.extendleft(reversed(passed_over))

    def _next_page_is_coming(self, match: Match) -> bool:
        """Whether a running sequence is about to compute or restore the first page that `match` lacks."""
        start = len(match.on_device) * self.cache.page_size
        end = start + self.cache.page_size
        return end <= len(match.tokens) and any(
            seat.lease.caching
            and len(seat.lease.path) <= len(match.on_device)
            and other.namespace == match.namespace
            and other.tokens[start:end] == match.tokens[start:end]
            and other.tokens[:start] == match.tokens[:start]
            for other, seat in self.running.items()
        )

    def _is_seated(self, seat: Seat) -> bool:
        return self.running.get(seat.sequence) is seat

    def _can_run(self, seat: Seat) -> bool:
        return not seat.waiting_for_kv and seat.remaining > 0 and not seat.lacks_page(self.cache.page_size)

    def _share_budget(self, seats: list[Seat]) -> dict[Seat, int]:
        """Short jobs first, so that a long prefill stalls nobody; then the oldest, so that it ends."""
        shares: dict[Seat, int] = {}
        left = self._limits.tokens
        for seat in sorted(seats, key=lambda seat: seat.remaining):
            if seat.remaining > 1 and left - seat.remaining < self._limits.tokens // 4:
                break
            shares[seat] = seat.remaining
            left -= seat.remaining
        for seat in seats:
            if left and seat not in shares:
                shares[seat] = min(seat.remaining, left)
                left -= shares[seat]
        return shares
