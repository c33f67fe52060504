"""Decides what each step computes. It holds no tensors and does no I/O.

There is no prefill or decode phase: each sequence's computed tokens catch up with its known
tokens, under one budget for the step.
"""

from collections import deque
from dataclasses import dataclass

from hicache.engine.plan import Outcome, Plan
from hicache.engine.sequence import Sequence
from hicache.errors import EngineError
from hicache.kernels.interface import Span, StepLimits
from hicache.tiers.cache import Lease, Match, TieredCache
from hicache.tiers.restore import Hits

_MAX_PASSED_OVER = 64  # bounds the matching that one step spends on sequences that must wait


@dataclass(frozen=True)
class ScheduledStep:
    plan: Plan
    sequences: list[Sequence]  # one for each span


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
        self.running: dict[Sequence, Lease] = {}  # oldest first
        self.counters = _Counters()
        self.hits = Hits()
        self._limits = limits
        self._restoring: list[Sequence] = []  # running, but waiting for KV

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """What it computed stays in the cache."""
        if sequence in self.running:
            self.cache.release(self.running.pop(sequence), sequence.tokens, sequence.computed)
            sequence.computed = 0
            if sequence in self._restoring:
                self._restoring.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> ScheduledStep | None:
        """None if nothing can run until a request or a transfer arrives."""
        self.cache.poll()
        self._start_restored()
        if self._grow_running():
            self._admit_waiting()
        shares = self._share_budget([sequence for sequence in self.running if self._can_run(sequence)])
        spans, draws = [], []
        for sequence, count in shares.items():
            end = sequence.computed + count
            is_last = end == len(sequence.tokens)
            pages = list(self.running[sequence].pages)
            spans.append(Span(sequence.tokens[sequence.computed : end], sequence.computed, pages, is_last))
            if is_last:
                draws.append(sequence.sampling.draw(end))
        return ScheduledStep(Plan(spans, draws), list(shares)) if spans else None

    def commit(self, step: ScheduledStep, outcomes: list[Outcome]) -> None:
        for sequence, span, outcome in zip(step.sequences, step.plan.spans, outcomes, strict=True):
            if not outcome.finite:
                self.remove(sequence)
                sequence.listener.on_error(EngineError("the model produced values that are not finite"))
                continue
            sequence.computed = span.end
            self.counters.computed_tokens += len(span.tokens)
            self.counters.generated_tokens += len(outcome.samples)
            self.cache.publish(self.running[sequence], sequence.tokens, sequence.computed)
            if not all(map(sequence.append, outcome.samples)):
                self.remove(sequence)

    def _start_restored(self) -> None:
        for sequence in [sequence for sequence in self._restoring if not self.running[sequence].restore]:
            self._restoring.remove(sequence)
            lease = self.running[sequence]
            sequence.computed = lease.hits.total
            self.cache.publish(lease, sequence.tokens, sequence.computed)
            if sequence.hits is None:
                sequence.hits = lease.hits
                self.hits += lease.hits
                self.counters.requests += 1
                self.counters.prompt_tokens += len(sequence.tokens)

    def _grow_running(self) -> bool:
        """Give each sequence a page for its next token; returns whether there was enough for all."""
        enough = True
        for sequence, lease in list(self.running.items()):
            if sequence not in self.running or self._has_pages(sequence):
                continue
            while not self.cache.spare_pages and sequence in self.running:
                self._preempt(next(reversed(self.running)))
                enough = False
            if sequence in self.running:
                enough &= self.cache.grow(lease, headroom_pages=len(self.running) - 1)
        return enough

    def _preempt(self, sequence: Sequence) -> None:
        """Its pages become ordinary cache, which eviction moves down the tiers."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.counters.preemptions += 1

    def _admit_waiting(self) -> None:
        passed_over: list[Sequence] = []
        while self.waiting and self._has_seat() and len(passed_over) < _MAX_PASSED_OVER:
            sequence = self.waiting[0]
            match = self.cache.match(sequence.namespace, sequence.tokens)
            if self._next_page_is_coming(match):
                passed_over.append(self.waiting.popleft())
                continue
            # A page of headroom for each running sequence keeps admission from causing preemption.
            lease = self.cache.acquire(match, len(sequence.tokens), headroom_pages=len(self.running))
            if not lease:
                break
            self.running[self.waiting.popleft()] = lease
            self._restoring.append(sequence)
            self._start_restored()
        self.waiting.extendleft(reversed(passed_over))

    def _has_seat(self) -> bool:
        # Every sequence must be able to get a token in every step.
        return len(self.running) < min(self._limits.sequences, self._limits.tokens)

    def _next_page_is_coming(self, match: Match) -> bool:
        """Whether a running sequence is about to compute or restore the first page that `match` lacks."""
        start = len(match.on_device) * self.cache.page_size
        end = start + self.cache.page_size
        return end <= len(match.tokens) and any(
            len(lease.path) <= len(match.on_device)
            and other.namespace == match.namespace
            and other.tokens[start:end] == match.tokens[start:end]
            and other.tokens[:start] == match.tokens[:start]
            for other, lease in self.running.items()
        )

    def _has_pages(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= len(self.running[sequence].pages) * self.cache.page_size

    def _can_run(self, sequence: Sequence) -> bool:
        return sequence not in self._restoring and self._has_pages(sequence)

    def _share_budget(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Short jobs first, so that a long prefill stalls nobody; then the oldest, so that it ends."""
        shares: dict[Sequence, int] = {}
        left = self._limits.tokens
        for sequence in sorted(sequences, key=lambda sequence: sequence.remaining):
            if sequence.remaining > 1 and left - sequence.remaining < self._limits.tokens // 4:
                break
            shares[sequence] = sequence.remaining
            left -= sequence.remaining
        for sequence in sequences:
            if left and sequence not in shares:
                shares[sequence] = min(sequence.remaining, left)
                left -= shares[sequence]
        return shares
