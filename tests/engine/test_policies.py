"""What is written to storage, and how long a request waits for it."""

import threading
import time

import pytest

from hicache.tiers.storage import reads
from hicache.tiers.storage.prefetch import PrefetchPolicy
from hicache.tiers.stores import LocalStore
from tests.checkpoints import OTHERS, PAGE_BYTES, PROMPT, random_tokens, storage_stats


def test_selective_stores_a_page_on_its_second_use_even_after_an_eviction(start_on, check):
    engine = start_on(write_policy="write_through_selective")
    check(engine, PROMPT)
    check(engine, PROMPT[:100] + OTHERS[0])
    engine.flush_cache()
    assert check(engine, PROMPT) == {"storage": 96}
    engine.flush_cache()
    assert check(engine, PROMPT) == {"storage": 288}


@pytest.mark.parametrize("write_policy", ["write_through", "write_through_selective", "write_back"])
def test_cache_storage_false_keeps_a_request_in_memory(start_on, check, write_policy):
    engine = start_on(write_policy=write_policy, device_cache_size=45 * PAGE_BYTES, host_cache_size=25 * PAGE_BYTES)
    check(engine, PROMPT, cache_storage=False)
    assert check(engine, PROMPT, cache_storage=False) == {"device": 299}
    engine.warm(PROMPT[:50])
    check(engine, *OTHERS, cache_storage=False)
    engine.close()
    assert storage_stats(engine)["written_pages"] == 3


def test_a_low_write_budget_is_kept_for_warmed_and_reused_pages(start_on, check):
    engine = start_on(storage_write_budget=100 * PAGE_BYTES)
    assert engine.warm(random_tokens(81 * 16, 50)).stored_tokens == 81 * 16
    once, twice, warmed = (other[:60] for other in OTHERS[:3])
    for prompt in (once, twice, twice):
        check(engine, prompt)
    assert engine.warm(warmed).stored_tokens == 48
    engine.flush_cache()
    assert [engine.lookup(prompt).cached_tokens for prompt in (once, twice, warmed)] == [0, 48, 48]
    assert engine.warm(PROMPT).stored_tokens < 288
    assert storage_stats(engine)["written_today_bytes"] == 100 * PAGE_BYTES


def test_stored_pages_expire(start_on, check):
    with start_on() as engine:
        check(engine, PROMPT)
    assert start_on(storage_ttl="1h").lookup(PROMPT).cached_tokens == 288
    time.sleep(0.2)
    assert check(start_on(storage_ttl=0.1), PROMPT) == {}


@pytest.mark.parametrize("policy", ["auto", "best_effort", "timeout"])
def test_a_request_does_not_wait_for_a_store_that_never_answers(start_on, check, monkeypatch, policy):
    engine, unstick = start_on(prefetch_policy=policy), threading.Event()
    monkeypatch.setattr(reads, "READ_STALL_S", 3600)
    monkeypatch.setattr(LocalStore, "read", lambda *_: unstick.wait() and [])
    assert check(engine, PROMPT) == {}
    unstick.set()


def test_auto_computes_from_one_end_while_it_loads_from_the_other(start_on, check, monkeypatch):
    engine, prompt, unstick = (
        start_on(prefetch_policy="auto", max_num_batched_tokens=64),
        random_tokens(2000, 0),
        threading.Event(),
    )
    engine.warm(prompt)
    engine.flush_cache()
    read = LocalStore.read

    def read_only_the_second_run(store, keys, out):
        if len(keys) == 64:
            unstick.wait()
        return read(store, keys, out)

    monkeypatch.setattr(LocalStore, "read", read_only_the_second_run)
    assert check(engine, prompt) == {"storage": 60 * 16}
    unstick.set()


def test_auto_waits_only_while_waiting_pays():
    policy = PrefetchPolicy("auto", page_size=16, run_pages=10)
    policy.note_prefill(tokens=1000, seconds=1)
    miss_s = 1000 * 0.016
    assert policy.patience_s(1000, arrived_pages=0) == pytest.approx(0.05 * miss_s)
    assert policy.patience_s(1000, arrived_pages=500) == pytest.approx(0.55 * miss_s)
    for seconds, waits in [(1.0, False), (0.01, True)]:
        for _ in range(3):
            policy.note_read(seconds)
        assert (policy.patience_s(1000, 0) > 0) == waits


@pytest.mark.parametrize(("policy", "cached_tokens"), [("lru", 0), ("auto", 32)])
def test_the_store_learns_to_keep_a_favourite_among_one_offs(start, policy, cached_tokens):
    engine = start(eviction_policy=policy, device_cache_size=3 * PAGE_BYTES, storage_size=30 * PAGE_BYTES)
    for seed in range(1, 119):
        engine.warm(random_tokens(33, seed if seed % 14 else 0))
    for seed in range(200, 207):
        engine.warm(random_tokens(33, seed))
    assert engine.lookup(random_tokens(33, 0)).cached_tokens == cached_tokens
