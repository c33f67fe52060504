"""Whatever storage does, a request gets the cold answer in good time, and the cache recovers."""

import os
import resource
import shutil
import subprocess
import sys
import threading
import time

import pytest

from hicache.tiers.storage import reads, writes
from hicache.tiers.stores import LocalStore
from tests.checkpoints import OTHERS, PAGE_BYTES, PROMPT, flip_stored_byte, page_file, random_tokens, storage_stats


@pytest.mark.parametrize(
    "damage",
    [
        flip_stored_byte,
        lambda folder: os.truncate(page_file(folder), 3 * PAGE_BYTES + 100),
        lambda folder: page_file(folder).unlink(),
        shutil.rmtree,
    ],
    ids=["flipped byte", "short file", "deleted file", "deleted folder"],
)
def test_damage_is_a_counted_miss_and_heals(start_on, check, tmp_path, damage):
    engine = start_on()
    check(engine, PROMPT)
    engine.flush_cache()
    damage(tmp_path / "store")
    assert check(engine, PROMPT).get("storage", 0) < 288
    assert storage_stats(engine)["faults"] == 1
    engine.flush_cache()
    assert check(engine, PROMPT) == {"storage": 288}


def test_a_full_disk_drops_writes_and_fails_nothing(start_on, check):
    engine, limits = start_on(), resource.getrlimit(resource.RLIMIT_FSIZE)
    check(engine, PROMPT[:2])
    resource.setrlimit(resource.RLIMIT_FSIZE, (PAGE_BYTES * 8, limits[1]))
    try:
        check(engine, PROMPT)
        engine.flush_cache()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert storage_stats(engine)["dropped_writes"] >= 19 and storage_stats(engine)["faults"] > 0
    assert check(engine, PROMPT) == {}
    engine.flush_cache()
    assert check(engine, PROMPT) == {"storage": 288}


@pytest.mark.parametrize("method", ["read", "write"])
def test_a_stalled_store_hangs_nothing(start_on, check, monkeypatch, method):
    monkeypatch.setattr(reads, "READ_STALL_S", 0.2)
    monkeypatch.setattr(writes, "WRITE_STALL_S", 0.3)
    unstick = threading.Event()
    monkeypatch.setattr(LocalStore, method, lambda *_: unstick.wait(60))
    engine = start_on(device_cache_size=20 * PAGE_BYTES)  # each prompt needs the whole pool
    assert check(engine, *OTHERS) == [{}] * 6
    engine.flush_cache()
    assert storage_stats(engine)["faults"] > 0
    unstick.set()


def test_reads_that_queue_behind_others_are_not_taken_for_stalled(start_on, check, monkeypatch):
    engine, prompts, read = start_on(), [[token, *PROMPT[:20]] for token in range(40)], LocalStore.read
    check(engine, *prompts)
    engine.flush_cache()
    monkeypatch.setattr(reads, "READ_STALL_S", 0.6)
    monkeypatch.setattr(LocalStore, "read", lambda *arguments: time.sleep(0.1) or read(*arguments))
    assert check(engine, *prompts) == [{"storage": 16}] * 40


def test_tiers_smaller_than_one_prompt_starve_nobody(start_on, check):
    engine = start_on(device_cache_size=21 * PAGE_BYTES, host_cache_size=3 * PAGE_BYTES, storage_size="500KB")
    check(engine, *OTHERS, *OTHERS)
    engine.flush_cache()
    assert 0 < storage_stats(engine)["cached_pages"] < 18


def test_pages_that_the_store_lost_are_written_again_on_their_next_use(start_on, check):
    engine, long = start_on(), random_tokens(1500, 0)
    engine.warm(long)
    assert start_on().clear_storage() == 93  # by another server
    check(engine, long)
    engine.flush_cache()
    assert check(engine, long) == {"storage": 1488}


def test_kill_9_under_write_load(storage, tiny_model, tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.kill_rounds", tiny_model, tmp_path, storage, "5"]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, timeout=300)
