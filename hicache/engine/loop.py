"""The engine's thread: plan, execute, commit. Other threads reach it only through a queue."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from hicache.engine.crash_dump import write_crash_dump
from hicache.engine.plan import Runner
from hicache.engine.scheduler import Scheduler
from hicache.engine.sequence import Sequence
from hicache.engine.stepper import Stepper
from hicache.errors import EngineClosedError, EngineError, HicacheError
from hicache.tiers.control import CacheControl, Task, Value

logger = logging.getLogger(__name__)

_TRANSFER_POLL_S = 0.01  # transfers wake the loop when they end; this is for their deadlines
_IDLE_POLL_S = 5.0


class Mailbox:
    """Work for the engine's thread."""

    def __init__(self) -> None:
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def post(self, command: Callable[[], None]) -> None:
        self._commands.put(command)

    def wake(self) -> None:
        self.post(lambda: None)

    def run_pending(self, wait_s: float) -> None:
        """Waits that long for a first command."""
        try:
            command = self._commands.get(timeout=wait_s)
        except Empty:
            return
        command()
        for _ in range(self._commands.qsize()):
            self._commands.get()()


class _Arrival(NamedTuple):
    task: Task[Any]
    future: Future[Any]
    alone: bool


class StepLoop:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, mailbox: Mailbox, step_timeout_s: float, dump_folder: Path | None
    ) -> None:
        self.failure: EngineError | None = None
        self._scheduler = scheduler
        self._stepper = Stepper(scheduler, runner)
        self._mailbox = mailbox
        self._dump_folder = dump_folder
        self._lock = threading.Lock()  # nothing new is accepted once `failure` is set
        self._arriving: deque[_Arrival] = deque()
        self._tasks: dict[Future[Any], Task[Any]] = {}
        self._final_stats: dict[str, Any] | None = None
        self._step_started_s: float | None = None
        self._ended = threading.Event()  # the thread has returned, or is stuck
        threading.Thread(target=self._run, name="hicache-engine", daemon=True).start()
        threading.Thread(target=self._watch, args=[step_timeout_s], name="hicache-watchdog", daemon=True).start()

    @property
    def open_requests(self) -> int:
        self.raise_if_stopped()
        return len(self._arriving) + len(self._scheduler.waiting) + len(self._scheduler.running)

    def run(self, make_task: Callable[[Scheduler], Task[Value]], alone: bool = False) -> Future[Value]:
        """Resume a generator between steps until it returns. Cancelling the future closes it.

        With `alone` it starts once all earlier work has ended, and later work waits for that.
        """
        future: Future[Value] = Future()
        with self._lock:
            self.raise_if_stopped()
            self._arriving.append(_Arrival(make_task(self._scheduler), future, alone))
        self._mailbox.wake()
        return future

    def call(self, function: Callable[[Scheduler], Value], alone: bool = False) -> Future[Value]:
        def task(scheduler: Scheduler) -> Task[Value]:
            yield from ()
            return function(scheduler)

        return self.run(task, alone)

    def post(self, command: Callable[[Scheduler], None]) -> None:
        """Unlike a call, it waits for nothing."""
        self._mailbox.post(lambda: command(self._scheduler))

    def stats(self) -> dict[str, Any]:
        """Reads counters only, so it needs no turn on the engine's thread."""
        return self._final_stats or self._scheduler.stats()

    def stop(self) -> None:
        """Fails open requests, and returns once memory has been written back."""
        self._refuse_work(EngineClosedError("the engine has been shut down"))
        self._mailbox.wake()
        self._ended.wait()
        self._final_stats = self.stats()
        del (
            self._scheduler,
            self._stepper,
            self._tasks,
        )  # gives the weights and pools back, whoever still holds the engine

    def _run(self) -> None:
        try:
            while not self.failure:
                self._mailbox.run_pending(wait_s=self._turn())
            if not self._ended.is_set():
                self._shut_down()
        except Exception as error:
            if not self._ended.is_set():
                logger.exception("The engine failed")
                self._crash(
                    str(error) if isinstance(error, EngineError) else f"the engine failed: {type(error).__name__}"
                )
        self._ended.set()

    def _turn(self) -> float:
        """Returns how long the loop may then sleep."""
        self._start_arrivals()
        self._step_started_s = time.monotonic()
        stepped = self._stepper.advance()
        self._step_started_s, waiting = None, len(self._scheduler.waiting)
        for future, task in list(self._tasks.items()):
            if not _resume(task, future):
                del self._tasks[future]
        if stepped or len(self._scheduler.waiting) > waiting:  # a task may have added a sequence
            return 0
        is_waiting = self._scheduler.cache.busy or waiting or self._tasks or self._arriving
        return _TRANSFER_POLL_S if is_waiting else _IDLE_POLL_S

    def _start_arrivals(self) -> None:
        """In order, so that a purge sees every request that was submitted before it."""
        scheduler = self._scheduler
        while self._arriving:
            task, future, alone = self._arriving[0]
            if alone and (scheduler.waiting or scheduler.running or self._tasks):
                return
            if _resume(task, future):
                self._tasks[future] = task
            self._arriving.popleft()

    def _shut_down(self) -> None:
        cache = self._scheduler.cache
        for sequence in self._fail_open_work():
            self._scheduler.remove(sequence)
        for _ in CacheControl(cache).flush():
            self._mailbox.run_pending(_TRANSFER_POLL_S)
            cache.poll()

    def _watch(self, timeout_s: float) -> None:
        while not self._ended.wait(timeout_s / 4):
            if (started_s := self._step_started_s) and time.monotonic() - started_s > timeout_s:
                logger.error("A step has run for over %g s; see --watchdog-timeout", timeout_s)
                self._crash(f"the engine is stuck: a step has run for over {timeout_s:g} s")
                self._ended.set()

    def _crash(self, reason: str) -> None:
        self._refuse_work(EngineError(reason))
        try:
            if self._dump_folder:
                write_crash_dump(self._dump_folder, reason, self._scheduler)
        finally:
            self._fail_open_work()

    def _fail_open_work(self) -> list[Sequence]:
        assert self.failure is not None
        sequences = [*self._scheduler.waiting, *self._scheduler.running]
        for sequence in sequences:
            sequence.listener.on_error(self.failure)
        for future in [*self._tasks, *(arrival.future for arrival in list(self._arriving))]:
            with contextlib.suppress(InvalidStateError):
                future.set_exception(self.failure)
        return sequences

    def _refuse_work(self, failure: EngineError) -> None:
        with self._lock:
            self.failure = self.failure or failure

    def raise_if_stopped(self) -> None:
        if self.failure:
            raise type(self.failure)(str(self.failure))


def _resume(task: Task[Value], future: Future[Value]) -> bool:
    """Returns whether the task goes on."""
    with contextlib.suppress(InvalidStateError):  # the caller has cancelled it
        try:
            if not future.cancelled():
                next(task)
                return True
        except StopIteration as end:
            future.set_result(end.value)
        except HicacheError as error:
            future.set_exception(error)
    task.close()
    return False
