"""A hit never changes an answer."""

import json
import shutil

import pytest

from tests.checkpoints import OTHERS, PAGE_BYTES, PARAMS, PROMPT, random_tokens, save_checkpoint, storage_stats

POLICIES = ["write_through", "write_back"]


@pytest.mark.parametrize("write_policy", POLICIES)
def test_a_prompt_is_served_from_each_tier_and_after_a_restart(start_on, check, write_policy):
    options = {"device_cache_size": 22 * PAGE_BYTES, "host_cache_size": 70 * PAGE_BYTES, "write_policy": write_policy}
    engine = start_on(**options)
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
    assert check(start_on(**options), PROMPT, fresh, *OTHERS) == [{"storage": 288}] * 8


@pytest.mark.parametrize("write_policy", POLICIES)
def test_one_batch_draws_on_all_tiers(start_on, check, write_policy):
    engine = start_on(device_cache_size=64 * PAGE_BYTES, host_cache_size=150 * PAGE_BYTES, write_policy=write_policy)
    check(engine, PROMPT)
    engine.flush_cache()
    for other in OTHERS:
        check(engine, other)
    hits = check(engine, OTHERS[-1], OTHERS[0], PROMPT)
    assert hits == [{"device": 299}, {"host": 299}, {"storage": 288}]


def test_write_back_writes_only_on_eviction_and_write_through_at_once(start_on, check, eventually):
    engine = start_on(write_policy="write_back")
    check(engine, PROMPT)
    assert storage_stats(engine)["written_pages"] == storage_stats(engine)["pending_writes"] == 0
    engine = start_on(write_policy="write_through")
    check(engine, PROMPT)
    eventually(lambda: storage_stats(engine)["written_pages"] == 19)


def test_memory_matches_to_the_token_and_holds_replies(start_on, check):
    engine = start_on()
    [first] = engine.generate([PROMPT], PARAMS)
    assert check(engine, PROMPT + first.token_ids + [7, 8]) == {"device": 311}
    for length in (1, 15, 16, 17, 255, 257):
        assert check(engine, [*PROMPT[:length], 0, 1]) == {"device": length}


@pytest.mark.parametrize("page_size", [16, 64])
def test_restores_are_right_up_to_the_longest_context(start_on, check, page_size):
    engine, prompt = start_on(page_size=page_size, max_num_batched_tokens=100), random_tokens(2047, seed=1)
    check(engine, prompt)
    for length in (256, 257, 1025, 2047):
        engine.flush_cache()
        assert check(engine, prompt[:length]) == {"storage": (length - 1) // page_size * page_size}


def test_a_shared_cold_prefix_is_computed_once(start_on, check):
    engine = start_on(max_num_batched_tokens=64)
    hits = check(engine, *(PROMPT[:288] + other[:10] for other in OTHERS))
    assert [hit.get("device", 0) for hit in hits] == [0] + [288] * 5
    assert engine.cache_stats()["computed_tokens"] == 288 + 6 * (10 + 11)


@pytest.mark.parametrize(
    "options", [{}, {"no_prefix_cache": True}, {"hicache_ratio": 0.2, "write_policy": "write_back"}]
)
def test_preempted_requests_finish_unchanged(start_on, check, options):
    engine = start_on(device_cache_size=20 * PAGE_BYTES, **options)
    check(engine, *(other[:30] for other in OTHERS), params=PARAMS.model_copy(update={"max_tokens": 200}))
    assert engine.cache_stats()["preemptions"] > 0


def test_keys_follow_content_and_not_paths(start_on, tmp_path):
    def cached_tokens(folder, cache_salt=None, **options):
        with start_on(folder, **options) as engine:
            return engine.generate([PROMPT], PARAMS, cache_salt=cache_salt)[0].cached_tokens

    folder = save_checkpoint(tmp_path / "model")
    assert cached_tokens(folder) == 0
    assert cached_tokens(shutil.copytree(folder, tmp_path / "moved")) == 288
    assert cached_tokens(save_checkpoint(tmp_path / "sharded", max_shard_size="100KB")) == 288
    assert cached_tokens(folder, cache_salt="mine") == 0
    assert cached_tokens(folder, page_size=32) == 0
    assert cached_tokens(folder, kv_cache_dtype="int8") == 0
    assert cached_tokens(save_checkpoint(folder, seed=1)) == 0
    assert cached_tokens(save_checkpoint(folder)) == 288
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "linear", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert cached_tokens(folder) == 0


def test_int8_pages_are_smaller_and_as_exact_from_every_tier(start_on, check):
    engine = start_on(kv_cache_dtype="int8", device_cache_size=11 * PAGE_BYTES, host_cache_size="2MB")
    assert engine.max_model_len == 22 * 16
    hits = [check(engine, prompt, kv_cache_dtype="int8") for prompt in (PROMPT, PROMPT, *OTHERS[:2], PROMPT)]
    assert (hits[1], hits[4]) == ({"device": 299}, {"host": 299})
    engine.flush_cache()
    assert check(engine, PROMPT, kv_cache_dtype="int8") == {"storage": 288}
