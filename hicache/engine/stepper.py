"""One turn of plan, launch and commit."""

import time
from collections.abc import Callable

from hicache.engine.plan import Outcome, Runner
from hicache.engine.scheduler import ScheduledStep, Scheduler

_Launched = tuple[ScheduledStep, Callable[[], list[Outcome]]]


class Stepper:
    """Where steps overlap, the commit is that of the step before."""

    def __init__(self, scheduler: Scheduler, runner: Runner, clock_s: Callable[[], float] = time.perf_counter) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._clock_s = clock_s
        self._in_flight: _Launched | None = None
        self._started_s = 0.0  # when the device began the oldest step that is still open

    def advance(self) -> bool:
        """Returns whether there was anything to do."""
        earlier, self._in_flight = self._in_flight, None
        step = None if earlier and earlier[0].is_serial else self._scheduler.plan()
        if not earlier:
            self._started_s = self._clock_s()
        if step:
            self._in_flight = step, self._runner.launch(step.plan)
        if not self._runner.overlaps_steps:
            earlier, self._in_flight = self._in_flight, None
        if earlier:
            outcomes, now_s = earlier[1](), self._clock_s()
            self._scheduler.commit(earlier[0], outcomes, now_s - self._started_s)
            self._started_s = now_s
        return bool(step or earlier)
