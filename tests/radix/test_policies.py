"""The learned policy, on traffic whose best treatment is known."""

import itertools
import random
import time

import pytest

from hicache.bench.simulation import Simulation, TierBlocks
from hicache.radix import policies
from hicache.radix.keys import Namespace
from hicache.radix.policies import Learned
from hicache.radix.tree import RadixTree

IDS = itertools.count(1)


def fresh(count):
    return list(itertools.islice(IDS, count))


def hit_rate(prompts, policy, sizes):
    simulation = Simulation(sizes, policy)
    return sum(simulation.run(prompt, []).total for prompt in prompts) / sum(map(len, prompts))


def loop():
    """Half as much again as fits, so two thirds could hit and LRU hits nothing."""
    return [fresh(4) for _ in range(30)] * 25


def favourites_among_one_offs():
    """The favourites just fit, and are a third of the traffic."""
    generator, favourites = random.Random(0), [fresh(4) for _ in range(18)]
    return [generator.choice(favourites) if generator.random() < 1 / 3 else fresh(4) for _ in range(900)]


def bursts():
    """Each prompt is popular for a while and then never again, so counting uses misleads."""
    generator, prompts = random.Random(0), [fresh(4) for _ in range(200)]
    return [prompts[now // 6 + generator.randrange(15)] for now in range(900)]


@pytest.mark.parametrize(
    "sizes", [TierBlocks(80), TierBlocks(4, host=80), TierBlocks(4, storage=80)], ids=["device", "host", "storage"]
)
@pytest.mark.parametrize(("traffic", "least_gain"), [(loop, 0.5), (favourites_among_one_offs, 0.15), (bursts, -0.01)])
def test_auto_against_lru_in_each_tier(traffic, least_gain, sizes):
    prompts = traffic()
    assert hit_rate(prompts, "auto", sizes) >= hit_rate(prompts, "lru", sizes) + least_gain


def test_it_still_learns_when_it_remembers_only_some_pages(monkeypatch):
    monkeypatch.setattr(policies, "_REMEMBERED_PAGES", 200)
    assert hit_rate(loop(), "auto", TierBlocks(80)) > 0.5


def observe(policy, tree, tokens, added_pages=True):
    path = []
    for token in tokens:
        path.append(tree.insert(Namespace.derive("model"), path[-1] if path else None, (token,)))
    policy.observe(path, added_pages)
    return path


def test_with_no_evidence_older_is_worth_less():
    policy = Learned(100)
    worths = [policy.worth(kind=0, tick=-age) for age in range(5000)]
    assert worths == sorted(worths, reverse=True) and worths[0] > worths[-1]


def test_what_it_remembers_is_bounded_and_the_wall_clock_agrees_with_its_own(monkeypatch):
    monkeypatch.setattr(policies, "_REMEMBERED_PAGES", 100)
    monkeypatch.setattr(policies, "_MAX_MARKS", 300)
    policy, tree = Learned(10), RadixTree(1)
    monkeypatch.setattr(time, "time_ns", lambda: policy.now * 10**9)
    for added_pages in (True, False):
        for _ in range(2000):
            observe(policy, tree, fresh(2) if added_pages else [1, 2], added_pages)
    assert len(policy._visits) == 100 and len(policy._marks) <= 300
    assert sum(map(len, policy._model._bands)) < 600
    for tick in (0, 700, policy.now - 50, policy.now):
        assert policy.stored_worth(3, tick * 10**6 + 1) == policy.worth(3, tick)
