"""Sequences that a task runs for one token each."""

from dataclasses import dataclass

from hicache.engine.scheduler import Scheduler
from hicache.engine.sequence import FinishReason, Sequence
from hicache.errors import HicacheError
from hicache.sampler.draw import Sample
from hicache.tiers.control import Task
from hicache.tiers.restore import Hits


@dataclass
class SingleSample:
    """A `Listener` that keeps the first sample and asks for no more."""

    outcome: Sample | HicacheError | None = None

    def on_sample(self, sample: Sample, hits: Hits, finish_reason: FinishReason | None) -> bool:
        self.outcome = sample
        return False

    def on_error(self, error: HicacheError) -> None:
        self.outcome = error

    def wait(self) -> Task[Sample]:
        while not self.outcome:
            yield
        if isinstance(self.outcome, HicacheError):
            raise self.outcome
        return self.outcome


def draw_once(scheduler: Scheduler, sequences: list[Sequence], is_urgent: bool = False) -> Task[list[Sample]]:
    """Each sequence's listener must be a `SingleSample`. Urgent ones pass the waiting line."""
    samples = []
    try:
        for sequence in sequences:
            (scheduler.waiting.add_first if is_urgent else scheduler.add)(sequence)
        for sequence in sequences:
            assert isinstance(sequence.listener, SingleSample)
            samples.append((yield from sequence.listener.wait()))
    finally:
        for sequence in sequences:
            scheduler.remove(sequence)
    return samples
