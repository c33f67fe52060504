"""One turn of plan, launch and commit."""

import time
from collections.abc import Callable

from hicache.engine.plan import Outcome, Runner
from hicache.engine.scheduler import ScheduledStep, Scheduler

_PREFILL_TOKENS = 32  # a shorter span says more about the memory's speed than about prefill's


class Stepper:
    """Where steps overlap, the commit is that of the step before."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._in_flight: tuple[ScheduledStep, Callable[[], list[Outcome]]] | None = None

    def advance(self) -> bool:
        """Returns whether there was anything to do."""
        step, start_s = self._scheduler.plan(), time.perf_counter()
        due = (step, self._runner.launch(step.plan)) if step else None
        if self._runner.overlaps_steps:
            due, self._in_flight = self._in_flight, due
        if not due:
            return bool(step)
        step, outcomes = due[0], due[1]()
        heights = [len(span.tokens) for span in step.plan.spans]
        if max(heights) >= _PREFILL_TOKENS:
            self._scheduler.cache.note_prefill(sum(heights), time.perf_counter() - start_s)
        self._scheduler.commit(step, outcomes)
        return True
