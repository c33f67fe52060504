"""A hit never changes an answer."""

import json
import os
import shutil
import threading

import pytest

from hicache import SamplingParams
from hicache.tiers import storage
from hicache.tiers.stores.file import FileStore
from tests.checkpoints import PAGE_BYTES, random_tokens, save_checkpoint

PARAMS = SamplingParams(max_tokens=12, temperature=0.9, top_p=0.95, seed=5, logprobs=5, ignore_eos=True)
PROMPT = random_tokens(300, seed=0)  # 18 whole pages
OTHERS = [[seed + 2, *random_tokens(299, seed)] for seed in range(1, 7)]
POLICIES = ["write_through", "write_back"]


@pytest.fixture
def check(start):
    """Runs prompts, compares them with the cache off and one at a time, and returns their hits."""
    cold = start(no_prefix_cache=True)

    def check(engine, *prompts, params=PARAMS):
        results = engine.generate(prompts, params)
        for prompt, result in zip(prompts, results, strict=True):
            [expected] = cold.generate([prompt], params)
            assert expected.cached_tokens == 0
            assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
        hits = [{tier: n for tier, n in result.cached_tokens_by_tier.items() if n} for result in results]
        return hits if len(hits) > 1 else hits[0]

    return check


def storage_stats(engine):
    return engine.cache_stats()["tiers"]["storage"]


@pytest.mark.parametrize("write_policy", POLICIES)
def test_a_prompt_is_served_from_each_tier_and_after_a_restart(start, check, write_policy):
    options = {"device_cache_size": 22 * PAGE_BYTES, "host_cache_size": 70 * PAGE_BYTES, "write_policy": write_policy}
    engine = start(**options)
    assert check(engine, PROMPT) == {}
    assert check(engine, PROMPT) == {"device": 299}
    check(engine, OTHERS[0])
    check(engine, OTHERS[1])
    assert check(engine, PROMPT) == {"host": 299}
    for other in OTHERS[2:]:
        check(engine, other)
        check(engine, other[:5])
    check(engine, OTHERS[0])
    assert check(engine, PROMPT) == {"storage": 288}
    fresh = random_tokens(300, seed=99)
    check(engine, fresh)
    engine.close()
    assert check(start(**options), PROMPT, fresh, *OTHERS) == [{"storage": 288}] * 8


@pytest.mark.parametrize("write_policy", POLICIES)
def test_one_batch_draws_on_all_tiers(start, check, write_policy):
    engine = start(device_cache_size=64 * PAGE_BYTES, host_cache_size=150 * PAGE_BYTES, write_policy=write_policy)
    check(engine, PROMPT)
    engine.flush_cache()
    for other in OTHERS:
        check(engine, other)
    hits = check(engine, OTHERS[-1], OTHERS[0], PROMPT)
    assert hits == [{"device": 299}, {"host": 299}, {"storage": 288}]


def test_write_back_writes_only_on_eviction_and_write_through_at_once(start, check, eventually):
    engine = start(write_policy="write_back")
    check(engine, PROMPT)
    assert storage_stats(engine)["written_pages"] == storage_stats(engine)["pending_writes"] == 0
    engine = start(write_policy="write_through")
    check(engine, PROMPT)
    eventually(lambda: storage_stats(engine)["written_pages"] == 19)


def test_memory_matches_to_the_token_and_holds_replies(start, check):
    engine = start()
    [first] = engine.generate([PROMPT], PARAMS)
    assert check(engine, PROMPT + first.token_ids + [7, 8]) == {"device": 311}
    for length in (1, 15, 16, 17, 255, 257):
        assert check(engine, [*PROMPT[:length], 0, 1]) == {"device": length}


@pytest.mark.parametrize("page_size", [16, 64])
def test_restores_are_right_up_to_the_longest_context(start, check, page_size):
    engine, prompt = start(page_size=page_size, max_num_batched_tokens=100), random_tokens(2047, seed=1)
    check(engine, prompt)
    for length in (256, 257, 1025, 2047):
        engine.flush_cache()
        assert check(engine, prompt[:length]) == {"storage": (length - 1) // page_size * page_size}


def test_a_shared_cold_prefix_is_computed_once(start, check):
    engine = start(max_num_batched_tokens=64)
    hits = check(engine, *(PROMPT[:288] + other[:10] for other in OTHERS))
    assert [hit.get("device", 0) for hit in hits] == [0] + [288] * 5
    assert engine.cache_stats()["computed_tokens"] == 288 + 6 * (10 + 11)


@pytest.mark.parametrize(
    "options", [{}, {"no_prefix_cache": True}, {"hicache_ratio": 0.2, "write_policy": "write_back"}]
)
def test_preempted_requests_finish_unchanged(start, check, options):
    engine = start(device_cache_size=20 * PAGE_BYTES, **options)
    check(engine, *(other[:30] for other in OTHERS), params=PARAMS.model_copy(update={"max_tokens": 200}))
    assert engine.cache_stats()["preemptions"] > 0


def flip_byte(path):
    with path.open("r+b") as file:
        file.seek(5 * PAGE_BYTES + 9000)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    ("damage", "intact_tokens"),
    [
        (flip_byte, 80),
        (lambda path: os.truncate(path, 3 * PAGE_BYTES + 100), 48),
        (lambda path: path.unlink(), 0),
        (lambda path: shutil.rmtree(path.parents[2]), 0),
    ],
    ids=["flipped byte", "short file", "deleted file", "deleted folder"],
)
def test_damage_is_a_counted_miss_and_heals(start, check, tmp_path, damage, intact_tokens):
    engine = start()
    check(engine, PROMPT)
    engine.flush_cache()
    damage(next(tmp_path.rglob("*.kv")))
    assert check(engine, PROMPT).get("storage", 0) == intact_tokens
    assert storage_stats(engine)["faults"] == 1
    engine.flush_cache()
    assert check(engine, PROMPT) == {"storage": 288}


def test_a_full_disk_drops_writes_and_fails_nothing(start, check, monkeypatch):
    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda *_: 0)
        check(engine, PROMPT)
        engine.flush_cache()
    assert storage_stats(engine)["dropped_writes"] >= 19
    assert check(engine, PROMPT) == {}
    engine.flush_cache()
    assert check(engine, PROMPT) == {"storage": 288}


@pytest.mark.parametrize("method", ["read", "write"])
def test_a_stalled_store_hangs_nothing(start, check, monkeypatch, method):
    monkeypatch.setattr(storage, "READ_STALL_S", 0.2)
    monkeypatch.setattr(storage, "WRITE_STALL_S", 0.3)
    unstick = threading.Event()
    monkeypatch.setattr(FileStore, method, lambda *_: unstick.wait(60))
    engine = start(device_cache_size=20 * PAGE_BYTES)  # each prompt needs the whole pool
    assert check(engine, *OTHERS) == [{}] * 6
    engine.flush_cache()
    assert storage_stats(engine)["faults"] > 0
    unstick.set()


def test_keys_follow_content_and_not_paths(start, tmp_path):
    def cached_tokens(folder, cache_salt=None, **options):
        with start(folder, **options) as engine:
            return engine.generate([PROMPT], PARAMS, cache_salt=cache_salt)[0].cached_tokens

    folder = save_checkpoint(tmp_path / "model")
    assert cached_tokens(folder) == 0
    assert cached_tokens(shutil.copytree(folder, tmp_path / "moved")) == 288
    assert cached_tokens(save_checkpoint(tmp_path / "sharded", max_shard_size="100KB")) == 288
    assert cached_tokens(folder, cache_salt="mine") == 0
    assert cached_tokens(folder, page_size=32) == 0
    assert cached_tokens(save_checkpoint(folder, seed=1)) == 0
    assert cached_tokens(save_checkpoint(folder)) == 288
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "linear", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert cached_tokens(folder) == 0
