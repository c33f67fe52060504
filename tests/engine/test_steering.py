"""Warm, pin, lookup and purge, and the walls between tenants."""

import threading

import pytest

from hicache import RequestError, Result, SamplingParams
from hicache.tiers.stores import LocalStore
from tests.checkpoints import OTHERS, PAGE_BYTES, PROMPT, flip_stored_byte, random_tokens, storage_stats

TIERS = {"device_cache_size": 45 * PAGE_BYTES, "host_cache_size": 100 * PAGE_BYTES}
NOTHING = {"device": 0, "host": 0, "storage": 0}


@pytest.mark.parametrize("write_policy", ["write_through", "write_through_selective", "write_back"])
def test_warm_stores_at_once_under_any_policy(start_on, check, write_policy):
    warmed = start_on(write_policy=write_policy).warm(PROMPT)
    assert (warmed.prompt_tokens, warmed.cached_tokens, warmed.stored_tokens) == (300, 0, 288)
    assert check(start_on(), PROMPT) == {"storage": 288}


def test_a_pin_survives_a_restart_and_churn_and_takes_at_most_half(start_on, check):
    with start_on(storage_size=65 * PAGE_BYTES) as engine:
        assert engine.warm(PROMPT, pin_seconds=3600).pinned_tokens == 288
        for prompt in (OTHERS[0], random_tokens(1000, 9)):
            with pytest.raises(RequestError, match="at most half"):
                engine.warm(prompt, pin_seconds=3600)
    engine = start_on()
    check(engine, *OTHERS)
    engine.flush_cache()
    assert storage_stats(engine)["evicted_pages"] > 0
    assert check(engine, PROMPT) == {"storage": 288}


@pytest.mark.parametrize(("tier", "sizes"), [("device", (45, 0)), ("host", (21, 45))])
def test_without_storage_a_pin_holds_in_the_lowest_memory_tier(start, check, tier, sizes):
    engine = start(storage="none", device_cache_size=sizes[0] * PAGE_BYTES, host_cache_size=sizes[1] * PAGE_BYTES)
    engine.warm(PROMPT, pin_seconds=3600)
    with pytest.raises(RequestError, match="at most half"):
        engine.warm(OTHERS[0], pin_seconds=3600)
    for other in OTHERS:
        check(engine, other)
    engine.flush_cache()
    assert engine.lookup(PROMPT).cached_tokens == 288
    assert check(engine, PROMPT)[tier] >= 256
    assert check(engine, random_tokens(engine.max_model_len - 12, 77)) == {}, "a pin must not block a long request"


def test_lookup_foretells_the_hit_and_changes_nothing(start_on, check):
    engine = start_on(**TIERS)
    for prompt in (PROMPT, *OTHERS):
        check(engine, prompt)
    for prompt, tier in [(OTHERS[-1], "device"), (OTHERS[-3], "host"), (PROMPT, "storage")]:
        found = engine.lookup(prompt)
        assert found == engine.lookup(prompt)
        assert found.miss is None and found.cached_tokens_by_tier[tier] > 0
        assert found.cached_tokens_by_tier == NOTHING | check(engine, prompt)


def test_lookup_shows_where_a_prompt_diverged_in_the_callers_own_words(start_on):
    engine, opening = start_on(), "You are a careful assistant. Today is "
    engine.warm(opening + "Monday, and the secret word is swordfish.")
    changed = opening + "Tuesday, and nothing else has changed at all."
    miss = engine.lookup(changed).miss
    assert vars(miss) == {
        "reason": "diverged",
        "token_index": 38,
        "text_before": opening[-16:],
        "text_after": "Tuesday, and not",
    }
    engine.flush_cache()
    miss = engine.lookup(changed).miss
    assert (miss.reason, miss.token_index) == ("diverged", 32)


def test_lookup_tells_unknown_from_evicted_and_unreadable(start, start_on, tmp_path):
    engine = start(storage="none", device_cache_size=20 * PAGE_BYTES)
    engine.warm(PROMPT[:100])
    assert [engine.lookup(prompt).miss.reason for prompt in (PROMPT, OTHERS[0])] == ["unknown"] * 2
    engine.warm(OTHERS[0])
    assert engine.lookup(PROMPT).miss.reason == "evicted"

    engine = start_on()
    engine.warm(PROMPT)
    engine.flush_cache()
    flip_stored_byte(tmp_path / "store")
    for found in (engine.lookup(PROMPT), engine.lookup(PROMPT)):
        assert found.miss.reason == "unreadable" and found.cached_tokens < 288


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_purging_a_prefix_covers_every_tier_and_spares_other_prompts(start_on, check, write_policy):
    engine, sibling = start_on(write_policy=write_policy, **TIERS), PROMPT[:64] + OTHERS[0][:100]
    engine.warm(PROMPT, pin_seconds=3600)
    check(engine, PROMPT + OTHERS[1][:40], PROMPT + OTHERS[2][:40], sibling)
    check(engine, OTHERS[3])
    removed = engine.purge(PROMPT).removed_tokens_by_tier
    assert min(removed.values()) > 0 and removed["storage"] >= 288 - 64
    assert [engine.lookup(prompt).cached_tokens for prompt in (PROMPT + OTHERS[1], sibling)] == [64, 163]
    engine.close()
    assert check(start_on(), PROMPT + OTHERS[1][:40]) == {"storage": 64}


def test_purge_covers_queued_writes(start_on, check, monkeypatch):
    engine, proceed, write = start_on(), threading.Event(), LocalStore.write
    monkeypatch.setattr(LocalStore, "write", lambda *arguments: proceed.wait() and write(*arguments))
    check(engine, PROMPT)
    assert storage_stats(engine)["pending_writes"] > 0
    threading.Timer(0.2, proceed.set).start()
    assert engine.purge(PROMPT).removed_tokens_by_tier["storage"] == 304
    engine.close()
    assert storage_stats(engine)["cached_pages"] == 0


def test_a_request_that_is_purged_while_it_runs_ends_unchanged_and_leaves_nothing(start, start_on):
    engine, params = start_on(), SamplingParams(temperature=0, ignore_eos=True, logprobs=0)
    stream = engine.stream(PROMPT, params)
    first = next(stream)
    assert engine.purge(PROMPT).uncached_requests == 1
    assert [Result.join([first, *stream])] == start(no_prefix_cache=True).generate([PROMPT], params)
    engine.flush_cache()
    assert storage_stats(engine)["cached_pages"] == engine.lookup(PROMPT).cached_tokens == 0


def test_purging_a_salt_or_a_tenant(start_on):
    engine = start_on()
    owners = [
        {"tenant": "a"},
        {"tenant": "a", "cache_salt": "x"},
        {"tenant": "a", "cache_salt": "y"},
        {"cache_salt": "x"},
    ]
    for owner in owners:
        engine.warm(PROMPT, **owner)
    assert engine.purge(all=True, **owners[1]).removed_tokens_by_tier == NOTHING | {"device": 300, "storage": 288}
    assert [engine.lookup(PROMPT, **owner).cached_tokens for owner in owners] == [299, 0, 299, 299]
    engine.purge(all=True, tenant="a")
    assert [engine.lookup(PROMPT, **owner).cached_tokens for owner in owners] == [0, 0, 0, 299]


@pytest.mark.parametrize("stranger", [{}, {"tenant": "b"}, {"tenant": "a", "cache_salt": "x"}, {"cache_salt": "a"}])
def test_another_tenant_gets_no_hit_and_no_hint_from_any_tier(start_on, check, stranger):
    engine = start_on(**TIERS)
    untouched = engine.lookup(PROMPT, **stranger)
    for prompt in (PROMPT, *OTHERS):
        check(engine, prompt, tenant="a")
        assert engine.lookup(PROMPT, **stranger) == untouched
    assert engine.purge(PROMPT, **stranger).removed_tokens_by_tier == NOTHING
    assert check(engine, OTHERS[-1], OTHERS[-3], **stranger) == [{}, {}]
    engine.close()
    engine = start_on()
    assert (check(engine, PROMPT, **stranger), check(engine, PROMPT, tenant="a")) == ({}, {"storage": 288})


def test_unclear_calls_are_refused(start):
    engine = start()
    for call, cause in [
        (engine.purge, "either a prefix"),
        (lambda: engine.purge(PROMPT, all=True), "either a prefix"),
        (lambda: engine.purge("short"), "longer than a page"),
        (lambda: engine.warm(PROMPT, pin_seconds=float("nan")), "pin_seconds"),
        (lambda: engine.warm("short", pin_seconds=5), "at least 16 tokens"),
    ]:
        with pytest.raises(RequestError, match=cause):
            call()
    with pytest.raises(TypeError, match="tennant"):
        engine.generate("a", tennant="a")
