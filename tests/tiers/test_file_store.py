import json
import os
import random
import shutil

import numpy as np
import pytest

from hicache.errors import ConfigError
from hicache.radix.keys import page_keys
from hicache.tiers.memory import aligned_rows
from hicache.tiers.stores.file import FileStore
from hicache.tiers.stores.protocol import Run

PAGE_BYTES = 256 << 10
ROOT = bytes(32)


def chain(tokens):
    return page_keys(ROOT, list(tokens), 1)


def write(store, keys, start=0):
    data = aligned_rows(len(keys) - start, PAGE_BYTES)
    for row, key in zip(data, keys[start:], strict=True):
        row[:] = np.resize(np.frombuffer(key, np.uint8), PAGE_BYTES)
    return store.write(Run(keys, ROOT, 0, bytes(16)).after(start), data, [(key[0], 7) for key in keys[start:]])


def read(store, keys):
    """How many of the leading pages come back, each checked."""
    out = aligned_rows(len(keys), PAGE_BYTES)
    found = store.read(keys, out)
    for key, row, checksums in zip(keys, out, found, strict=False):
        assert checksums == (key[0], 7)
        assert row.tobytes() == key * (PAGE_BYTES // 32)
    return len(found)


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_branches_survive_a_restart_in_few_files(tmp_path):
    store, trunk, branch = FileStore(tmp_path), chain(range(9)), chain([0, 1, 2, 20, 21])
    assert (write(store, trunk[:4]), write(store, trunk, 4), write(store, branch)) == (4, 5, 5)
    store.close()
    store = FileStore(tmp_path)
    assert (read(store, trunk), read(store, branch), read(store, chain([0, 1, 30]))) == (9, 5, 2)
    assert store.usage().pages == 11
    assert len(list(tmp_path.rglob("*.kv"))) == 2


def test_a_page_is_not_stored_without_its_parent(tmp_path):
    assert write(FileStore(tmp_path), chain(range(5)), start=2) == 0


def test_deleting_a_page_deletes_all_that_continue_it(tmp_path):
    store, trunk, branch = FileStore(tmp_path), chain(range(6)), chain([0, 1, 2, 20])
    write(store, trunk)
    write(store, branch)
    store.delete(trunk[2])
    assert (read(store, trunk), read(store, branch), store.usage().pages) == (2, 2, 2)
    assert disk_bytes(tmp_path / "file-store/pages") == 2 * PAGE_BYTES


def test_eviction_takes_the_end_of_the_least_recently_used_chain(tmp_path):
    store = FileStore(tmp_path, 11 * PAGE_BYTES)
    old, idle, new = (chain(range(first, first + 4)) for first in (0, 10, 20))
    write(store, old)
    write(store, idle)
    store.touch(old[-1])
    write(store, new)
    assert [read(store, keys) for keys in (old, idle, new)] == [4, 2, 4]


def test_a_chain_longer_than_the_store_keeps_its_start(tmp_path):
    store, keys = FileStore(tmp_path, 5 * PAGE_BYTES), chain(range(9))
    assert (write(store, keys[:3]), write(store, keys, 3), read(store, keys)) == (3, 1, 4)


def test_two_openers_keep_to_one_budget_under_churn(tmp_path):
    capacity_bytes, generator = 20 * PAGE_BYTES, random.Random(0)
    stores = [FileStore(tmp_path, capacity_bytes) for _ in range(2)]
    for _ in range(150):
        keys = chain(generator.choices(range(3), k=generator.randint(1, 8)))
        assert write(generator.choice(stores), keys) == read(generator.choice(stores), keys) == len(keys)
        assert disk_bytes(tmp_path) <= capacity_bytes
    assert disk_bytes(tmp_path) > 0.9 * capacity_bytes
    FileStore(tmp_path, capacity_bytes // 2)
    assert disk_bytes(tmp_path) <= capacity_bytes // 2


def test_opening_removes_what_a_killed_writer_left(tmp_path):
    store, keys = FileStore(tmp_path), chain(range(3))
    write(store, keys)
    store.close()
    pages = tmp_path / "file-store/pages"
    os.truncate(pages / "1.kv", 5 * PAGE_BYTES)
    (pages / "2.kv").write_bytes(b"unindexed")
    assert read(FileStore(tmp_path), keys) == 3
    assert disk_bytes(pages) == 3 * PAGE_BYTES


def test_lost_bytes_are_reported(tmp_path):
    store, keys = FileStore(tmp_path), chain(range(3))
    write(store, keys)
    os.truncate(tmp_path / "file-store/pages/1.kv", PAGE_BYTES + 4096)
    assert store.read(keys, aligned_rows(3, PAGE_BYTES)) == [(keys[0][0], 7), None, None]
    shutil.rmtree(tmp_path / "file-store/pages")
    assert store.read(keys, aligned_rows(3, PAGE_BYTES)) == [None] * 3


def test_an_unreadable_index_is_replaced(tmp_path):
    store, keys = FileStore(tmp_path), chain(range(3))
    write(store, keys)
    store.close()
    (tmp_path / "file-store/index.lmdb").write_bytes(b"nonsense" * 4096)
    store = FileStore(tmp_path)
    assert (read(store, keys), write(store, keys), read(store, keys)) == (0, 3, 3)


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    write(FileStore(tmp_path), chain(range(3)))
    (tmp_path / "file-store/header.json").write_text(json.dumps({"format": 2}))
    before = disk_bytes(tmp_path)
    with pytest.raises(ConfigError, match="format 2"):
        FileStore(tmp_path, 0)
    assert disk_bytes(tmp_path) == before


def test_only_the_owner_can_read_the_store(tmp_path):
    write(FileStore(tmp_path / "new"), chain(range(2)))
    folders = [tmp_path / "new", *(path for path in (tmp_path / "new").rglob("*") if path.is_dir())]
    assert {folder.stat().st_mode & 0o777 for folder in folders} == {0o700}
