"""The engine's thread: plan, execute, commit. Other threads reach it only through a queue."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from hicache.engine.plan import Outcome, Runner
from hicache.engine.scheduler import ScheduledStep, Scheduler
from hicache.engine.sequence import Sequence
from hicache.errors import EngineError

logger = logging.getLogger(__name__)

_TRANSFER_POLL_S = 0.05  # transfers wake the loop when they end; this is for those that never do


class Mailbox:
    """Work for the engine's thread."""

    def __init__(self) -> None:
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def post(self, command: Callable[[], None]) -> None:
        self._commands.put(command)

    def wake(self) -> None:
        self.post(lambda: None)

    def run_pending(self, wait_s: float | None) -> None:
        """Waits that long for a first command; None is for ever."""
        try:
            command = self._commands.get(timeout=wait_s)
        except Empty:
            return
        command()
        for _ in range(self._commands.qsize()):
            self._commands.get()()


class Stepper:
    """Plan, launch, commit. Where steps overlap, the commit is that of the step before."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._in_flight: tuple[ScheduledStep, Callable[[], list[Outcome]]] | None = None

    def advance(self) -> bool:
        """Returns whether there was anything to do."""
        step = self._scheduler.plan()
        due = (step, self._runner.launch(step.plan)) if step else None
        if self._runner.overlaps_steps:
            due, self._in_flight = self._in_flight, due
        if due:
            self._scheduler.commit(due[0], due[1]())
        return bool(step or due)


class StepLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner, mailbox: Mailbox) -> None:
        self._scheduler = scheduler
        self._stepper = Stepper(scheduler, runner)
        self._mailbox = mailbox
        self._lock = threading.Lock()  # nothing is posted once `failure` is set
        self._flushes: list[Future[None]] = []
        self._arriving = 0
        self._final_stats: dict[str, Any] | None = None
        self.failure: EngineError | None = None
        self._thread = threading.Thread(target=self._run, name="hicache-engine", daemon=True)
        self._thread.start()

    @property
    def open_requests(self) -> int:
        self._raise_if_stopped()
        return self._arriving + len(self._scheduler.waiting) + len(self._scheduler.running)

    def submit(self, sequence: Sequence) -> None:
        with self._lock:
            self._raise_if_stopped()
            self._arriving += 1
            self._mailbox.post(partial(self._add, sequence))

    def cancel(self, sequence: Sequence) -> None:
        self._mailbox.post(lambda: self._scheduler.remove(sequence))

    def flush(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # a caller that gives up must not cancel it
        with self._lock:
            self._raise_if_stopped()
            self._flushes = [flush for flush in self._flushes if not flush.done()] + [done]
            self._mailbox.post(lambda: None if self.failure else self._scheduler.cache.flush(done))
        return done

    def stats(self) -> dict[str, Any]:
        """Reads counters only, so it needs no turn on the engine's thread."""
        if self._final_stats:
            return self._final_stats
        scheduler = self._scheduler
        return {
            "running_requests": len(scheduler.running),
            "waiting_requests": len(scheduler.waiting),
            **vars(scheduler.counters),
            "cached_tokens": scheduler.hits.total,
            "cached_tokens_by_tier": dict(vars(scheduler.hits)),
            "tiers": scheduler.cache.stats(),
        }

    def stop(self) -> None:
        """Fails open requests, and returns once memory has been written back."""
        self._refuse_work(EngineError("the engine is closed"))
        self._mailbox.wake()
        self._thread.join()
        self._final_stats = self.stats()
        del self._scheduler, self._stepper  # gives the weights and pools back, whoever still holds the engine

    def _run(self) -> None:
        try:
            while not self.failure:
                self._mailbox.run_pending(wait_s=self._step())
            for sequence in self._fail_open_requests():
                self._scheduler.remove(sequence)
            self._write_back()
        except Exception as error:
            logger.exception("The engine failed")
            self._refuse_work(EngineError(f"the engine failed: {error!r}"))
            self._fail_open_requests()
        for flush in self._flushes:
            if not flush.done():
                flush.set_exception(self.failure)

    def _step(self) -> float | None:
        """Returns how long the loop may then sleep."""
        if self._stepper.advance():
            return 0
        return _TRANSFER_POLL_S if self._scheduler.cache.busy or self._scheduler.waiting else None

    def _add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)
        with self._lock:
            self._arriving -= 1

    def _fail_open_requests(self) -> list[Sequence]:
        assert self.failure is not None
        self._mailbox.run_pending(wait_s=0)
        sequences = [*self._scheduler.waiting, *self._scheduler.running]
        for sequence in sequences:
            sequence.listener.on_error(self.failure)
        return sequences

    def _write_back(self) -> None:
        cache = self._scheduler.cache
        cache.flush(Future())
        while cache.busy:
            self._mailbox.run_pending(_TRANSFER_POLL_S)
            cache.poll()

    def _refuse_work(self, failure: EngineError) -> None:
        with self._lock:
            self.failure = self.failure or failure

    def _raise_if_stopped(self) -> None:
        if self.failure:
            raise EngineError(str(self.failure))
