"""The records that pass between the scheduler and whatever executes its steps. All are plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from hicache.kernels.interface import Span
from hicache.sampler.draw import Draw, Sample


@dataclass(frozen=True)
class Plan:
    spans: list[Span]
    draws: list[Draw]  # one for each span that wants logits


@dataclass(frozen=True)
class Outcome:
    """What became of one span."""

    finite: bool  # whether its KV and logits are numbers
    samples: list[Sample]


class Runner(Protocol):
    def launch(self, plan: Plan) -> Callable[[], list[Outcome]]:
        """Start a step; the result waits for it to end."""
