import random

import pytest

from hicache import SamplingParams
from hicache.engine.drafts import Drafter
from hicache.engine.pace import Pace
from tests.checkpoints import OTHERS, PROMPT


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    """Otherwise it would depend on the clock whether any are made."""
    monkeypatch.setattr(Pace, "row_cost", lambda *_: 0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"seed": 1},
        {"seed": 1, "frequency_penalty": 0.5, "regex": "[a-d]{70}"},
        {"seed": 1, "stop": "x"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_drafts_never_change_a_reply(start, options, kv_cache_dtype):
    params, prompts = SamplingParams(max_tokens=90, logprobs=3, **options), [PROMPT, OTHERS[0][:7]]
    plain = start(speculation="off", no_prefix_cache=True, kv_cache_dtype=kv_cache_dtype)
    engine, expected = start(kv_cache_dtype=kv_cache_dtype), plain.generate(prompts, params)
    engine.generate(prompts, params.model_copy(update={"seed": 2, "temperature": 0.05}))  # leaves wrong drafts
    for _ in range(2):
        results = engine.generate(prompts, params)
        assert [(r.text, r.logprobs) for r in results] == [(r.text, r.logprobs) for r in expected]
    stats, tokens = engine.cache_stats(), sum(len(result.token_ids) for result in expected)
    assert stats["drafted_tokens"] > stats["accepted_draft_tokens"] > 0.6 * tokens
    assert plain.cache_stats()["drafted_tokens"] == 0
    # What rejected drafts wrote must not have reached the cache.
    longer = [PROMPT + expected[0].token_ids + [5]]
    assert engine.generate(longer, params)[0].logprobs == plain.generate(longer, params)[0].logprobs


def test_no_draft_comes_from_another_tenant(start):
    def accepted(tenant):
        before = engine.cache_stats()["accepted_draft_tokens"]
        engine.generate([[5, 6]], SamplingParams(max_tokens=40, seed=0, temperature=5, ignore_eos=True), tenant=tenant)
        return engine.cache_stats()["accepted_draft_tokens"] - before

    engine = start()
    assert [accepted("a"), accepted("b"), accepted("a") > 30] == [0, 0, True]


def test_a_quotation_is_drafted_and_guesses_that_fail_are_given_up():
    assert Drafter().propose([*range(100), *range(20, 40)], [], row_cost=0.05)[:6] == [40, 41, 42, 43, 44, 45]
    generator, drafter = random.Random(0), Drafter()
    tokens = generator.choices(range(12), k=2000)
    drafted = [len(drafter.propose(tokens[:end], [], row_cost=0.25)) for end in range(1000, 2000)]
    assert sum(drafted[:500]) > 0 and sum(drafted[500:]) < 25
