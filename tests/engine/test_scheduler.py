from hicache.engine.plan import Outcome
from hicache.engine.scheduler import Scheduler
from hicache.engine.sequence import Sampling, Sequence
from hicache.kernels.interface import StepLimits
from hicache.radix.eviction import POLICIES
from hicache.sampler.draw import Sample
from hicache.tiers.cache import TieredCache
from hicache.tiers.memory import CpuDevicePages
from hicache.tiers.placement import Placement
from hicache.tiers.tier import MemoryTier
from tests.simulator import LAYOUT, NAMESPACES


class Patient:
    def on_sample(self, *_):
        return True


def scheduler_with(*prompts):
    device = MemoryTier(CpuDevicePages(LAYOUT, 500, None), POLICIES["lru"])
    scheduler = Scheduler(
        TieredCache(Placement(device, None, None, "write_through", lambda: None)), StepLimits(32, 8, 2000)
    )
    sequences = [Sequence(prompt, Sampling(2000), NAMESPACES[0], Patient()) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler, sequences


def run_step(scheduler):
    step = scheduler.plan()
    scheduler.commit(step, [Outcome(True, [Sample(0)] * span.logit_rows) for span in step.plan.spans], 0)
    return {share.seat.sequence: len(span.tokens) for share, span in zip(step.shares, step.plan.spans, strict=True)}


def test_a_long_prefill_stalls_nobody():
    scheduler, (long, short) = scheduler_with([1] * 1000, [2] * 10)
    assert run_step(scheduler) == {short: 10, long: 22}
    assert run_step(scheduler) == {short: 1, long: 31}


def test_short_prompts_cannot_starve_a_long_one():
    scheduler, (long,) = scheduler_with([1] * 1000)
    run_step(scheduler)
    for token in range(2, 9):
        scheduler.add(Sequence([token] * 8, long.sampling, long.namespace, Patient()))
    assert run_step(scheduler)[long] == 8


def test_a_retry_resumes_from_the_pages_already_computed():
    scheduler, (first,) = scheduler_with([1] * 1000)
    run_step(scheduler)
    run_step(scheduler)
    scheduler.remove(first)
    retry = Sequence([1] * 1000, first.sampling, first.namespace, Patient())
    scheduler.add(retry)
    run_step(scheduler)
    assert retry.hits.total == 64
