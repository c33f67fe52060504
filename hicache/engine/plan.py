"""The records that pass between the scheduler and whatever executes its steps. All are plain data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from hicache.kernels.interface import Span
from hicache.sampler.draw import Draw, Sample


@dataclass(frozen=True)
class Outcome:
    """What became of one span."""

    finite: bool  # whether its KV and logits are numbers
    samples: list[Sample]


@dataclass(frozen=True)
class Plan:
    spans: list[Span]
    draws: list[Draw]  # one for each span that wants logits

    def outcomes(self, finite_kv: list[bool], samples: Iterable[Sample | None]) -> list[Outcome]:
        """Pair each span with its sample, where None means that the logits were not numbers."""
        in_order, outcomes = iter(samples), []
        for span, finite in zip(self.spans, finite_kv, strict=True):
            sample = next(in_order) if span.logit_rows else None
            outcomes.append(Outcome(finite and bool(sample) == span.logit_rows, [sample] if sample else []))
        return outcomes


class Runner(Protocol):
    overlaps_steps: bool  # whether to launch the next step before this one has ended

    def launch(self, plan: Plan) -> Callable[[], list[Outcome]]:
        """Start a step; the result waits for it to end."""
