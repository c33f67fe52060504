"""Hits on a model with recurrent state. Each must equal a run without the cache, bit for bit."""

import random

import pytest
import torch

from hicache import ConfigError, Engine, SamplingParams
from hicache.engine.drafts import Drafter
from hicache.tiers.stores.local import LocalStore
from tests.checkpoints import PARAMS, PROSE, random_tokens, save_adapter, save_checkpoint, storage_stats
from tests.models.registry import QWEN35

PAGE_BYTES, STATE_PAGES = 8192, 10
END = 2  # of a turn


def message(length, seed):
    return [*random_tokens(length, seed), END]


SYSTEM, FIRST, REPLY, SECOND = (message(length, seed) for seed, length in enumerate([70, 50, 45, 60]))
OPENING = random_tokens(11, 9)  # what the template puts before a reply, and leaves out of the history


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3_5_text", max_position_embeddings=8192, **QWEN35)


@pytest.fixture(scope="module")
def check(model):
    """Returns the result."""
    with Engine(model, device="cpu", device_cache_size="8MB", no_prefix_cache=True, speculation="off") as cold:

        def check(engine, prompt, params=PARAMS, **options):
            [result], [expected] = engine.generate([prompt], params, **options), cold.generate([prompt], params)
            assert result.logprobs == expected.logprobs
            return result

        check.cold = cold
        yield check


def whole_pages(*parts):
    return sum(map(len, parts)) // 16 * 16


def assert_nothing_is_held(engine):
    engine.flush_cache()
    device = engine.cache_stats()["tiers"]["device"]
    assert device["pages_in_use"] == device["cached_pages"] == 0


@pytest.mark.parametrize(
    ("tier", "storage"), [("device", "none"), ("host", "none"), ("storage", "lmdb"), ("restart", "file")]
)
def test_next_edited_and_regenerated_turns_hit_up_to_the_last_unchanged_message(start, model, check, storage, tier):
    options = {"storage": storage}
    if tier == "host":
        options |= {"device_cache_size": 90 * PAGE_BYTES, "host_cache_size": "16MB"}
    engine = start(model, **options)
    check(engine, SYSTEM + FIRST + OPENING)
    for seed, (prompt, unchanged) in enumerate([
        (SYSTEM + FIRST + REPLY + SECOND + OPENING, [SYSTEM, FIRST]),
        (SYSTEM + FIRST + REPLY + message(60, 7) + OPENING, [SYSTEM, FIRST, REPLY]),
        (SYSTEM + message(50, 8) + OPENING, [SYSTEM]),
        (SYSTEM + FIRST + REPLY + SECOND + OPENING, [SYSTEM, FIRST, REPLY, SECOND, OPENING[:-1]]),
    ], 20):  # fmt: skip
        if tier == "host":
            engine.generate([random_tokens(1275, seed)], SamplingParams(max_tokens=1))  # fills the device
        elif tier == "storage":
            engine.flush_cache()
        elif tier == "restart":
            engine.close()
            engine = start(model, **options)
        expected = {"device": 0, "host": 0, "storage": 0, tier.replace("restart", "storage"): whole_pages(*unchanged)}
        assert engine.lookup(prompt).cached_tokens_by_tier == expected
        assert check(engine, prompt).cached_tokens_by_tier == expected
    assert_nothing_is_held(engine)


def test_a_reply_that_comes_back_as_history_is_hit_to_its_last_page(start, model, check):
    engine = start(model)
    reply = check(engine, FIRST, PARAMS.model_copy(update={"max_tokens": 70})).token_ids
    assert check(engine, FIRST + reply + SECOND).cached_tokens == whole_pages(FIRST, reply[:-1])


@pytest.mark.parametrize("question_chars", [30, 100, 400])
def test_a_new_question_on_a_long_document_recomputes_little_and_then_less(start, model, check, question_chars):
    engine, document = start(model), PROSE[:4000]
    prompts = [[{"role": "user", "content": document + letter * question_chars}] for letter in "abc"]
    first, second, third = (engine.generate([prompt], PARAMS)[0] for prompt in prompts)
    assert first.cached_tokens == 0 and second.cached_tokens > 4000 - 256 and third.cached_tokens > 4000 - 16
    assert third.logprobs == check.cold.generate(prompts[2:], PARAMS)[0].logprobs


def test_spacing_bounds_what_a_branch_anywhere_recomputes(start, model, check):
    engine, text = start(model), random_tokens(2000, 0)
    engine.generate([text], PARAMS)
    assert [check(engine, text[:700] + random_tokens(900, seed)).cached_tokens for seed in (1, 2)] == [512, 688]


def test_choices_beams_and_scored_prompts_equal_cold(start, model, check):
    engine, prompt = start(model), SYSTEM + FIRST
    for settings in [{"n": 3}, {"beam_width": 2, "temperature": 0, "top_p": None}, {"prompt_logprobs": 1}]:
        params = SamplingParams(**PARAMS.model_dump(exclude_unset=True) | settings)
        ours, cold = (one.generate([prompt], params) for one in (engine, check.cold))
        assert [(r.logprobs, r.prompt_logprobs) for r in ours] == [(r.logprobs, r.prompt_logprobs) for r in cold]


def test_embeddings_and_adapters_equal_cold(start, model, check, tmp_path):
    engine, prompt, adapted = start(model), SYSTEM + FIRST, save_adapter(model, tmp_path / "adapter")
    check(engine, prompt)
    for pooling in ("last", "mean"):
        [ours], [cold] = (one.embed([prompt], pooling=pooling) for one in (engine, check.cold))
        assert list(ours.embedding) == list(cold.embedding) and (ours.cached_tokens > 0) == (pooling == "last")
    engine.load_adapter("tuned", tmp_path / "adapter")
    first, second = (engine.generate([prompt], PARAMS, adapter="tuned")[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, whole_pages(prompt)) and first.logprobs == second.logprobs
    expected = adapted(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    assert all(abs(logprob - expected[token]) < 0.01 for token, logprob in first.logprobs[0].top_logprobs)


def test_right_and_wrong_drafts_leave_the_reply_and_its_snapshots_as_they_are(start, model, check, monkeypatch):
    params, generator = PARAMS.model_copy(update={"max_tokens": 60}), random.Random(0)
    text = FIRST + check.cold.generate([FIRST], params)[0].token_ids

    def propose(_self, tokens, _continuation, _cost):
        return [*text[len(tokens) :][: generator.randrange(6)], 5, 6]

    monkeypatch.setattr(Drafter, "propose", propose)
    monkeypatch.setattr("hicache.engine.pace.Pace.row_cost", lambda *_: 0.01)
    engine = start(model)
    check(engine, FIRST, params)
    stats = engine.cache_stats()
    assert 20 < stats["accepted_draft_tokens"] < stats["drafted_tokens"]
    assert check(engine, text + SECOND).cached_tokens >= whole_pages(text) - 16


def test_drafts_from_the_tree_pass_over_snapshots(start, model, check):
    engine, params = start(model), PARAMS.model_copy(update={"max_tokens": 40})
    for _ in range(2):
        check(engine, FIRST, params)
    assert engine.cache_stats()["accepted_draft_tokens"] > 0


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_crowded_tiers_and_preemption_change_no_answer(start, model, check, write_policy):
    sizes = {"device_cache_size": 62 * PAGE_BYTES, "host_cache_size": 50 * PAGE_BYTES, "storage_size": "4MB"}
    engine, generator = start(model, write_policy=write_policy, max_num_batched_tokens=48, **sizes), random.Random(0)
    params, turns = PARAMS.model_copy(update={"max_tokens": 100}), [FIRST, REPLY, SECOND]
    prompts = [sum(generator.choices(turns, k=generator.randrange(3)), SYSTEM) + OPENING for _ in range(16)]
    for result, expected in zip(engine.generate(prompts, params), check.cold.generate(prompts, params), strict=True):
        assert result.logprobs == expected.logprobs
    stats = engine.cache_stats()
    assert stats["preemptions"] > 0 and stats["cached_tokens"] > 0
    assert_nothing_is_held(engine)


def test_the_longest_prompt_runs_in_a_pool_with_room_for_one_state(start, model, check):
    engine = start(model, device_cache_size=(STATE_PAGES + 5) * PAGE_BYTES)
    check(engine, random_tokens(80 - PARAMS.max_tokens, 0))
    with pytest.raises(ConfigError, match="larger than one sequence's recurrent state"):
        start(model, device_cache_size=STATE_PAGES * PAGE_BYTES)


def test_a_damaged_snapshot_falls_back_to_the_one_before_and_is_stored_again(start, model, check, monkeypatch):
    engine, prompt, read = start(model), SYSTEM + FIRST + OPENING[:3], LocalStore.read
    check(engine, prompt, PARAMS.model_copy(update={"max_tokens": 1}))
    engine.flush_cache()

    def damaged_read(store, run, out):
        checksums = read(store, run, out)
        out[5, 100] ^= run.depth == whole_pages(prompt) // 16
        return checksums

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "read", damaged_read)
        assert check(engine, prompt).cached_tokens == whole_pages(SYSTEM)
    assert storage_stats(engine)["faults"] == 1
    engine.flush_cache()
    assert check(engine, prompt).cached_tokens == whole_pages(prompt)


def test_a_purge_leaves_nothing_and_tenants_share_nothing(start, model, check):
    engine, prompt = start(model), SYSTEM + FIRST + REPLY
    engine.warm(prompt, pin_seconds=60)
    assert check(engine, prompt, tenant="other", cache_storage=False).cached_tokens == 0
    engine.purge(all=True, tenant="other")
    engine.purge(prompt)
    assert [tier["cached_pages"] for tier in engine.cache_stats()["tiers"].values() if tier] == [0, 0]


def test_a_pin_keeps_the_snapshot_too(start, model, check):
    engine, prompt = start(model, storage="none", device_cache_size=120 * PAGE_BYTES), SYSTEM + FIRST
    engine.warm(prompt, pin_seconds=60)
    engine.generate([random_tokens(300, 5)], PARAMS)
    engine.flush_cache()
    assert check(engine, prompt + REPLY).cached_tokens == whole_pages(prompt)
