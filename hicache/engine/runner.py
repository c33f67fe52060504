"""Executes plans on the CPU."""

from collections.abc import Callable

from hicache.engine.plan import Outcome, Plan
from hicache.kernels.interface import Step
from hicache.sampler.cpu import sample


class CpuRunner:
    def __init__(self, step: Step) -> None:
        self._step = step

    def launch(self, plan: Plan) -> Callable[[], list[Outcome]]:
        output = self._step(plan.spans)
        samples = map(sample, output.logits.numpy(), plan.draws)
        outcomes = []
        for span, finite in zip(plan.spans, output.finite, strict=True):
            drawn = next(samples) if span.wants_logits else None
            outcomes.append(Outcome(finite and bool(drawn) == span.wants_logits, [drawn] if drawn else []))
        return lambda: outcomes
